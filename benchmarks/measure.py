"""Timing contenders in turns, and reading a process's memory."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import psutil


class Contender(NamedTuple):
    """A function to time, and the inputs that it is given one at a time, round and round."""

    function: Callable[[Any], object]
    inputs: Sequence[Any]


def in_turns(contenders: Mapping[str, Contender], seconds: float = 3, rounds: int = 12) -> dict[str, float]:
    """Return the median seconds that a call of each contender takes.

    They take turns, so that noise falls on all alike. One more round comes first, to warm up.
    """
    turn_s = seconds / rounds / len(contenders)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    calls = dict.fromkeys(contenders, 0)
    for round_number in range(rounds + 1):
        for name, contender in contenders.items():
            turn = _take_turn(contender, calls[name], turn_s)
            calls[name] += len(turn)
            if round_number > 0:
                times[name] += turn
    return {name: statistics.median(each) for name, each in times.items()}


def _take_turn(contender: Contender, first_call: int, seconds: float) -> list[float]:
    function, inputs = contender
    times: list[float] = []
    ends = time.perf_counter() + seconds
    while True:
        started = time.perf_counter()
        if started >= ends:
            return times
        function(inputs[(first_call + len(times)) % len(inputs)])
        times.append(time.perf_counter() - started)


def private_bytes(process: psutil.Process) -> int:
    """Return the resident memory that is no mapped file."""
    memory = process.memory_info()
    return int(memory.rss - memory.shared)
