"""Silence torch's logs and warnings, which are about its own workings and not about the user's model."""

import contextlib
import logging
from collections.abc import Iterator, Mapping

from tierserve.common.thread_warnings import warnings_ignored
from tierserve.export.patches.one_thread import stderr_muted

_EXPORTER_LOGGERS = (
    "torch.export",
    "torch._export",
    "torch.fx",
    "torch.onnx",
    "torch._dynamo",
    "torch._subclasses",
    "onnx",
)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Drop the exporters' logs, and this thread's warnings and whatever it prints to stderr."""
    former_levels = {}
    for name in list(logging.root.manager.loggerDict):
        if name.startswith(_EXPORTER_LOGGERS):  # a logger below one of them may have a level of its own
            logger = logging.getLogger(name)
            former_levels[logger] = logger.level
    _set_levels(dict.fromkeys(former_levels, logging.CRITICAL))
    try:
        with warnings_ignored(), stderr_muted():
            yield
    finally:
        _set_levels(former_levels)


def _set_levels(levels: Mapping[logging.Logger, int]) -> None:
    """Each call of `setLevel` clears the cache of every logger, and there are hundreds. One call will do."""
    for logger, level in levels.items():
        logger.level = level
    logging.root.setLevel(logging.root.level)


@contextlib.contextmanager
def quiet_device_meshes() -> Iterator[None]:
    """Drop the warning of each unpickled DeviceMesh that it has no process group. Its shape needs none."""
    logger = logging.getLogger("torch.distributed.device_mesh")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled
