"""Batches from LeRobot's own loader, set up as its trainer does. `video_speed.py` runs this in LeRobot's environment.

For each line of input it draws that many batches, and prints how many seconds that took.
"""

import sys
import time

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset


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
        started = time.perf_counter()
        for _ in range(int(line)):
            next(batches)
        seconds = time.perf_counter() - started
        time.sleep(1)  # until its workers are idle
        print(seconds, flush=True)


if __name__ == "__main__":
    main()
