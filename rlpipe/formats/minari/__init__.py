"""Read and write Minari's layouts: one HDF5 group, or one folder with an Arrow or Parquet table, per episode."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats import writer
from rlpipe.formats.columns import as_observations, take_group
from rlpipe.formats.io.errors import missing_keys, reading
from rlpipe.formats.io.frames import lazy_frames
from rlpipe.formats.io.hdf5 import Array, Group, open_hdf5, root_names
from rlpipe.formats.io.text import read_text
from rlpipe.formats.minari.catalogue import MAIN_FILE, UNKNOWN_FINAL, Catalogue, data_folder
from rlpipe.formats.minari.writing import export as export
from rlpipe.formats.reader import NoSteps, ReadOptions
from rlpipe.schema import LazyFrames, Recording

TITLE = "Minari (HDF5, Arrow and Parquet)"

_LARGEST = np.finfo(np.float32).max
_COLUMNS = ("observations", "actions", "rewards", "terminations", "truncations")


def matches(path: Path) -> bool:
    if not path.is_dir():
        return "episode_0" in root_names(path)
    described = data_folder(path) / "metadata.json"
    try:
        return described.with_name(MAIN_FILE).is_file() or (
            described.is_file() and b'"total_steps"' in read_text(described)
        )
    except DataError:
        return True  # reading names the cause; otherwise the tables would pass for RLlib's


def root_of(path: Path) -> Path:
    return path.parent if path.name == MAIN_FILE and path.is_file() else path


def parts(path: Path, options: ReadOptions) -> list[int]:
    """Return the episodes' ids."""
    catalogue = Catalogue.of(path)
    if catalogue.main_file:
        names = [name.removeprefix("episode_") for name in root_names(catalogue.main_file)]
    else:
        names = [entry.name for entry in catalogue.folder.iterdir()]
    ids = sorted(int(name) for name in names if name.isdecimal())
    with options.guard(), reading(path):
        if len(ids) < (listed := catalogue.metadata.get("total_episodes", 0)):
            first = min(set(range(len(ids) + 1)).difference(ids))
            raise DataError(
                f"{path}: {listed - len(ids):,} of its {listed:,} episodes are missing, first episode {first}"
            )
    return ids


def read(path: Path, options: ReadOptions) -> Iterator[Recording]:
    catalogue, ids = Catalogue.of(path), options.parts or parts(path, options)
    size = 1 if catalogue.cameras else catalogue.episodes_at_once
    if catalogue.main_file:
        with open_hdf5(catalogue.main_file, small_arrays=True) as file:
            yield from options.in_groups(ids, size, partial(_from_hdf5, catalogue, file, options))
    else:
        yield from options.in_groups(ids, size, partial(_from_tables, catalogue, options))


def _from_hdf5(catalogue: Catalogue, file: Group, options: ReadOptions, ids: Sequence[int]) -> Recording:
    source = _named(catalogue, ids)
    with reading(source):
        groups = [file[f"episode_{number}"] for number in ids]
        episodes = [
            {
                name: item if _path(name) in catalogue.cameras else np.asarray(item[()])
                for name, item in group.arrays().items()
            }
            for group in groups
        ]
        steps = [len(episode.get("rewards", ())) for episode in episodes]
        layouts = {
            (
                group.has_attribute(UNKNOWN_FINAL),
                *((name, len(item) - own) for name, item in episode.items() if item.shape),
            )
            for group, episode, own in zip(groups, episodes, steps, strict=True)
        }
        if len(layouts) > 1:
            raise DataError(f"{source} differ in their layouts")
        arrays: dict[str, Any] = {}
        for name, item in episodes[0].items():
            if isinstance(item, Array):
                arrays[_path(name)] = _Frames(len(item), item.lazy_frames)
            elif item.shape:
                arrays[_path(name)] = np.concatenate([episode[name] for episode in episodes])
        return _recording(catalogue, options, source, arrays, steps, known=not groups[0].has_attribute(UNKNOWN_FINAL))


def _named(catalogue: Catalogue, ids: Sequence[int]) -> str:
    return f"{catalogue.path}, " + (f"episode {ids[0]}" if len(ids) == 1 else f"episodes {ids[0]} to {ids[-1]}")


def _path(stored: str) -> str:
    """Return an array's path as the tables spell it, where a tuple's members are named by their numbers alone."""
    return stored.replace("/_index_", "/")


def _from_tables(catalogue: Catalogue, options: ReadOptions, ids: Sequence[int]) -> Recording:
    from rlpipe.formats.io import arrow  # the HDF5 layout should not wait for Arrow's import

    source, suffix, files = _named(catalogue, ids), f".{catalogue.metadata['data_format']}", []
    with reading(source):
        for folder in (f"{catalogue.folder}/{number}" for number in ids):
            found = [entry.path for entry in os.scandir(folder) if entry.name.endswith(suffix) and entry.name[0] != "."]
            if len(found) != 1:
                raise DataError(f"{source}: its folder must hold one {suffix} file, but holds {len(found)}")
            files += found
        table, lengths = arrow.read_tables(files)
        arrays: dict[str, Any] = {}
        for name, (column, shape) in arrow.leaves(table).items():
            shape = catalogue.spaces.get(name, {}).get("shape", shape)
            if name in catalogue.cameras:
                decode = partial(arrow.frames, files[0], name, shape or ())
                arrays[name] = _Frames(len(column), partial(lazy_frames, decode, file=Path(files[0]), name=name))
                continue
            array = arrow.numbers(column)
            if not name.startswith(("observations", "infos")):
                array = np.delete(array, np.cumsum(lengths) - 1, axis=0)  # each episode's last row is padding
            arrays[name] = array if shape is None else array.reshape(len(array), *shape)
        return _recording(catalogue, options, source, arrays, [length - 1 for length in lengths], known=True)


@dataclass(frozen=True)
class _Frames:
    count: int
    lazy_frames: Callable[[range], LazyFrames]

    def __len__(self) -> int:
        return self.count

    def take(self, rows: np.ndarray, axis: int) -> LazyFrames:
        """Return consecutive rows, as an array's `take` does."""
        return self.lazy_frames(range(rows[0], rows[-1] + 1))


def _recording(
    catalogue: Catalogue, options: ReadOptions, source: str, arrays: dict[str, Any], lengths: list[int], known: bool
) -> Recording:
    found = {name.partition("/")[0] for name in arrays}
    if missing := [name for name in _COLUMNS if name not in found]:
        raise missing_keys(source, missing, found)
    if min(lengths) < 1:
        raise NoSteps(source)
    for name in [name for name, array in arrays.items() if not _is_usable(array)]:
        options.say(logging.INFO, f"{catalogue.path}: {name!r} does not hold numbers, and is left out")
        del arrays[name]

    steps, observed = sum(lengths), take_group(arrays, "observations")
    for name, part in observed.items():
        if len(part) != steps + len(lengths):
            raise DataError(f"{source}: its {steps:,} steps need one observation more, but there are {len(part):,}")
        if isinstance(part, np.ndarray) and part.dtype == np.uint8:
            observed[name] = part.astype(np.float32)  # its space says that it is no camera
    places = np.arange(steps) + np.repeat(np.arange(len(lengths)), lengths)
    now, after = (
        as_observations({name: part.take(rows, axis=0) for name, part in observed.items()})
        for rows in (places, places + 1)
    )
    # An info belongs to the step that gave it, so the reset's is left out.
    infos = {
        name: info if len(info) == steps else info[places + 1]
        for name, info in take_group(arrays, "infos").items()
        if len(info) in (steps, steps + len(lengths))
    }
    flag = next((name for name in ("success", "is_success") if _is_flag(infos.get(name), steps)), None)
    recording = Recording(
        source=source,
        observations=now,
        next_observations=after if known else None,
        actions=_actions(take_group(arrays, "actions"), catalogue.spaces, source),
        rewards=None if catalogue.metadata.get(writer.NO_REWARDS) else arrays["rewards"],
        terminals=arrays["terminations"],
        timeouts=arrays["truncations"],
        terminal_resets=False,
        episode_lengths=lengths,
        successes=infos[flag] if flag else None,
        infos=infos,
        metadata=writer.with_labels(catalogue.metadata, catalogue.path),
    )
    if len(lengths) > 1:  # one episode alone is left to the checks of all formats, which say more
        columns = (recording.actions, arrays["rewards"], arrays["terminations"], arrays["truncations"])
        finite = options.non_finite or all(map(_is_finite, (*columns, *observed.values())))
        if (
            not finite
            or any(len(column) != steps for column in columns)
            or any(each.dtype != bool for each in columns[2:])
        ):
            raise DataError(f"{source}: one of them is damaged")
    return recording


def _is_finite(array: np.ndarray) -> bool:
    return array.dtype.kind != "f" or not array.size or -_LARGEST <= array.min() <= array.max() <= _LARGEST


def _is_usable(array: Any) -> bool:
    return isinstance(array, _Frames) or array.dtype.kind in "biuf"


def _is_flag(info: np.ndarray | None, steps: int) -> bool:
    return info is not None and info.size == steps and bool((info.astype(bool) == info).all())


def _actions(parts: Mapping[str, np.ndarray], spaces: Mapping[str, Any], source: str) -> np.ndarray:
    """Return the actions as one array. The members of a Dict or a Tuple are joined in the order of their space."""
    if not parts:
        raise DataError(f"{source}: its actions are not numbers")
    if "" in parts:
        return parts[""]
    order = [name.removeprefix("actions/") for name in spaces if name.removeprefix("actions/") in parts] or parts
    return np.concatenate([parts[name].reshape(len(parts[name]), -1) for name in order], axis=1)
