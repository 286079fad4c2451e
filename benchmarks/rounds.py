"""Time several loops in interleaved rounds, so that a noisy machine treats them alike."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

Loop = Callable[[int], None]
"""Does its work that many times."""


def compare(unit: str, loops: Mapping[str, Loop], *, rounds: int, count: int) -> None:
    """Print each loop's median rate, its range, and its ratio to the first loop's."""
    rates: dict[str, list[float]] = {name: [] for name in loops}
    for loop in loops.values():
        loop(count)
    for _ in range(rounds):
        for name, loop in loops.items():
            started = time.perf_counter()
            loop(count)
            rates[name].append(count / (time.perf_counter() - started))

    baseline = statistics.median(next(iter(rates.values())))
    print(f"{torch.get_num_threads()} threads\n\n| | {unit} | Range | Ratio |\n|---|---|---|---|")
    for name, values in rates.items():
        median = statistics.median(values)
        print(f"| {name} | {median:.0f} | {min(values):.0f}-{max(values):.0f} | {median / baseline:.2f} |")
