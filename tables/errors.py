"""The released import path of the error classes. They are defined in `common.errors`."""

from tierserve.common.errors import (
    AuthError,
    ConflictError,
    ExportError,
    FolderError,
    LimitError,
    RequestError,
    ShardError,
    TierserveError,
    UnavailableError,
    UnknownIdError,
)

__all__ = [
    "AuthError",
    "ConflictError",
    "ExportError",
    "FolderError",
    "LimitError",
    "RequestError",
    "ShardError",
    "TierserveError",
    "UnavailableError",
    "UnknownIdError",
]
