"""Decide which buckets of each table lie on which device."""
