"""Batches from LeRobot's own loader, set up as its trainer does. `video_speed.py` runs this in LeRobot's environment.

For each line of input it draws that many batches, and prints the seconds and the CPU seconds that they took.
"""

import multiprocessing
import os
import sys
import time
from pathlib import Path

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset


def cpu_seconds() -> float:
    """Return the CPU time of this process and its workers."""
    stats = [Path(f"/proc/{each.pid}/stat").read_text() for each in multiprocessing.active_children()]
    ticks = sum(int(field) for stat in stats for field in stat.rpartition(")")[2].split()[11:13])
    return time.process_time() + ticks / os.sysconf("SC_CLK_TCK")


def main() -> None:
    root, size, chunk, workers = sys.argv[1], *map(int, sys.argv[2:])
    windows = {"action": [step / 30 for step in range(chunk)]}
    dataset = LeRobotDataset(
        "made/videos", root, delta_timestamps=windows, video_backend="torchcodec", return_uint8=True
    )
    batches = iter(torch.utils.data.DataLoader(dataset, size, shuffle=True, num_workers=workers, prefetch_factor=4))
    for line in sys.stdin:
        for _ in range(4 * workers):  # those that were fetched while it was waiting
            next(batches)
        started, used = time.perf_counter(), cpu_seconds()
        for _ in range(int(line)):
            next(batches)
        seconds = time.perf_counter() - started, cpu_seconds() - used
        before = 0.0
        while (now := cpu_seconds()) - before > 0.005:  # its workers refill their queues, which would slow the next
            before = now
            time.sleep(1)
        print(*seconds, flush=True)


if __name__ == "__main__":
    main()
