"""Resident memory over a run many times the demo's length, with its evaluations, logs and checkpoints. Linux only.

It fails if memory grows by more than 5% between the second and the last tenth of the run.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import rlpipe
from rlpipe.config.compose import compose
from rlpipe.training.trainer import Trainer

PARTS, TOLERANCE = 10, 0.05


class Watch(rlpipe.Hook):
    every = 100

    def __init__(self) -> None:
        self.readings: list[tuple[int, float, int]] = []

    def after_updates(self, trainer: Trainer) -> None:
        if not trainer.finished:  # only the last evaluation is filmed
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            megabytes = pages * os.sysconf("SC_PAGE_SIZE") / 1e6
            self.readings.append((trainer.step, megabytes, len(list(Path("/proc/self/fd").iterdir()))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for rlpipe.train")
    parser.add_argument("--times", type=float, default=10, help="the run's length, as a multiple of train.steps")
    given = parser.parse_intermixed_args()
    steps, watch = round(given.times * compose(given.overrides).train.steps), Watch()
    with tempfile.TemporaryDirectory() as folder:
        rlpipe.fit(*given.overrides, f"train.steps={steps}", f"out={folder}", hooks=[watch])
    if len(watch.readings) < PARTS:
        sys.exit(f"The run needs more than {PARTS * watch.every:,} updates.")

    print("| Up to update | Median, MB | Highest, MB | Open files |\n|---|---|---|---|")
    medians = []
    for part in np.array_split(np.array(watch.readings), PARTS):
        step, highest, files = part.max(0)
        medians.append(np.median(part[:, 1]))
        print(f"| {step:,.0f} | {medians[-1]:,.0f} | {highest:,.0f} | {files:.0f} |")
    growth = medians[-1] / medians[1] - 1  # the first part warms up
    print(f"From the second tenth to the last: {medians[-1] - medians[1]:+.1f} MB ({growth:+.1%})")
    sys.exit(int(growth > TOLERANCE))


if __name__ == "__main__":
    main()
