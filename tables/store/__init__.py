"""Rows on disk: exported files that never change, and the update log that overrides them."""
