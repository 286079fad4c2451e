"""Draw the README's chart from what `update_speed.py --json` wrote."""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib.figure import Figure
from peers.contender import WORK
from rounds import rounded
from update_speed import LIMIT, OURS, XLA_FLAGS

COLOURS = {OURS: "#1f6feb", "JAX": "#8c959f", "TorchRL, eager": "#d0d7de"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rates", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    measured = json.loads(args.rates.read_text())
    figure = Figure(figsize=(7.5, 5), layout="constrained")
    axes, place, ticks, bars = figure.subplots(), 0.0, {}, {}
    for algo, found in measured["algorithms"].items():
        medians = {name: statistics.median(rates) for name, rates in found["rates"].items()}
        medians["JAX"] = max(medians[name] for name in XLA_FLAGS)
        shown = [name for name in COLOURS if name in medians]
        ticks[place + (len(shown) - 1) / 2] = WORK[algo].title
        for name in shown:
            bars[name] = axes.barh(place, 100 * medians[name] / medians[LIMIT], 0.9, color=COLOURS[name])
            axes.bar_label(bars[name], [f"{rounded(medians[name])}/s"], padding=3, fontsize=9)
            place += 1
        place += 0.7
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.set(
        xlim=(0, 100), ylim=(place - 1, -0.8), xlabel="Speed, in percent of the limit that the matrix products set"
    )
    axes.set_title(f"Updates per second in fp32, on {measured['machine']}", loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(bars.values(), bars.keys(), loc="outside lower center", ncols=len(bars), frameon=False)
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
