"""Scans: the product of a batch's queries with every row of a table, and the masks and top k that follow.

`spec` says what a scan computes, and `scanner` runs one. It has `chain` put the masks into the kernel's
records, `read_ahead` bring in the rows that lie on SSD, and `on_gpu` score those on a GPU.
"""
