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


def ratio(rates: list[float], baseline: list[float]) -> float:
    """Return the median of the rounds' own ratios, which a change in the machine's speed disturbs least."""
    return statistics.median(own / other for own, other in zip(rates, baseline, strict=True))


def show(unit: str, rates: Rates, columns: Mapping[str, Mapping[str, str]] | None = None) -> None:
    """Print each loop's median rate, its range, its ratio to the first loop's, and any other `columns`."""
    columns, baseline, rows = columns or {}, next(iter(rates.values())), []
    for name, values in rates.items():
        figures = [rounded(statistics.median(values)), f"{rounded(min(values))}-{rounded(max(values))}"]
        rows.append(
            [name, *figures, f"{ratio(values, baseline):.2f}", *(each.get(name, "") for each in columns.values())]
        )
    print(f"{machine()}\n", table(["", unit, "Range", "Ratio", *columns], rows), "", sep="\n", flush=True)


def compare(unit: str, loops: Mapping[str, Loop], *, rounds: int, count: int) -> None:
    show(unit, race(loops, rounds=rounds, count=count))


def machine() -> str:
    processor = torch.cpu.get_capabilities()["cpu_name"]
    return f"{torch.get_num_threads()} threads of {processor} ({torch.backends.cpu.get_cpu_capability()})"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def rounded(rate: float) -> str:
    return f"{rate:,.{0 if rate >= 10 else 1 if rate >= 1 else 3}f}"
