"""Runs a model folder under TorchServe. With `handlers`, the only code that knows TorchServe."""
