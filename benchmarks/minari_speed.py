"""Time `rlpipe.load` against the minari package's reading of every episode, on made sets in its three layouts."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import minari
import numpy as np
from gymnasium.spaces import Box
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from rounds import compare

import rlpipe


def write(folder: Path, kind: str, episodes: int, steps: int) -> None:
    rng, last = np.random.default_rng(0), np.arange(steps) == steps - 1
    storage = MinariStorage.new(folder, Box(-np.inf, np.inf, (17,), np.float64), Box(-1, 1, (6,)), data_format=kind)
    storage.update_metadata({"dataset_id": "made-v0", "minari_version": minari.__version__})
    storage.get_size = lambda: 0.0  # it would walk the folder after every episode
    storage.update_episodes(
        EpisodeBuffer(
            observations=rng.normal(size=(steps + 1, 17)),
            actions=rng.uniform(-1, 1, (steps, 6)).astype(np.float32),
            rewards=rng.normal(size=steps),
            terminations=np.zeros(steps, bool),
            truncations=last,
        )
        for _ in range(episodes)
    )


def with_minari(folder: Path, rows: int) -> None:
    assert sum(map(len, list(minari.MinariDataset(folder)))) == rows


def with_rlpipe(folder: Path, rows: int) -> None:
    assert len(rlpipe.load(folder)) == rows


def time_both(title: str, folder: Path) -> None:
    print(f"\n{title}")
    loops = {"minari": partial(with_minari, folder), "rlpipe": partial(with_rlpipe, folder)}
    compare("Rows/s", loops, rounds=5, count=minari.MinariDataset(folder).total_steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="the `data` folders of other sets to time")
    for folder in parser.parse_args().folders:
        time_both(str(folder), folder)
    for kind in ("hdf5", "arrow", "parquet"):
        for episodes, steps in ((500, 1000), (1000, 25)):
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder), kind, episodes, steps)
                time_both(f"{kind}, {episodes:,} episodes of {steps:,} steps", Path(folder))


if __name__ == "__main__":
    main()
