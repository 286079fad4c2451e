"""What every contender in the race of updates shares: its settings, its data, and how it is told to run.

A contender is a process. It reads a number of updates from each line of its input, makes them, and answers `done`.
"""

import argparse
import sys
from collections.abc import Callable

import h5py
import numpy as np

BATCH_SIZE, HIDDEN, LR, DISCOUNT, TAU = 256, (256, 256), 3e-4, 0.99, 0.005
EXPECTILE, BETA, MAX_WEIGHT = 0.7, 3.0, 100.0
ALPHA, FLOW_STEPS = 10.0, 10
DONE = "done"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("algo")
    parser.add_argument("data")
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--amp", default="false")
    return parser.parse_args()


def read(path: str) -> dict[str, np.ndarray]:
    with h5py.File(path) as file:
        return {name: file[name][()] for name in file}


def orders() -> int:
    """Report that the last order is done, and wait for the next. 0 ends the race."""
    print(f"\n{DONE}", flush=True)
    return int(sys.stdin.readline() or 0)


def serve(loop: Callable[[int], object]) -> None:
    """`loop` makes that many updates, and returns when they are finished."""
    loop(1)
    while updates := orders():
        loop(updates)
