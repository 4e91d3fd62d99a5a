"""The tierserve command. It has no public API.

`tierserve --help` imports every command. So a command imports what is slow to load, such as torch, NumPy
and the rest of tierserve, inside the function that uses it.
"""
