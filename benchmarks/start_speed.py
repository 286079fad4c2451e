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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["RLPIPE_HOME"]:
        data = write_made_data(Path(os.environ["RLPIPE_HOME"], "made.hdf5"), 1_000_000)
        run = ("task=halfcheetah-medium-v2", f"data.path={data}")
        cold = starting(*run)
        rounds = [
            {
                "`import torchrl`": importing(),
                "The same command again": starting(*run),
                "With a new `seed`": starting(*run, f"seed={number + 1}"),
                "With a new `train.steps`": starting(*run, f"train.steps={500_000 + number}"),
            }
            for number in range(args.rounds)
        ]
    print(f"| | Seconds | Range |\n|---|---|---|\n| The first command, which compiles | {cold:.0f} | |")
    for name in rounds[0]:
        seconds = [each[name] for each in rounds]
        print(f"| {name} | {statistics.median(seconds):.1f} | {min(seconds):.1f}-{max(seconds):.1f} |")


if __name__ == "__main__":
    main()
