"""Timing contenders in turns, and keeping what was measured."""

import json
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

RESULTS = Path("build/bench/results.json")


def machine() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ("torch", "torchrec", "numba", "onnxruntime", "torchserve")
    return (
        f"{cpu[1] if cpu else platform.machine()}, {len(os.sched_getaffinity(0))} cores; "
        f"Python {platform.python_version()}, " + ", ".join(f"{name} {version(name)}" for name in packages)
    )


def in_turns(
    contenders: Mapping[str, tuple[Callable[[Any], object], Sequence[Any]]],
    seconds: float = 3,
    rounds: int = 12,
) -> dict[str, float]:
    """The median seconds a call of each function, over its inputs. Turns make noise fall on all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    calls = dict.fromkeys(contenders, 0)
    for round in range(rounds + 1):
        for name, (function, inputs) in contenders.items():
            ends = time.perf_counter() + seconds / rounds / len(contenders)
            while (started := time.perf_counter()) < ends:
                function(inputs[calls[name] % len(inputs)])
                calls[name] += 1
                times[name] += [time.perf_counter() - started] * (round > 0)  # the first round warms up
    return {name: statistics.median(each) for name, each in times.items()}


def report(work: str, ours: str, peer: str, ratio: float, goal: float | None, at_most: bool = False) -> None:
    """Print one row, and keep it for the chart."""
    ratio = float(ratio)
    met = goal is None or (ratio <= goal if at_most else ratio >= goal)
    aim = "" if goal is None else f" (goal {'at most ' * at_most}{goal:g}{'' if met else ': MISSED'})"
    print(f"{work:<46} {ours:>14} against {peer:<14} {ratio:6.2f}x{aim}", flush=True)
    RESULTS.parent.mkdir(parents=True, exist_ok=True)
    kept = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    kept[work] = {"ours": ours, "peer": peer, "ratio": ratio, "goal": goal, "at_most": at_most, "met": met}
    RESULTS.write_text(json.dumps(kept, indent=1))


def report_times(work: str, ours_s: float, peer_s: float, goal: float | None) -> None:
    report(work, f"{ours_s * 1e6:,.0f} µs", f"{peer_s * 1e6:,.0f} µs", peer_s / ours_s, goal)


def report_rates(work: str, ours: float, peer: float, goal: float | None) -> None:
    report(work, f"{ours:,.0f}/s", f"{peer:,.0f}/s", ours / peer, goal)
