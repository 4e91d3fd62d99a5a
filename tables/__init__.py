"""Rows: their formats, kernels, tiers, buckets and update log. No public API."""
