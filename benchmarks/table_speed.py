"""Time `rlpipe.load` on a million rows of CSV, beside pyarrow's own `read_csv` on the same file."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from logged_tasks import Stock

import rlpipe


def tables(rows: int) -> dict[str, tuple[pa.Table, dict]]:
    """Return the stock task's logs in three forms, and a table of floats, each with its roles."""
    rng, logs = np.random.default_rng(0), Stock().logs(rows)
    shuffled = logs.take(rng.permutation(len(logs)))
    ids = pc.binary_join_element_wise("shop-", shuffled["episode"].cast(pa.string()), "")
    dates = pa.array(np.datetime64("2024-01-01") + shuffled["step"].to_numpy())
    floats = {f"x{number}": rng.normal(size=rows) for number in range(10)} | {"r": rng.normal(size=rows)}
    floats |= {"a": rng.integers(5, size=rows), "id": np.arange(rows) // 50, "t": np.arange(rows) % 50}
    roles = {"observation": "x*", "action": "a", "reward": "r", "episode": "id", "order": "t"}
    return {
        "in order": (logs, Stock.columns),
        "shuffled": (shuffled, Stock.columns),
        "shuffled, text ids and dates": (
            shuffled.set_column(0, "episode", ids).set_column(1, "step", dates),
            Stock.columns,
        ),
        "floats, shuffled": (pa.table(floats).take(rng.permutation(rows)), roles),
    }


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10**6)
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name, (table, roles) in tables(given.rows).items():
            pyarrow.csv.write_csv(
                table, path := Path(folder, "logs.csv"), pyarrow.csv.WriteOptions(quoting_style="none")
            )
            works = partial(pyarrow.csv.read_csv, path), partial(rlpipe.load, path, columns=roles)
            rounds = [list(map(seconds, works)) for _ in range(1 + given.rounds)][1:]
            arrow, own = map(statistics.median, zip(*rounds, strict=True))
            size = path.stat().st_size / 1e6
            print(
                f"{name} ({size:.0f} MB): pyarrow {arrow:.3f} s, rlpipe {own:.3f} s, {own / arrow:.1f} times",
                flush=True,
            )


if __name__ == "__main__":
    main()
