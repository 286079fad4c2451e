"""Read ManiSkill's trajectories: an HDF5 file with a group for each, and a JSON file beside it."""

import logging
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats import robot_columns
from rlpipe.formats.io.errors import listing, missing_keys, reading
from rlpipe.formats.io.hdf5 import Array, Group, first_whole, hdf5_files, open_hdf5
from rlpipe.formats.io.paths import by_number
from rlpipe.formats.io.text import parse_metadata, read_text
from rlpipe.formats.reader import NoSteps, ReadOptions
from rlpipe.formats.robot_columns import Images, first_of, is_camera, is_image, is_vector, within
from rlpipe.formats.roles import ColumnRoles
from rlpipe.formats.selection import select_columns
from rlpipe.schema import TEXTS, Recording

TITLE = "ManiSkill HDF5"
OPTIONS = ("columns",)

_CAMERA = re.compile(r"obs/(?:sensor_data|image)/(.+)/rgb")
_SETTINGS = ("obs/sensor_param/", "obs/camera_param/")
_POINTS = "obs/pointcloud/"


def matches(path: Path) -> bool:
    return first_whole(_files(path), lambda file: "actions" not in file and bool(_trajectories(file)))


def root_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def parts(path: Path, options: ReadOptions, *, columns: ColumnRoles | None = None) -> list[str]:
    with open_hdf5(_file(path)) as file:
        return _trajectories(file)


def read(path: Path, options: ReadOptions, *, columns: ColumnRoles | None = None) -> Iterator[Recording]:
    names, path = options.parts or parts(path, options), _file(path)
    with open_hdf5(path) as file:
        yield from options.each(names, partial(_trajectory, file, _metadata(path), columns, options))


def _files(path: Path) -> list[Path]:
    return hdf5_files(path) if path.is_dir() else [path]


def _file(path: Path) -> Path:
    if len(files := _files(path)) != 1:
        raise DataError(
            f"{path} holds {listing([file.name for file in files])}. Name one file, or give a glob. ManiSkill stores "
            "the same trajectories again for each kind of observation and of control"
        )
    return files[0]


def _trajectories(file: Group) -> list[str]:
    return sorted((name for name in file if re.fullmatch(r"traj_\d{1,18}", name)), key=by_number)


def _metadata(path: Path) -> dict[str, Any]:
    if not (beside := path.with_suffix(".json")).is_file():
        return {}
    with reading(beside):
        stored = parse_metadata(read_text(beside), beside)
        metadata = {name: stored[name] for name in ("env_info", "source_type", "source_desc") if name in stored}
        settings = stored.get("env_info", {}).get("env_kwargs") or {}
        rate = robot_columns.rate_in(settings.get("sim_config") or {}) or robot_columns.rate_in(settings)
    return metadata | ({"fps": rate} if rate else {})


def _state_of(items: Mapping[str, Array]) -> list[str]:
    """Return the vectors that were observed. Without observations, return the simulator's state."""
    observed = [name for name in within(items, "obs") if 0 not in items[name].shape] or within(items, "env_states")
    vectors = [name for name in observed if is_vector(items[name]) and not name.startswith((*_SETTINGS, _POINTS))]
    return ["obs/state"] if "obs/state" in vectors else sorted(vectors)


def _trajectory(
    file: Group, metadata: dict[str, Any], columns: ColumnRoles | None, options: ReadOptions, name: str
) -> Recording:
    source = f"{file.file}, {name}"
    with reading(source):
        items = file[name].arrays()
        pictures = [key for key in within(items, "obs") if is_image(items[key]) and not key.startswith(_POINTS)]
        names = {
            key: found[1] if (found := _CAMERA.fullmatch(key)) else robot_columns.camera_name(key) for key in pictures
        }
        images = Images.of(source, items, names, [key for key in names if is_camera(items[key])], columns, options)
        state, others = _state_of(items), images.others(items)
        if not (state or names or (columns and columns.observation)):
            raise missing_keys(source, ["obs"], items)
        selection = select_columns(
            file.file,
            others,
            columns,
            options,
            observed={"state": state},
            own=ColumnRoles(
                action=tuple(sorted(within(items, "actions"))) or None,
                reward=first_of(["rewards"], items),
                terminal=first_of(["terminated"], items),
                timeout=first_of(["truncated"], items),
            ),
            cameras=images.cameras,
            left_out=images.left_out,
            routine=("success",),
        )
        if state and state[0].startswith("env_states") and not (columns and columns.observation):
            told = "it has no 'obs', so the state is the simulator's 'env_states', which the environment does not show"
            options.say_of(logging.WARNING, file.file, f"{told}. ManiSkill's replay_trajectory adds observations")
        if not (length := len(items[action := selection.roles["action"][0]])):
            raise NoSteps(source)
        used = {key: items[key] for key in (*selection.numeric, *images.cameras.values())}
        if wrong := [key for key in used if len(used[key]) not in (length, length + 1)]:
            raise DataError(f"{source}: {wrong[0]!r} has {len(used[wrong[0]]):,} rows and {action!r} has {length:,}")
        small = {key: item for key, item in others.items() if key in used or not key.startswith(_POINTS)}
        stored = robot_columns.read_columns(small, selection, [length, length + 1])
        arrays = {key: array[:length] for key, array in stored.items()}

        def frames(rows: range) -> dict[str, Any]:
            return {camera: items[key].lazy_frames(rows) for camera, key in images.cameras.items()}

        successors = None
        if all(len(used[key]) > length for key in (*selection.roles["observation"], *images.cameras.values())):
            successors = selection.observations({key: array[1:] for key, array in stored.items()}, source)
            successors |= {f"images/{camera}": each for camera, each in frames(range(1, length + 1)).items()}
        flags = robot_columns.keep_last_flags(arrays, selection, columns)
        return selection.recording(
            source,
            arrays,
            frames=frames(range(length)),
            metadata=metadata | {TEXTS: robot_columns.text_columns(arrays, selection)},
            infos=flags | {"episode_index": np.full(length, int(name.removeprefix("traj_")))},
            next_observations=successors,
            successes=arrays.get("success"),
            episode_lengths=[length],
        )
