"""What every contender in the race of updates shares: its settings, its data, and how it is told to run.

A contender is a process. It reads a number of updates from each line of its input, makes them, and answers `done`.
"""

import argparse
import sys
from collections.abc import Callable
from typing import NamedTuple

import h5py
import numpy as np


class Work(NamedTuple):
    """One algorithm at the sizes that all contenders use."""

    title: str
    hidden: tuple[int, ...] = (256, 256)
    batch_size: int = 256
    changes: dict[str, object] = {}  # noqa: RUF012
    """To rlpipe's settings of the algorithm."""


# The D4RL algorithms have their default sizes. FQL and HIQL have those of the scores in docs/benchmarks.md.
WORK = {
    "iql": Work("IQL"),
    "td3_bc": Work("TD3+BC"),
    "cql": Work("CQL", (256, 256, 256)),
    "rebrac": Work("ReBRAC", (256, 256, 256), 1024),
    "rlpd": Work("SAC, 10 critics", changes={"critic_updates": 1}),
    "fql": Work("FQL"),
    "hiql": Work("HIQL"),
}
LR, DISCOUNT, TAU = 3e-4, 0.99, 0.005
EXPECTILE, BETA, MAX_WEIGHT = 0.7, 3.0, 100.0
DONE = "done"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("algo", choices=WORK)
    parser.add_argument("data")
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--xla-flags", default="")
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
