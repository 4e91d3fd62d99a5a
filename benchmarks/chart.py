"""Draws each ratio of a run as a bar that starts at 1, where both sides are level."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.results import Ratio

AHEAD_COLOUR = "#2a7f62"
BEHIND_COLOUR = "#d9822b"
TICKS = [0.1, 0.25, 0.5, 1, 2, 4, 10, 20]


def draw_chart(ratios: dict[str, Ratio], path: Path) -> None:
    figure = Figure(figsize=(9, 0.27 * len(ratios) + 1.2), layout="constrained")
    axes = figure.subplots()
    labels = []
    for place, (work, ratio) in enumerate(ratios.items()):
        axes.barh(place, ratio.value - 1, left=1, height=0.7, color=colour(ratio))
        axes.text(1.04 * max(ratio.value, 1), place, f"{ratio.value:.2f}", va="center", size=8)
        if ratio.lower_is_better:
            labels.append(f"{work} (lower is better)")
        else:
            labels.append(work)

    values = [ratio.value for ratio in ratios.values()]
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
    axes.minorticks_off()
    axes.set_xlim(min(*values, 1) / 1.2, max(*values, 1) * 1.4)
    axes.set_xlabel("ratio to the peer")
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)  # the first row is at the top
    axes.set_title("Green is ahead of its peer; orange is behind", size=10)
    axes.tick_params(labelsize=8)
    figure.savefig(path, dpi=90)


def colour(ratio: Ratio) -> str:
    is_ahead = ratio.value >= 1
    if ratio.lower_is_better:
        is_ahead = ratio.value <= 1
    return AHEAD_COLOUR if is_ahead else BEHIND_COLOUR
