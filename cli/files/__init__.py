"""Readers of the files that `predict`, `write` and `bench` take, as people save them."""
