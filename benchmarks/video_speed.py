"""Training straight from video: the time to the first update, the extra disk, batches per second, and memory.

Linux only. `--lerobot PYTHON` names an interpreter that has `lerobot[dataset]`, whose loader then runs beside ours.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

import torch
from made_videos import write_clip, write_lerobot, write_repeats
from rounds import show
from start_speed import starting

import rlpipe
from rlpipe.buffers.batch_loader import BatchLoader
from rlpipe.buffers.samplers import Sampler
from rlpipe.buffers.windows import Windows

EPISODES, BATCH, CHUNK = 50, 8, 100
Timed = Callable[[int], list[float]]
"""Draws that many batches, and returns the seconds and the CPU seconds that they took."""

_MEMORY = f"""
import re, sys, rlpipe
def memory(): return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\\s+(\\d+)", open("/proc/self/status").read())))
load, imports = rlpipe.load, memory()
buffer = load(sys.argv[1], {BATCH}, windows=dict(action=range({CHUNK})))
print(imports, max(buffer.sample() is None or memory() for _ in range(30)))
"""


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def first_update(data: Path, rounds: int, overrides: list[str]) -> None:
    seconds, used = [], sum(os.times()[2:4])
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as os.environ["RLPIPE_HOME"]:  # so that no run finds anything cached
            seconds.append(starting("task=custom", f"data.path={data}", *overrides))
            extra = size_of(Path(os.environ["RLPIPE_HOME"]))
    print(f"First update after {statistics.median(seconds):.1f} s ({min(seconds):.1f}-{max(seconds):.1f})")
    print(f"That took {(sum(os.times()[2:4]) - used) / rounds:.1f} CPU seconds on average")
    print(f"Extra disk: {extra:,} bytes, for a source of {size_of(data):,}", flush=True)


def ours(draw: Callable[[], object]) -> Timed:
    def timed(batches: int) -> list[float]:
        for _ in range(4):  # those that were fetched while it was waiting
            draw()
        started, used = time.perf_counter(), time.process_time()
        for _ in range(batches):
            draw()
        seconds = [time.perf_counter() - started, time.process_time() - used]
        before = 0.0
        while (now := time.process_time()) - before > 0.005:  # until its threads are idle
            before = now
            time.sleep(0.3)
        return seconds

    return timed


def lerobots(python: str, data: Path, workers: int, exits: ExitStack) -> Timed:
    command = [python, Path(__file__).parent / "peers/with_lerobot.py", data, *map(str, (BATCH, CHUNK, workers))]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": os.environ["RLPIPE_HOME"]}
    peer = exits.enter_context(subprocess.Popen(command, stdin=-1, stdout=-1, text=True, env=env))

    def timed(batches: int) -> list[float]:
        print(batches, file=peer.stdin, flush=True)
        return list(map(float, peer.stdout.readline().split()))

    return timed


def batches_per_second(data: Path, lerobot: str | None, rounds: int, batches: int) -> None:
    buffer = rlpipe.load(data, BATCH, windows={"action": range(CHUNK)}, frames="video")
    table = buffer.storage.storage
    windows = Windows(table, [*table.leaves("observation"), "action"], {"action": range(CHUNK)})
    loader, updates = BatchLoader({Sampler(windows, torch.arange(len(table))): BATCH}, seed=0), count()
    with ExitStack() as exits:
        loaders = {}
        for workers in sorted({len(os.sched_getaffinity(0)), 4}) if lerobot else ():
            loaders[f"LeRobot, {workers} workers"] = lerobots(lerobot, data, workers, exits)
        loaders["rlpipe, in training"] = ours(lambda: loader[next(updates)])
        loaders["rlpipe, `buffer.sample()`"] = ours(buffer.sample)
        for timed in loaders.values():
            timed(1)
        found = [{name: timed(batches) for name, timed in loaders.items()} for _ in range(rounds)]
    rates = {name: [batches / each[name][0] for each in found] for name in loaders}
    costs = {name: f"{1000 * statistics.median(each[name][1] for each in found) / batches:.0f}" for name in loaders}
    show("Batches/s", rates, {"CPU ms per batch": costs})


def memory(data: Path) -> str:
    output = subprocess.run([sys.executable, "-c", _MEMORY, data], check=True, capture_output=True).stdout
    imports, most = (int(each) * 1024 / 1e6 for each in output.split())
    return f"{most:.0f} MB, of which {imports:.0f} MB for the imports"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lerobot", metavar="PYTHON")
    parser.add_argument("--clip", type=Path, help="a 640 by 480 AV1 video of LeRobot's, in place of the made one")
    parser.add_argument("--only", choices=["start", "batches", "memory"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batches", type=int, default=100)
    parser.add_argument("overrides", nargs="*", default=["algo=act_small"], help="of the run whose start is timed")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        video = write_repeats(folder / "video.mp4", args.clip or write_clip(folder / "clip.mp4"))
        write = partial(write_lerobot, video=video)
        data = write(folder / "data", EPISODES)
        if args.only in (None, "start"):
            first_update(data, args.rounds, args.overrides)
        os.environ["RLPIPE_HOME"] = str(folder / "home")
        if args.only in (None, "batches"):
            batches_per_second(data, args.lerobot, args.rounds, args.batches)
        if args.only in (None, "memory"):
            print(f"Memory with {EPISODES} episodes: {memory(data)}")
            print(f"Memory with {10 * EPISODES} episodes: {memory(write(folder / 'more', 10 * EPISODES))}")


if __name__ == "__main__":
    main()
