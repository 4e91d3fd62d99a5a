"""Runs a model folder under TorchServe. Only this folder and `handlers` know that TorchServe exists.

Start at `server.py`. It checks the options (`address.py`, `java.py`), lays out a working folder (`config.py`,
`archive.py`, `metrics.py`), starts the JVM there (`jvm.py`) and waits to hear from the workers (`events.py`).
All that depends on TorchServe's private code is in `patches.py`.
"""
