"""The write side: the one writer of a state folder, on a single host or as a replica."""
