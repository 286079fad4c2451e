"""ACT batches per second: rlpipe's cache against opening the HDF5 file and decoding its JPEGs for each sample.

A batch is 8 samples, each with a state, three 480x640 frames and 100 actions. All files are in the page cache.
"""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import cv2
import h5py
import numpy as np
import torch
from made_data import ALOHA_STEPS, CAMERAS, write_aloha
from rounds import compare
from torch.utils.data import default_collate

import rlpipe

BATCH_SIZE, CHUNK = 8, 100


def decoded_batch(files: list[Path], rng: np.random.Generator, *, floats: bool) -> object:
    samples = []
    for _ in range(BATCH_SIZE):
        step = int(rng.integers(ALOHA_STEPS))
        with h5py.File(files[rng.integers(len(files))]) as file:
            state, recorded = file["observations/qpos"][step], file["action"][step : step + CHUNK]
            frames = [cv2.imdecode(file[f"observations/images/{name}"][step], cv2.IMREAD_COLOR) for name in CAMERAS]
        images = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)
        actions = np.pad(recorded, ((0, CHUNK - len(recorded)), (0, 0)))
        samples.append((images / 255 if floats else images, state, actions, np.arange(CHUNK) < len(recorded)))
    return default_collate(samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as os.environ["RLPIPE_HOME"]:
        write_aloha(Path(data), args.episodes)
        files, started = sorted(Path(data).iterdir()), time.perf_counter()
        buffer = rlpipe.load(data, BATCH_SIZE, windows={"action": range(CHUNK)})
        seconds = time.perf_counter() - started
        source, cache = (
            sum(file.stat().st_size for file in Path(folder).rglob("*")) for folder in (data, os.environ["RLPIPE_HOME"])
        )
        print(
            f"{len(buffer) * len(CAMERAS):,} frames: {source / 1e9:.2f} GB of files, "
            f"a cache of {cache / 1e9:.2f} GB, built in {seconds:.1f} s"
        )
        draws = {
            "Decoding per sample, to floats as ACT's loader does": partial(
                decoded_batch, files, np.random.default_rng(0), floats=True
            ),
            "Decoding per sample, left as uint8": partial(decoded_batch, files, np.random.default_rng(0), floats=False),
            "rlpipe, uint8": buffer.sample,
        }

        def repeat(name: str, count: int) -> None:
            for _ in range(count):
                draws[name]()

        compare("Batches/s", {name: partial(repeat, name) for name in draws}, rounds=args.rounds, count=100)


if __name__ == "__main__":
    main()
