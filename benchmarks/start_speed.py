"""Seconds from the command to its first update, on a million made rows, against importing torchrl."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from made_data import write_made_data
from processes import with_caches_in
from rounds import machine, ratio, table

WARM = "The same command again"
HYPERPARAMETERS = ("algo.actor_lr=1e-4", "algo.discount=0.995", "algo.expectile=0.8")


def importing() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torchrl"], check=True)
    return time.perf_counter() - started


def starting(*overrides: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "rlpipe.train", "device=cpu", "log.every=1", f"out={out}", *overrides]
        metrics, started = Path(out, "metrics.jsonl"), time.perf_counter()
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as run:
            while not (metrics.exists() and metrics.stat().st_size):
                assert run.poll() is None, command
                time.sleep(0.02)
            run.kill()
            return time.perf_counter() - started


def one_round(folder: Path, run: tuple[str, ...]) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=folder) as caches:
        os.environ.update(with_caches_in(Path(caches)))
        return {
            "`import torchrl` alone": importing(),
            "With empty caches": starting(*run),
            WARM: starting(*run),
            "With a new seed and length": starting(*run, "seed=1", "train.steps=500000"),
            "With a new learning rate, discount and expectile": starting(*run, *HYPERPARAMETERS),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run = ("task=halfcheetah-medium-v2", f"data.path={write_made_data(Path(folder, 'made.hdf5'), 1_000_000)}")
        rounds = [one_round(Path(folder), run) for _ in range(args.rounds)]
    seconds = {name: [each[name] for each in rounds] for name in rounds[0]}
    rows = [
        [name, f"{statistics.median(own):.1f}", f"{min(own):.1f}-{max(own):.1f}", f"{ratio(own, seconds[WARM]):.1f}"]
        for name, own in seconds.items()
    ]
    print(f"{machine()}\n", table(["", "Seconds", "Range", "Ratio"], rows), sep="\n")


if __name__ == "__main__":
    main()
