"""The commands, one to a file. What they share lies in the folders beside this one."""
