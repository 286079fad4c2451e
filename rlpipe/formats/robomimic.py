"""Read robomimic's layout: one HDF5 file, with a group per demonstration."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats.columns import as_observations, holds_frames, plain, take_group
from rlpipe.formats.io.errors import missing_keys, reading
from rlpipe.formats.io.hdf5 import Array, Group, open_hdf5, root_names
from rlpipe.formats.io.paths import by_number
from rlpipe.formats.io.text import parse_metadata
from rlpipe.formats.reader import NoSteps, ReadOptions
from rlpipe.schema import Recording

TITLE = "robomimic HDF5"


def matches(path: Path) -> bool:
    names = root_names(path)
    return "data" in names and "actions" not in names and bool(parts(path, ReadOptions()))


def parts(path: Path, options: ReadOptions) -> list[str]:
    with open_hdf5(path) as file:
        names = file["data"] if isinstance(file["data"], Group) else ()
        return sorted((name for name in names if name.startswith("demo")), key=by_number)


def read(path: Path, options: ReadOptions) -> Iterator[Recording]:
    demos = options.parts or parts(path, options)
    with open_hdf5(path) as file:
        yield from options.each(demos, partial(_demo, path, file["data"], _metadata(file, set(demos))))


def _metadata(file: Group, demos: set[str]) -> dict[str, Any]:
    listed = file["mask"].arrays() if "mask" in file else {}
    masks = {name: list(map(plain, item[()].tolist())) for name, item in listed.items()}
    metadata: dict[str, Any] = {"masks": {name: [demo for demo in masks[name] if demo in demos] for name in masks}}
    if "env_args" in file["data"].attrs:
        metadata["env_args"] = parse_metadata(file["data"].attrs["env_args"], f"{file.file}: 'env_args'")
        if rate := metadata["env_args"].get("env_kwargs", {}).get("control_freq"):
            metadata["fps"] = rate
    return metadata


def _demo(path: Path, data: Group, metadata: dict[str, Any], name: str) -> Recording:
    source = f"{path}, {name}"

    def observed(items: dict[str, Array]) -> Any:
        found: dict[str, Any] = {}
        for key, item in items.items():
            if holds_frames(item):
                found[key] = item.lazy_frames(range(len(item)))
            elif "depth" not in key:
                found[key] = item[()]
        return as_observations(found)

    with reading(source):
        items = data[name].arrays()
        now, after = take_group(items, "obs"), take_group(items, "next_obs")
        if not now and "states" in items:
            raise DataError(f"{source} has 'states' but no 'obs'. robomimic's dataset_states_to_obs.py extracts those")
        if missing := ["obs"] * (not now) + ["actions"] * ("actions" not in items):
            raise missing_keys(source, missing, data[name])
        if not (length := len(actions := items.pop("actions")[()])):
            raise NoSteps(source)
        if (declared := data[name].attrs.get("num_samples", length)) != length:
            raise DataError(f"{source} has {length:,} actions, but its 'num_samples' says {declared:,}")
        rewards = items.pop("rewards")[()] if "rewards" in items else None
        infos = {key: item[()] for key, item in items.items() if item.shape[:1] == (length,) and item.size}
        # Earlier dones mark successes, after which the demonstration goes on.
        dones = (
            np.where(np.arange(length) == length - 1, infos["dones"].reshape(length), 0) if "dones" in infos else None
        )
        if (number := name.rpartition("_")[2]).isdecimal():
            infos["demo"] = np.full(length, int(number))
        return Recording(
            source=source,
            observations=observed(now),
            next_observations=observed(after) if after else None,
            actions=actions,
            rewards=rewards,
            dones=dones,
            episode_lengths=[length],
            infos={key: array for key, array in infos.items() if array.dtype.kind in "biuf"},
            metadata=metadata,
        )
