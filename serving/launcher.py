"""A released import path, kept for the programs that use it. The code is in `servers/torchserve`."""

from tierserve.serving.servers.torchserve.server import Server

__all__ = ["Server"]
