"""Draw the ratios that the benchmarks last measured, beside their goals."""

import json

from matplotlib.figure import Figure

from benchmarks.measure import RESULTS


def main() -> None:
    rows = {work: row for work, row in json.loads(RESULTS.read_text()).items() if row["goal"]}
    figure = Figure(figsize=(9, 0.27 * len(rows) + 1.2), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows.values()):
        axes.barh(place, row["ratio"], color="#2a7f62" if row["met"] else "#d9822b", height=0.7)
        axes.plot([row["goal"]] * 2, [place - 0.42, place + 0.42], color="black")
        axes.text(1.06 * max(row["ratio"], row["goal"]), place, f"{row['ratio']:.2f}", va="center", size=8)
    axes.set_yticks(
        range(len(rows)), [work + " (lower is better)" * row["at_most"] for work, row in rows.items()]
    )
    axes.set(xscale="log", xlim=(0.25, 40), ylim=(len(rows) - 0.4, -0.6), xlabel="ratio to the peer")
    axes.set_xticks([0.5, 1, 2, 4, 10, 20], ["0.5", "1", "2", "4", "10", "20"])
    axes.set_title("Green meets its goal (the black mark); orange falls short", size=10)
    axes.tick_params(labelsize=8)
    figure.savefig(RESULTS.with_name("performance.png"), dpi=90)
    print(f"Wrote {RESULTS.with_name('performance.png')}")


if __name__ == "__main__":
    main()
