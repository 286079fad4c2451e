"""Read the xArm data of FOWM (Feng et al., 2023): a pickled dict of arrays, `buffer.pkl`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats.columns import as_array
from rlpipe.formats.io.errors import missing_keys
from rlpipe.formats.io.paths import require_inside
from rlpipe.formats.io.pickles import load_arrays
from rlpipe.formats.reader import ReadOptions
from rlpipe.schema import Recording

TITLE = "xArm buffer.pkl"
FPS = 15  # not stored; LeRobot's copies say so

_KEYS = ("observations", "next_observations", "actions", "rewards", "dones", "masks")


def matches(path: Path) -> bool:
    if not _file(path).is_file():
        return False
    with _file(path).open("rb") as file:
        return file.read(2) in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def read(path: Path, options: ReadOptions) -> Iterator[Recording]:
    path = _file(path)
    require_inside(path)
    with path.open("rb") as file:
        stored = load_arrays(file, path)
    if not isinstance(stored, dict):
        raise DataError(f"{path}: holds a {type(stored).__name__}, not a dict of arrays")
    data = {key: stored[name] for key in _KEYS for name in (key[:-1], key) if name in stored}
    if missing := [key for key in _KEYS if key not in data]:
        raise missing_keys(path, missing, stored)
    dones, masks = (as_array(data[key], key, path).reshape(-1) for key in ("dones", "masks"))
    if len(dones) != len(masks):
        raise DataError(f"{path}: arrays differ in length: 'masks' has {len(masks):,} rows and 'dones' {len(dones):,}")
    for key, flags in (("dones", dones), ("masks", masks)):
        if (rows := np.flatnonzero(~np.isin(flags, (0, 1)))).size:
            raise DataError(f"{path}: {key!r} must be 0 or 1, but row {rows[0]} holds {flags[rows[0]]}")
    yield Recording(
        source=str(path),
        observations=_observations(data["observations"], "observations", path),
        next_observations=_observations(data["next_observations"], "next_observations", path),
        actions=as_array(data["actions"], "actions", path),
        rewards=as_array(data["rewards"], "rewards", path),
        terminals=masks == 0,
        timeouts=(dones == 1) & (masks == 1),
        metadata={"fps": FPS},
    )


def _file(path: Path) -> Path:
    return path / "buffer.pkl" if path.is_dir() else path


def _observations(stored: Any, key: str, path: Path) -> dict[str, np.ndarray]:
    """Return the observations by name. The camera is named `image`, as in LeRobot's copies of these sets."""
    if not isinstance(stored, dict):
        stored = {"rgb" if as_array(stored, key, path).ndim == 4 else "state": stored}
    return {"images/image" if name == "rgb" else str(name): as_array(stored[name], key, path) for name in stored}
