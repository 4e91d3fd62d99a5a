"""The arguments and options that commands share, and how their text becomes what it names."""
