"""The version of this installation."""

from functools import cache


@cache
def installed_version() -> str:
    from importlib import metadata  # It takes a moment to import, which `tierserve --help` is spared.

    return metadata.version("tierserve")
