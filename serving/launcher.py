"""A released import path, kept for the programs that use it. The code is in `servers`."""

from tierserve.serving.servers.server import Server

__all__ = ["Server"]
