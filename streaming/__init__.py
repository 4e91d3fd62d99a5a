"""The trainer's side of live updates: track the rows that training changes, and send them.

Start at `streamer.py`. A `Streamer` is set up once, and then a changed row passes through three stages:

    set-up    discovery.py finds the trainer's tables, and matching.py pairs them with the served ones.
    track     tracker.py hooks lookups and optimizers, and marks the changed rows in changes.py.
    collect   collector.py reads the marked rows on every rank, and joins them on rank 0.
    send      outbox.py quantizes the rows and writes them to the target from a background thread.
"""

from tierserve.streaming.streamer import Streamer

__all__ = ["Streamer"]
