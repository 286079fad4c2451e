"""Eight stacked IQL seeds against eight single runs, two at a time: whole commands, on made rows. Linux only.

A shared machine's speed drifts by more than the two ways differ. So they take turns, and each is suspended in between.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from made_data import write_made_data
from rounds import machine, table

SEEDS, AT_A_TIME, ROWS, TURN_SECONDS = 8, 2, 1_000_000, 3


@dataclass
class Way:
    waiting: list[list[str]]
    """Each command's overrides."""
    at_a_time: int
    seconds: float = 0.0
    peaks: list[int] = field(default_factory=list)
    running: list[subprocess.Popen[bytes]] = field(default_factory=list)

    def take_turn(self) -> None:
        started = time.perf_counter()
        self.send(signal.SIGCONT)
        while (self.waiting or self.running) and time.perf_counter() - started < TURN_SECONDS:
            if self.waiting and len(self.running) < self.at_a_time:
                self._start(self.waiting.pop(0))
            time.sleep(0.05)
            self._reap()
        self.send(signal.SIGSTOP)
        self.seconds += time.perf_counter() - started

    def send(self, number: signal.Signals) -> None:
        for job in self.running:
            os.killpg(job.pid, number)

    def _start(self, overrides: list[str]) -> None:
        variables = os.environ | {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // self.at_a_time))}
        command, quiet = [sys.executable, "-m", "rlpipe.train", *overrides], subprocess.DEVNULL
        self.running.append(subprocess.Popen(command, env=variables, stdout=quiet, stderr=quiet, process_group=0))

    def _reap(self) -> None:
        for job in list(self.running):
            ended, status, usage = os.wait4(job.pid, os.WNOHANG)
            if ended:
                self.running.remove(job)
                assert status == 0, job.args
                self.peaks.append(usage.ru_maxrss * 1024)


def race(*ways: Way) -> None:
    try:
        while any(way.waiting or way.running for way in ways):
            for way in ways:
                way.take_turn()
    finally:
        for way in ways:
            way.send(signal.SIGKILL)


def compare(data: Path, out: Path, steps: int, width: int, singles: int = SEEDS) -> tuple[Way, Way]:
    shared = [*f"task=custom algo=iql compile=true train.steps={steps}".split(), f"data.path={data}"]
    shared.append(f"algo.hidden=[{width},{width}]")
    single = Way([[*shared, f"seed={seed}", f"out={out / str(seed)}"] for seed in range(singles)], AT_A_TIME)
    stacked = Way([[*shared, f"seeds={list(range(SEEDS))}", f"out={out / 'stacked'}"]], 1)
    race(single, stacked)
    summaries = [json.loads(path.read_text()) for path in out.rglob("summary.json")]
    assert [(summary["steps"], summary["compiled"]) for summary in summaries] == [(steps, True)] * (singles + SEEDS)
    return single, stacked


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--width", type=int, default=256, help="of the two hidden layers")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data = write_made_data(Path(folder, "made.hdf5"), ROWS)
        compare(data, Path(folder, "fill-the-cache"), 1, given.width, singles=1)
        ways = compare(data, Path(folder, "timed"), given.steps, given.width)
    rows = []
    for name, way in zip(("Single runs, two at a time", "Stacked"), ways, strict=True):
        memory = [sum(way.peaks), sum(sorted(way.peaks)[-way.at_a_time :])]
        rows.append(
            [
                name,
                f"{way.seconds:.0f}",
                f"{ways[0].seconds / way.seconds:.2f}",
                *(f"{each / 1e9:.2f}" for each in memory),
            ]
        )
    header = ["", "Seconds", "Speed-up", "Memory of all processes, GB", "At any one time, GB"]
    print(f"{machine()}\n", table(header, rows), sep="\n")


if __name__ == "__main__":
    main()
