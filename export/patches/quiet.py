"""torch's exporters talk a great deal, and none of it is for our users."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

_LOGGERS = (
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
    loggers = [
        logging.getLogger(name) for name in list(logging.root.manager.loggerDict) if name.startswith(_LOGGERS)
    ]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
