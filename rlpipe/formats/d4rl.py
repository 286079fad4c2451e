"""D4RL's layout: flat arrays in one HDF5 file, or in the dict that `get_dataset()` returns."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rlpipe import schema
from rlpipe.errors import DataError
from rlpipe.files import atomic
from rlpipe.formats._shared import missing_keys, open_hdf5
from rlpipe.schema import Key, Recording

NAME = "D4RL HDF5"
REQUIRED = ("observations", "actions", "rewards", "terminals")
OPTIONAL = ("timeouts", "next_observations")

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


def read(path: Path, cameras: Sequence[str] | None) -> Recording:
    arrays: dict[str, Any] = {}

    def keep(name: str, item: h5py.HLObject) -> None:
        if isinstance(item, h5py.Dataset):
            arrays[name] = item[()]

    with open_hdf5(path) as file:
        file.visititems(keep)
        # The visit passes over links, and over the second of two names for one array.
        for name in {*REQUIRED, *OPTIONAL}.intersection(file).difference(arrays):
            keep(name, file[name])
        arrays.update({f"metadata/{name}": value for name, value in file.attrs.items()})
    return parse(arrays, str(path))


def parse(arrays: Mapping[str, Any], source: str) -> Recording:
    """Sort D4RL's names into a recording. Arrays under other names become infos or metadata."""
    arrays = _flatten(arrays)
    nested = {name: _take_group(arrays, name, source) for name in ("observations", "next_observations")}
    if missing := [name for name in REQUIRED if name not in arrays and not nested.get(name)]:
        raise missing_keys(source, missing, {name.split("/")[0] for name in arrays})
    if "episode_terminals" in arrays:
        raise DataError(
            f"{source}: 'episode_terminals' marks d3rlpy's layout, whose flags mean other things than D4RL's"
        )

    columns: dict[str, Any] = {name: parts for name, parts in nested.items() if parts}
    columns |= {name: _array(arrays.pop(name), name, source) for name in REQUIRED + OPTIONAL if name in arrays}
    infos: dict[str, np.ndarray] = {}
    metadata: dict[str, Any] = {}
    for name, value in arrays.items():
        if not name.startswith("metadata/"):
            value = _array(value, name, source)
            per_row = name.split("/")[0] == "infos" or value.shape[:1] == columns["actions"].shape[:1]
            if per_row and value.ndim and value.dtype.kind in "biuf":
                infos[name.removeprefix("infos/")] = value
                continue
        *groups, leaf = name.removeprefix("metadata/").split("/")
        group = metadata
        for part in groups:
            group = group.setdefault(part, {})
        group[leaf] = _plain(value)

    return Recording(
        source=source,
        **columns,
        infos=infos["infos"] if list(infos) == ["infos"] else infos,  # Kitchen's is one array, not a group
        metadata=metadata,
        terminal_resets="infos/goal" not in arrays,  # the mark of a maze
    )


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
    """Write consecutive pieces of the arrays as they come."""
    with atomic(path) as partial, h5py.File(partial, "w") as file:
        file.update({f"metadata/{name}": value for name, value in metadata.items()})
        for piece in pieces:
            for name, values in piece.items():
                if name not in file:
                    row = values.shape[1:]
                    chunk = (max(1, _CHUNK_BYTES // values[0].nbytes), *row)
                    file.create_dataset(name, (0, *row), values.dtype, maxshape=(None, *row), chunks=chunk)
                file[name].resize(len(file[name]) + len(values), axis=0)
                file[name][-len(values) :] = values


def _take_group(arrays: dict[str, Any], group: str, source: str) -> dict[str, np.ndarray]:
    names = [name for name in arrays if name.startswith(f"{group}/")]
    return {name.removeprefix(f"{group}/"): _array(arrays.pop(name), name, source) for name in names}


def _flatten(arrays: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in arrays.items():
        flat |= _flatten(value, f"{prefix}{name}/") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return flat


def _array(value: Any, name: str, source: str) -> np.ndarray:
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"{source}: {name!r} is not an array ({error})") from error


def _plain(value: Any) -> Any:
    """Turn NumPy scalars and byte strings into Python's numbers and text."""
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    return value.decode(errors="replace") if isinstance(value, bytes) else value
