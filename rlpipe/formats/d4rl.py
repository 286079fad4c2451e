"""D4RL's layout: flat arrays in one HDF5 file."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rlpipe import schema
from rlpipe.errors import DataError
from rlpipe.files import atomic
from rlpipe.formats import _written
from rlpipe.formats._hdf5 import Array, open_hdf5
from rlpipe.formats._limits import loaded_bytes
from rlpipe.formats._named import NAMES, TERMINAL_RESETS, parse
from rlpipe.formats._request import ReadOptions
from rlpipe.schema import Episodes, Key, Recording

NAME = "D4RL HDF5"

_CHUNK_BYTES = 2**15
_BLOCK_BYTES = 2**24
_NAMES: dict[Key, str] = {
    schema.OBSERVATION: "observations",
    schema.NEXT_OBSERVATION: "next_observations",
    schema.ACTION: "actions",
    schema.REWARD: "rewards",
    schema.TERMINAL: "terminals",
    schema.TIMEOUT: "timeouts",
    schema.INFO: "infos",
}


def matches(path: Path) -> bool:
    return h5py.is_hdf5(path)


def read(path: Path, request: ReadOptions) -> Iterator[Recording]:
    with open_hdf5(path, request.allowance) as file:
        items = file.distinct_arrays()
        for name in set(NAMES).intersection(file).difference(items):
            if isinstance(item := file[name], Array):
                items[name] = item
        for item in items.values():
            item.declare()
        attributes = {f"metadata/{name}": np.asarray(value) for name, value in file.attrs.items()}
        yield from recordings(items | attributes, path, request)


def recordings(items: Mapping[str, Any], path: Path, request: ReadOptions) -> Iterator[Recording]:
    """Read flat arrays under D4RL's names or Gymnasium's. Each has `shape`, `dtype` and `nbytes`, and is indexed."""
    per_row, ends = _cuttable(items) if request.streaming else ({}, np.ones(1, bool))
    request.allowance.hold(path, sum(loaded_bytes(item) for name, item in items.items() if name not in per_row))
    constants = {name: item[()] for name, item in items.items() if name not in per_row}
    for source, rows in pieces(path, ends, per_row.values(), request):
        yield parse({name: item[rows] for name, item in per_row.items()} | constants, source)


def pieces(path: Path, ends: np.ndarray, arrays: Iterable[Any], request: ReadOptions) -> Iterator[tuple[str, slice]]:
    """Name and yield the rows of flat arrays: all at once, or for a stream in blocks that stop at one of the `ends`."""
    cuts = np.flatnonzero(ends[:-1]) + 1 if request.streaming else np.empty(0, int)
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


def named(rows: Mapping[Key, np.ndarray]) -> dict[str, np.ndarray]:
    """Return rows under D4RL's names. The parts of a nested observation become a group."""
    return {
        "/".join([name, *schema.parts(key)[len(schema.parts(group)) :]]): (
            values[:, 0] if group in (schema.REWARD, schema.TERMINAL, schema.TIMEOUT) else values
        )
        for group, name in _NAMES.items()
        for key, values in rows.items()
        if schema.within(key, group)
    }


def write(path: Path, pieces: Iterable[Mapping[str, np.ndarray]], metadata: Mapping[str, Any]) -> None:
    """Write consecutive pieces of the arrays as they come, and then the metadata."""
    with atomic(path) as partial, h5py.File(partial, "w") as file:
        for piece in pieces:
            for name, values in piece.items():
                if name not in file:
                    row = values.shape[1:]
                    chunk = (max(1, _CHUNK_BYTES // values[0].nbytes), *row)
                    file.create_dataset(name, (0, *row), values.dtype, maxshape=(None, *row), chunks=chunk)
                file[name].resize(len(file[name]) + len(values), axis=0)
                file[name][-len(values) :] = values
        file.update({f"metadata/{name}": value for name, value in metadata.items()})


def export(target: Path, pieces: Iterable[Episodes], note: _written.Note) -> None:
    metadata: dict[str, Any] = {TERMINAL_RESETS: True}

    def arrays() -> Iterator[dict[str, np.ndarray]]:
        known: set[bool] = set()
        for piece in pieces:
            known.update(piece.known.tolist())
            if len(known) > 1:
                raise DataError(
                    f"{piece.source}: only some episodes have a final observation, which D4RL's layout cannot say. "
                    "Convert to minari"
                )
            metadata.update(_written.marked_metadata(piece, note))
            if np.delete(piece.columns[schema.TERMINAL], piece.ends).any():
                metadata[TERMINAL_RESETS] = False
            yield _exported(piece, note)

    write(target, arrays(), metadata)


def _exported(piece: Episodes, note: _written.Note) -> dict[str, np.ndarray]:
    if cameras := _written.cameras_of(piece):
        note(f"cameras. These are left out: {', '.join(key[-1] for key in cameras)}")
    if not (keys := [key for key in piece.observations if key not in cameras]):
        raise DataError(f"{piece.source} has cameras alone, which D4RL's layout cannot hold. Convert to minari")
    arrays = {
        "observations": _written.joined(piece.observations, keys, "'observations'", note),
        "actions": piece.columns[schema.ACTION],
        "rewards": _written.rewards_of(piece, note),
        "terminals": piece.columns[schema.TERMINAL],
        "timeouts": piece.columns[schema.TIMEOUT],
    }
    if piece.known.all():
        arrays["next_observations"] = np.roll(arrays["observations"], -1, axis=0)
        arrays["next_observations"][piece.ends] = _written.joined(
            piece.final_observations, keys, "'observations'", note
        )
    infos = _written.infos_of(piece)
    return arrays | (infos if list(infos) == ["infos"] else {f"infos/{name}": infos[name] for name in infos})
