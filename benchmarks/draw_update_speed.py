"""Draw the README's chart from what `update_speed.py --json` wrote."""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib.figure import Figure
from update_speed import LIMIT

TITLES = {"iql": "IQL", "td3_bc": "TD3+BC", "fql": "FQL"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rates", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    measured = json.loads(args.rates.read_text())
    shown = {algo: {name: each for name, each in rates.items() if name != LIMIT} for algo, rates in measured.items()}
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    panels = figure.subplots(len(shown), sharex=True, height_ratios=list(map(len, shown.values())), squeeze=False)
    for axes, (algo, rates) in zip(panels[:, 0], shown.items(), strict=True):
        medians = {name: statistics.median(each) for name, each in rates.items()}
        names = sorted(medians, key=medians.get)
        colours = ["#1f6feb" if name.startswith("rlpipe") else "#a8b1bb" for name in names]
        axes.bar_label(axes.barh(names, [medians[name] for name in names], color=colours), fmt="%.0f", padding=3)
        axes.set_title(TITLES[algo], loc="left", fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Updates per second on two CPU cores (median; fp32 unless marked)")
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
