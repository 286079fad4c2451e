"""Read flat arrays under D4RL's names or Gymnasium's, from a file or a dict."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats import episode_ids
from rlpipe.formats.columns import as_array, as_observations, flatten, plain, take_group
from rlpipe.formats.io.errors import listing, missing_keys
from rlpipe.formats.io.limits import loaded_bytes, require_memory
from rlpipe.formats.reader import ReadOptions
from rlpipe.formats.writer import NO_REWARDS, is_ours, with_labels
from rlpipe.schema import TEXTS, Recording, Texts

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

_FIELDS = {*NAMES, *chain(*NAMES.values())}
_BLOCK_BYTES = 2**24


def recordings(items: Mapping[str, Any], path: Path, options: ReadOptions) -> Iterator[Recording]:
    """Read flat arrays under D4RL's names or Gymnasium's. Each has `shape`, `dtype` and `nbytes`, and is indexed."""
    per_row, ends = _cuttable(items) if options.streaming else ({}, np.ones(1, bool))
    require_memory(path, sum(loaded_bytes(item) for name, item in items.items() if name not in per_row))
    constants = {name: item[()] for name, item in items.items() if name not in per_row}
    for source, rows in pieces(path, ends, per_row.values(), options):
        yield parse({name: item[rows] for name, item in per_row.items()} | constants, source, options)


def pieces(path: Path, ends: np.ndarray, arrays: Iterable[Any], options: ReadOptions) -> Iterator[tuple[str, slice]]:
    """Yield a name and a slice of rows: one for all, or when streaming one per block of whole episodes."""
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
    if (
        not shape
        or (timeouts is None and not items.keys().isdisjoint(episode_ids.NAMES))
        or (terminals is None and dones is None)
        or any(name.split("/")[0] in {"infos", *_FIELDS} for name in items.keys() - per_row.keys())
        or any(math.prod(flag.shape[1:]) != 1 for flag in flags)
    ):
        return {}, np.ones(1, bool)  # read whole, so that ids are seen together and a fault has the true lengths
    mark = items.get(f"metadata/{TERMINAL_RESETS}")
    resets = "infos/goal" not in items if mark is None else mark[()]
    ends = np.zeros(shape, bool)
    for flag in flags if resets else flags[1:]:
        ends |= flag[()].reshape(shape) != 0
    return per_row, ends


def parse(
    arrays: Mapping[str, Any], source: str, options: ReadOptions | None = None, *, needs_ends: bool = True
) -> Recording:
    """Sort the arrays into a recording. Those under other names become infos, text columns or metadata.

    Unless it `needs_ends`, arrays with neither flags nor episode ids are one episode.
    """
    options, found = options or ReadOptions(), {str(name).split("/")[0] for name in arrays}
    if "episode_terminals" in found:
        raise DataError(
            f"{source}: 'episode_terminals' marks d3rlpy's layout, whose flags mean other things than D4RL's. "
            "Load the file that d3rlpy wrote"
        )
    arrays = flatten({name: _by_member(name, value) for name, value in arrays.items()}, source)
    columns = _take_columns(arrays, found, source, options)
    rows = len(np.atleast_1d(columns.get("actions", ())))
    others = {name: as_array(value, name, source) for name, value in arrays.items() if not name.startswith("metadata/")}
    ids = episode_ids.find_ids(others, rows) if options.reader_version > 1 else None
    has_flags = bool(columns.keys() & {"terminals", "dones"})
    missing = [name for name in ("observations", "actions", "rewards") if name not in columns]
    if missing := missing + ["terminals"] * (needs_ends and not has_flags and ids is None):
        raise missing_keys(source, missing, found)

    last = _flagged(columns, rows)
    is_regrouped, lengths = False, None if has_flags or "timeouts" in columns else [rows]
    if ids is not None and last is not None:
        name, values = ids
        if has_flags and "timeouts" in columns:
            if (episode_ids.last_rows(values) & ~last)[:-1].any():
                message = f"{name!r} changes at rows with no terminal or timeout. The flags decide where episodes end. "
                options.say(logging.WARNING, message + "Remove the timeouts to split by that column")
        elif not has_flags or (values != values[0]).any():
            order = episode_ids.grouping(name, values, last, options)
            columns, others = _reordered(columns, order, rows), _reordered(others, order, rows)
            ends, is_regrouped = episode_ids.last_rows(values[order]), not isinstance(order, slice)
            last, lengths = last[order] | ends, np.diff(np.flatnonzero(ends), prepend=-1).tolist()

    infos, metadata = _infos_and_metadata(arrays | others, rows)
    if is_ours(metadata, source) and metadata.get(NO_REWARDS):
        del columns["rewards"]
    return Recording(
        source=source,
        **_with_final_observations(columns, None if is_regrouped else last),
        episode_lengths=lengths,
        infos=infos["infos"] if list(infos) == ["infos"] else infos,  # Kitchen's is one array, not a group
        metadata=with_labels(metadata, source),
        terminal_resets=metadata.get(TERMINAL_RESETS, "infos/goal" not in arrays),  # a goal is the mark of a maze
    )


def _by_member(name: Any, value: Any) -> Any:
    """Turn a list with one dict per step, as a loop over a Dict space collects it, into a dict of lists."""
    is_list = isinstance(value, list | tuple) or (
        isinstance(value, np.ndarray) and value.dtype == object and value.ndim
    )
    if name not in _FIELDS or not is_list or not len(value):
        return value
    if not all(isinstance(step, Mapping) and step.keys() == value[0].keys() for step in value):
        return value
    return {member: _by_member(name, [step[member] for step in value]) for member in value[0]}


def _take_columns(arrays: dict[str, Any], found: set[str], source: str, options: ReadOptions) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    d4rl = {"observations", "terminals"} <= found  # there, a camera must stand under `images/`
    for field, others in NAMES.items():
        name = next((name for name in (field, *others) if name in found), None)
        if name is None or (field == "dones" and "terminals" in columns):
            continue
        parts = {part: as_array(value, name, source) for part, value in take_group(arrays, name).items()}
        if field.endswith("observations") and parts:
            columns[field] = parts.get("", parts) if d4rl else as_observations(parts)
        elif "" in parts:
            columns[field] = parts[""]
        elif field == "actions" and parts:
            columns[field] = _joined_actions(parts, f"{source}: {name!r}", options)
        elif parts or field not in ("next_observations", "timeouts"):
            raise DataError(f"{source}: {name!r} must be one array, but is a group of {listing(list(parts))}")
    if {"dones", "timeouts"} <= columns.keys() and columns["dones"].size == columns["timeouts"].size:
        dones = columns.pop("dones")
        columns["terminals"] = np.where(columns["timeouts"].reshape(dones.shape), 0, dones)
    return columns


def _joined_actions(parts: Mapping[str, np.ndarray], name: str, options: ReadOptions) -> np.ndarray:
    if len({part.shape[:1] for part in parts.values()}) > 1 or not all(
        part.ndim and part.size for part in parts.values()
    ):
        shapes = [f"{member} {part.shape}" for member, part in parts.items()]
        raise DataError(f"{name} must have one row per step in each of its members, but has {listing(shapes)}")
    options.say(logging.INFO, f"The members of the actions are joined in this order: {listing(list(parts))}")
    return np.concatenate([part.reshape(len(part), -1) for part in parts.values()], axis=1)


def _flagged(columns: Mapping[str, Any], rows: int) -> np.ndarray | None:
    """Mark the rows that have a flag. Return None if the flags do not fit the rows, which validation will name."""
    flags = [columns[name] for name in ("terminals", "timeouts", "dones") if name in columns]
    if not rows or any(flag.size != rows or flag.dtype.kind not in "biuf" for flag in flags):
        return None
    return np.any([np.zeros(rows, bool), *(flag.reshape(rows) != 0 for flag in flags)], axis=0)


def _reordered(arrays: Any, order: Any, rows: int) -> Any:
    """Put the rows in `order`, in each array that has one entry per row. `arrays` may be nested dicts."""
    if isinstance(arrays, dict):
        return {name: _reordered(part, order, rows) for name, part in arrays.items()}
    return arrays[order] if arrays.shape[:1] == (rows,) else arrays


def _infos_and_metadata(arrays: Mapping[str, Any], rows: int) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    infos: dict[str, np.ndarray] = {}
    metadata: dict[str, Any] = {}
    texts: Texts = {}
    for name, value in arrays.items():
        if not name.startswith("metadata/") and value.ndim:
            if value.dtype.kind in "biuf" and (name.split("/")[0] == "infos" or len(value) == rows):
                infos[name.removeprefix("infos/")] = value
                continue
            if len(value) == rows:
                texts[tuple(name.split("/"))] = value
                continue
        *groups, leaf = name.removeprefix("metadata/").split("/")
        group = metadata
        for part in groups:
            group = group.setdefault(part, {})
        group[leaf] = plain(value)
    return infos, metadata | ({TEXTS: texts} if texts else {})


def _with_final_observations(columns: dict[str, Any], last: np.ndarray | None) -> dict[str, Any]:
    """Split off each episode's final observation, if it is one more row of the array, as Gymnasium's loops keep it."""
    observations = columns["observations"]
    parts = observations if isinstance(observations, dict) else {"": observations}
    shapes = {part.shape[:1] for part in parts.values()}
    if "next_observations" in columns or last is None or shapes == {last.shape}:
        return columns
    episode = np.cumsum([0, *last[:-1]])
    if shapes != {(len(last) + episode[-1] + 1,)}:
        return columns
    for field, offset in (("observations", 0), ("next_observations", 1)):
        picked = {name: part[np.arange(len(last)) + episode + offset] for name, part in parts.items()}
        columns[field] = picked.get("", picked)
    return columns
