"""Thin TorchServe adapters. No public API."""
