"""Reads the files that users give to commands, as people save them, and writes scores.

examples.py reads requests for `predict`, `bench` and `--sample`. rows.py reads embedding rows for `write`.
Both build on kinds.py, which tells the format, and on one reader for each format.
"""
