"""Time several loops in interleaved rounds, so that a noisy machine treats them alike."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

Loop = Callable[[int], object]
"""Does its work that many times."""
Rates = dict[str, list[float]]


def race(loops: Mapping[str, Loop], *, rounds: int, count: int) -> Rates:
    """Return each loop's rate in each round, after a round that is not timed."""
    rates: Rates = {name: [] for name in loops}
    for loop in loops.values():
        loop(count)
    for _ in range(rounds):
        for name, loop in loops.items():
            started = time.perf_counter()
            loop(count)
            rates[name].append(count / (time.perf_counter() - started))
    return rates


def show(unit: str, rates: Rates, columns: Mapping[str, Mapping[str, str]] | None = None) -> None:
    """Print each loop's median rate, its range, its ratio to the first loop's, and any other `columns`."""
    columns = columns or {}
    baseline = statistics.median(next(iter(rates.values())))
    rows = [["", unit, "Range", "Ratio", *columns], ["---"] * (4 + len(columns))]
    for name, values in rates.items():
        median = statistics.median(values)
        figures = [_rounded(median), f"{_rounded(min(values))}-{_rounded(max(values))}", f"{median / baseline:.2f}"]
        rows.append([name, *figures, *(column.get(name, "") for column in columns.values())])
    print(f"{torch.get_num_threads()} threads\n", *(f"| {' | '.join(row)} |" for row in rows), "", sep="\n", flush=True)


def compare(unit: str, loops: Mapping[str, Loop], *, rounds: int, count: int) -> None:
    show(unit, race(loops, rounds=rounds, count=count))


def _rounded(rate: float) -> str:
    return f"{rate:,.{0 if rate >= 10 else 1}f}"
