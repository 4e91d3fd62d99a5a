"""The commands, a file each, and the options and checks that they share."""
