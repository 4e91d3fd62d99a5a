"""Thin TorchServe adapters around the endpoints of `serving/http`. There is no public API here.

Users' model folders name `predict`, `write` and `by_name`, each with its `handle`, so those names stay.
"""
