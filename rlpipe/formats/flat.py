"""Read flat arrays under D4RL's names or Gymnasium's, from a file or a dict."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats.columns import as_observations, flatten, plain, take_group
from rlpipe.formats.io.errors import missing_keys
from rlpipe.formats.io.limits import loaded_bytes, require_memory
from rlpipe.formats.reader import ReadOptions
from rlpipe.formats.writer import NO_REWARDS, is_ours
from rlpipe.schema import Recording

# A recording's fields, each with its other names.
NAMES = {
    "observations": ("observation", "obs"),
    "next_observations": ("next_observation", "next_obs", "new_obs"),
    "actions": ("action",),
    "rewards": ("reward",),
    "terminals": ("terminal", "terminations", "terminated", "terminateds"),
    "timeouts": ("timeout", "truncations", "truncated", "truncateds"),
    "dones": ("done",),
}
TERMINAL_RESETS = "rlpipe_terminal_resets"

_BLOCK_BYTES = 2**24


def recordings(items: Mapping[str, Any], path: Path, options: ReadOptions) -> Iterator[Recording]:
    """Read flat arrays under D4RL's names or Gymnasium's. Each has `shape`, `dtype` and `nbytes`, and is indexed."""
    per_row, ends = _cuttable(items) if options.streaming else ({}, np.ones(1, bool))
    require_memory(path, sum(loaded_bytes(item) for name, item in items.items() if name not in per_row))
    constants = {name: item[()] for name, item in items.items() if name not in per_row}
    for source, rows in pieces(path, ends, per_row.values(), options):
        yield parse({name: item[rows] for name, item in per_row.items()} | constants, source)


def pieces(path: Path, ends: np.ndarray, arrays: Iterable[Any], options: ReadOptions) -> Iterator[tuple[str, slice]]:
    """Name and yield the rows of flat arrays: all at once, or for a stream in blocks that stop at one of the `ends`."""
    cuts = np.flatnonzero(ends[:-1]) + 1 if options.streaming else np.empty(0, int)
    rows = max(1, _BLOCK_BYTES * len(ends) // max(1, sum(array.nbytes for array in arrays)))
    for start, stop in pairwise([0, *cuts[np.diff(cuts // rows, prepend=0) > 0].tolist(), None]):
        yield f"{path}, counting from row {start:,}" if start else str(path), slice(start, stop)


def _cuttable(items: Mapping[str, Any]) -> tuple[dict[str, Any], np.ndarray]:
    """Return the arrays with one entry per row, and the rows at which an episode surely ends."""
    terminals, timeouts, dones = (
        next((items[name] for name in (field, *NAMES[field]) if name in items), None)
        for field in ("terminals", "timeouts", "dones")
    )
    flags = [flag for flag in (dones if terminals is None else terminals, timeouts) if flag is not None]
    shape = flags[0].shape[:1] if flags else ()
    per_row = {name: item for name, item in items.items() if item.shape[:1] == shape and name[:9] != "metadata/"}
    columns = {"infos", *NAMES, *chain(*NAMES.values())}
    if (
        not shape
        or any(name.split("/")[0] in columns for name in items.keys() - per_row.keys())
        or any(math.prod(flag.shape[1:]) != 1 for flag in flags)
    ):
        return {}, np.ones(1, bool)  # read whole, so that a fault is named with the true lengths
    mark = items.get(f"metadata/{TERMINAL_RESETS}")
    resets = "infos/goal" not in items if mark is None else mark[()]
    ends = np.zeros(shape, bool)
    for flag in flags if resets else flags[1:]:
        ends |= flag[()].reshape(shape) != 0
    return per_row, ends


def parse(arrays: Mapping[str, Any], source: str) -> Recording:
    """Sort the arrays into a recording. Those under other names become infos or metadata."""
    arrays = flatten(arrays, source)
    found = {name.split("/")[0] for name in arrays}
    if "episode_terminals" in found:
        raise DataError(
            f"{source}: 'episode_terminals' marks d3rlpy's layout, whose flags mean other things than D4RL's. "
            "Load the file that d3rlpy wrote"
        )
    columns = _take_columns(arrays, found, source)
    if missing := [name for name in ("observations", "actions", "rewards") if name not in columns] + (
        [] if columns.keys() & {"terminals", "dones"} else ["terminals"]
    ):
        raise missing_keys(source, missing, found)

    infos: dict[str, np.ndarray] = {}
    metadata: dict[str, Any] = {}
    for name, value in arrays.items():
        if not name.startswith("metadata/"):
            value = _array(value, name, source)
            per_row = name.split("/")[0] == "infos" or value.shape[:1] == np.shape(columns["actions"])[:1]
            if per_row and value.ndim and value.dtype.kind in "biuf":
                infos[name.removeprefix("infos/")] = value
                continue
        *groups, leaf = name.removeprefix("metadata/").split("/")
        group = metadata
        for part in groups:
            group = group.setdefault(part, {})
        group[leaf] = plain(value)
    if is_ours(metadata, source) and metadata.get(NO_REWARDS):
        del columns["rewards"]

    return Recording(
        source=source,
        **_with_final_observations(columns),
        infos=infos["infos"] if list(infos) == ["infos"] else infos,  # Kitchen's is one array, not a group
        metadata=metadata,
        terminal_resets=metadata.get(TERMINAL_RESETS, "infos/goal" not in arrays),  # a goal is the mark of a maze
    )


def _take_columns(arrays: dict[str, Any], found: set[str], source: str) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    d4rl = {"observations", "terminals"} <= found  # there, a camera must stand under `images/`
    for field, others in NAMES.items():
        name = next((name for name in (field, *others) if name in found), None)
        if name is None or (field == "dones" and "terminals" in columns):
            continue
        parts = {part: _array(value, name, source) for part, value in take_group(arrays, name).items()}
        if field.endswith("observations"):
            columns[field] = parts.get("", parts) if d4rl else as_observations(parts)
        elif "" in parts:
            columns[field] = parts[""]
    if {"dones", "timeouts"} <= columns.keys() and columns["dones"].size == columns["timeouts"].size:
        dones = columns.pop("dones")
        columns["terminals"] = np.where(columns["timeouts"].reshape(dones.shape), 0, dones)
    return columns


def _with_final_observations(columns: dict[str, Any]) -> dict[str, Any]:
    """Split off each episode's final observation, if it is one more row of the array, as Gymnasium's loops keep it."""
    flags = [columns[name].reshape(-1) for name in ("terminals", "timeouts", "dones") if name in columns]
    observations, rows = columns["observations"], len(flags[0])
    parts = observations if isinstance(observations, dict) else {"": observations}
    shapes = {part.shape[:1] for part in parts.values()}
    if "next_observations" in columns or shapes == {(rows,)} or not rows or any(len(flag) != rows for flag in flags):
        return columns
    episode = np.cumsum([0, *np.any(flags, axis=0)[:-1]])
    if shapes != {(rows + episode[-1] + 1,)}:
        return columns
    for field, offset in (("observations", 0), ("next_observations", 1)):
        picked = {name: part[np.arange(rows) + episode + offset] for name, part in parts.items()}
        columns[field] = picked.get("", picked)
    return columns


def _array(value: Any, name: str, source: str) -> np.ndarray:
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"{source}: {name!r} is not an array ({error})") from error
