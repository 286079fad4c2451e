"""Read and write D4RL's layout: flat arrays in one HDF5 file."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rlpipe import schema
from rlpipe.errors import DataError
from rlpipe.files import atomic
from rlpipe.formats import writer
from rlpipe.formats.flat import NAMES, TERMINAL_RESETS, recordings
from rlpipe.formats.io.hdf5 import Array, open_hdf5
from rlpipe.formats.reader import Rank, ReadOptions
from rlpipe.schema import Episodes, Key, Recording

TITLE = "D4RL HDF5"
RANK = Rank.FALLBACK

_CHUNK_BYTES = 2**15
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


def read(path: Path, options: ReadOptions) -> Iterator[Recording]:
    with open_hdf5(path) as file:
        items = file.distinct_arrays()
        for name in set(NAMES).intersection(file).difference(items):
            if isinstance(item := file[name], Array):
                items[name] = item
        for item in items.values():
            item.require_written()
        attributes = {f"metadata/{name}": np.asarray(value) for name, value in file.attrs.items()}
        yield from recordings(items | attributes, path, options)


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


def export(target: Path, pieces: Iterable[Episodes], note: writer.Note) -> None:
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
            metadata.update(writer.marked_metadata(piece, note, flat=True))
            if np.delete(piece.columns[schema.TERMINAL], piece.ends).any():
                metadata[TERMINAL_RESETS] = False
            yield _exported(piece, note)

    write(target, arrays(), metadata)


def _exported(piece: Episodes, note: writer.Note) -> dict[str, np.ndarray]:
    if cameras := writer.cameras_of(piece):
        note(f"cameras. These are left out: {', '.join(key[-1] for key in cameras)}")
    if not (keys := [key for key in piece.observations if key not in cameras]):
        raise DataError(f"{piece.source} has cameras alone, which D4RL's layout cannot hold. Convert to minari")
    arrays = {
        "observations": writer.joined(piece.observations, keys, "'observations'", note),
        "actions": piece.columns[schema.ACTION],
        "rewards": writer.rewards_of(piece, note),
        "terminals": piece.columns[schema.TERMINAL],
        "timeouts": piece.columns[schema.TIMEOUT],
    }
    if piece.known.all():
        arrays["next_observations"] = np.roll(arrays["observations"], -1, axis=0)
        arrays["next_observations"][piece.ends] = writer.joined(piece.final_observations, keys, "'observations'", note)
    infos = writer.infos_of(piece)
    return arrays | (infos if list(infos) == ["infos"] else {f"infos/{name}": infos[name] for name in infos})
