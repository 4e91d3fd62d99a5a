"""Whose fault an engine's error is. The caller is blamed only on evidence, and all else is a 5xx.

torch, TorchScript and ONNX Runtime each have one type for most failures, from a lack of memory to an index
out of range. So types decide where they can, and words decide the rest. This is the only place that reads an
engine's words, and tests/serving/runtime/test_faults.py draws each of them from the real library.
"""

import sys

from tierserve.common.errors import RequestError, TierserveError, UnavailableError

# By name, since an engine's library is imported only if the model runs on it.
_ONNX_ERRORS = "onnxruntime.capi.onnxruntime_pybind11_state"
_HOST_TYPES = (
    ("builtins", "MemoryError"),
    ("torch", "OutOfMemoryError"),
    ("torch", "AcceleratorError"),
)
_CALLER_TYPES = (
    ("builtins", "IndexError"),
    ("builtins", "ZeroDivisionError"),
    (_ONNX_ERRORS, "InvalidArgument"),
)

HOST_WORDS = (
    "can't allocate memory",
    "failed to allocate memory",
    "bad_alloc",
    "cuda",  # under TorchScript, a GPU's errors lose their types
)
CALLER_WORDS = (
    # An index, a class or a k that there is no place for.
    "out of bounds",
    "out of range",
    "class values must be",
    "should not be greater than",
    "exceeds dimension size",
    # Sizes that don't fit each other.
    "must match",
    "dimension mismatch",
    "shape mismatch",
    "cannot be multiplied",
    "cannot be reshaped",
    "is invalid for input of size",
    "attempting to broadcast",
    "to sum exactly to",
    # A size that a value gave, and that no tensor can have.
    "negative",
    "must be >= 0",
    "overflow",
    "non-zero size",
    "numel() == 0",
    # Arithmetic, and the checks of the model's own code.
    "zerodivisionerror",
    "runtime assertion failed",
)

_END_OF_SCRIPT_TRACEBACK = "\nRuntimeError: "
_MAX_CAUSE_CHARACTERS = 300


def engine_failure(error: Exception) -> TierserveError:
    """The error to answer with when an engine has raised."""
    cause = _cause(error)
    if _is_one_of(error, _HOST_TYPES) or _says(cause, HOST_WORDS):
        return UnavailableError(f"The model ran out of memory or lost its device: {cause}")
    if _is_one_of(error, _CALLER_TYPES) or _says(cause, CALLER_WORDS):
        return RequestError(f"The model can't score these inputs, as the original couldn't: {cause}")
    return TierserveError(f"The model's engine failed: {cause}")


def _cause(error: Exception) -> str:
    """One line. TorchScript's comes after a traceback, and ONNX Runtime's after a C++ signature."""
    _, _, message = str(error).rpartition(_END_OF_SCRIPT_TRACEBACK)
    line, _, _ = message.strip().partition("\n")
    return line[-_MAX_CAUSE_CHARACTERS:] or type(error).__name__


def _is_one_of(error: Exception, types: tuple[tuple[str, str], ...]) -> bool:
    for module_name, type_name in types:
        module = sys.modules.get(module_name)
        if module is not None and isinstance(error, getattr(module, type_name)):
            return True
    return False


def _says(cause: str, words: tuple[str, ...]) -> bool:
    return any(word in cause.lower() for word in words)
