"""Shards on a GPU."""
