"""Memory in use while loading and sampling 20 GB of frames. Linux only; it needs that much free disk.

The page cache is not counted: the figure is the process's anonymous and shared memory, with its imports, read
every few milliseconds.
"""

import argparse
import math
import os
import re
import tempfile
import threading
import time
from pathlib import Path

from made_data import ALOHA_STEPS, CAMERAS, FRAME_SIZE, write_aloha

import rlpipe


def memory() -> int:
    return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", Path("/proc/self/status").read_text())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=20)
    episode_bytes = ALOHA_STEPS * len(CAMERAS) * 3 * math.prod(FRAME_SIZE)
    episodes = math.ceil(parser.parse_args().gigabytes * 1e9 / episode_bytes)
    readings = [memory()]

    def watch() -> None:
        while True:
            readings.append(memory())
            time.sleep(0.005)

    threading.Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as os.environ["RLPIPE_HOME"]:
        write_aloha(Path(data), episodes)
        started = time.perf_counter()
        buffer = rlpipe.load(data, 8, windows={"action": range(100)}, prefetch=2)
        loaded, batches = time.perf_counter(), 2 * len(buffer) // 8
        for _ in range(batches):
            buffer.sample()
        print(
            f"{episodes * episode_bytes / 1e9:.1f} GB of frames, loaded in {loaded - started:.0f} s, "
            f"then {batches:,} batches at {batches / (time.perf_counter() - loaded):.0f} a second. "
            f"Peak memory {max(readings) / 1e9:.2f} GB, of which {readings[0] / 1e9:.2f} GB for the imports"
        )


if __name__ == "__main__":
    main()
