"""The trainer's side of live updates: track the rows that training changes, and send them."""

from tierserve.streaming.streamer import Streamer

__all__ = ["Streamer"]
