"""Read the xArm data of FOWM (Feng et al., 2023): a pickled dict of arrays, `buffer.pkl`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats.columns import as_array, flatten, holds_frames
from rlpipe.formats.io.errors import missing_keys
from rlpipe.formats.io.paths import require_inside
from rlpipe.formats.io.pickles import load_arrays
from rlpipe.formats.reader import ReadOptions
from rlpipe.formats.robot_columns import Images, instruction_in, is_camera, is_image, read_columns, text_columns
from rlpipe.formats.roles import ColumnRoles
from rlpipe.formats.selection import select_columns
from rlpipe.schema import TEXTS, Recording

TITLE = "xArm buffer.pkl"
OPTIONS = ("columns",)
FPS = 15  # not stored; LeRobot's copies say so

_KEYS = ("observations", "next_observations", "actions", "rewards", "dones", "masks")


def matches(path: Path) -> bool:
    if not _file(path).is_file():
        return False
    with _file(path).open("rb") as file:
        return file.read(2) in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def read(path: Path, options: ReadOptions, *, columns: ColumnRoles | None = None) -> Iterator[Recording]:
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
    now, after = (_observations(data[key], key, path) for key in ("observations", "next_observations"))
    extras = flatten({name: value for name, value in stored.items() if not {name, f"{name}s"} & set(_KEYS)}, path)
    items = now | {key: as_array(data[key], key, path) for key in ("actions", "rewards")}
    items |= {"dones": dones, "masks": masks} | {
        name: np.asarray(value, _type_of(value)) for name, value in extras.items()
    }

    parts = {name: name.removeprefix("observations/") for name in now}
    # The camera is named `image`, as in LeRobot's copies of these sets.
    names = {name: "image" for name in now if parts[name] == "rgb"}
    cameras = list(names)
    if options.reader_version > 1:
        names = {name: parts[name].removeprefix("images/") for name in now if is_image(now[name])} | names
        cameras = [name for name in names if name in cameras or is_camera(now[name])]
    images = Images.of(path, now, names, cameras, columns, options)
    selection = select_columns(
        path,
        items := images.others(items),
        columns,
        options,
        observed={parts[name]: [name] for name in now if name not in names},
        own=ColumnRoles(action=("actions",), reward="rewards", instruction=instruction_in(items)),
        cameras=images.cameras,
        left_out=images.left_out,
        routine=("dones", "masks"),
    )
    arrays = read_columns(items, selection, [len(dones)])
    successors = None
    if set(selection.roles["observation"]) <= set(now):
        if missing := [f"next_{name}" for name in now if name not in after]:
            raise missing_keys(path, missing, (f"next_{name}" for name in after))
        successors = selection.observations(after, path)
        successors |= {f"images/{camera}": _rgb(after[name]) for camera, name in images.cameras.items()}
    yield selection.recording(
        str(path),
        {name: each for name, each in arrays.items() if name not in _KEYS or name in selection.numeric},
        frames={camera: _rgb(now[name]) for camera, name in images.cameras.items()},
        metadata={"fps": FPS, TEXTS: text_columns(arrays, selection)},
        next_observations=successors,
        terminals=masks == 0,
        timeouts=(dones == 1) & (masks == 1),
    )


def _file(path: Path) -> Path:
    return path / "buffer.pkl" if path.is_dir() else path


def _observations(stored: Any, key: str, path: Path) -> dict[str, np.ndarray]:
    """Return the observations, or their successors, by the names of the observations' columns."""
    if not isinstance(stored, dict):
        stored = {"rgb" if as_array(stored, key, path).ndim == 4 else "state": stored}
    return {f"observations/{name}": as_array(stored[name], key, path) for name in stored}


def _type_of(value: Any) -> type | None:
    """Only an array can be a column of numbers. Anything else is kept as objects, so that its rows may differ."""
    return None if isinstance(value, np.ndarray) else object


def _rgb(frames: np.ndarray) -> np.ndarray:
    is_grey = is_camera(frames) and not holds_frames(frames)
    return np.repeat(frames.reshape(*frames.shape[:3], 1), 3, axis=3) if is_grey else frames
