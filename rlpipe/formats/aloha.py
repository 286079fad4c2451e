"""Read and write ALOHA's layout: one HDF5 file per episode, with raw or JPEG frames."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from rlpipe.errors import DataError
from rlpipe.files import atomic
from rlpipe.formats import robot_columns
from rlpipe.formats.columns import join
from rlpipe.formats.io.errors import listing, missing_keys
from rlpipe.formats.io.frames import as_rgb, decode_image, lazy_frames
from rlpipe.formats.io.hdf5 import Array, Group, first_whole, hdf5_files, open_hdf5
from rlpipe.formats.reader import NoSteps, ReadOptions
from rlpipe.formats.robot_columns import Images, first_encoded, is_camera, is_encoded_camera, is_image
from rlpipe.formats.robot_parts import with_parts
from rlpipe.formats.roles import ColumnRoles
from rlpipe.formats.selection import Selection, select_columns
from rlpipe.schema import TEXTS, Clip, LazyFrames, Recording

TITLE = "ALOHA HDF5 (a file or a folder)"
OPTIONS = ("columns",)
FPS = 50  # ALOHA's own files do not say

_IMAGES = "observations/images/"
_MAIN = {"action": "action", "observation": "observations/qpos"}
_OBJECTS = "observations/env_state"
_END_OF_JPEG = b"\xff\xd9"


def matches(path: Path) -> bool:
    return first_whole(
        parts(path, ReadOptions()),
        lambda file: "actions" not in file and isinstance(file.get("observations"), Group),
    )


def parts(path: Path, options: ReadOptions, *, columns: ColumnRoles | None = None) -> list[Path]:
    return hdf5_files(path) if path.is_dir() else [path]


def read(path: Path, options: ReadOptions, *, columns: ColumnRoles | None = None) -> Iterator[Recording]:
    episodes = options.each(options.parts or parts(path, options), partial(_Episode.read, columns, options))
    first = None
    files: list[str] = []
    for group in ([episode] for episode in episodes) if options.streaming else filter(None, [list(episodes)]):
        _require_alike(path, [first := first or group[0], *group][not files :])
        files += [episode.file.name for episode in group]
        yield _recording(str(group[0].file if options.streaming else path), group, files, options)


def _recording(source: str, episodes: Sequence["_Episode"], files: list[str], options: ReadOptions) -> Recording:
    first, lengths = episodes[0], [episode.length for episode in episodes]
    every = dict.fromkeys(name for episode in episodes for name in episode.arrays)
    shared = [name for name in every if all(name in episode.arrays for episode in episodes)]
    if lacking := [name for name in every if name not in shared]:
        options.say(logging.WARNING, f"{source}: not all episodes have {listing(lacking)}, which is left out")
    arrays = {name: join(name, {str(episode.file): episode.arrays[name] for episode in episodes}) for name in shared}
    observed = {part: names for part, names in first.selection.observed.items() if set(names) <= set(shared)}
    roles = {role: names for role, names in first.selection.roles.items() if not set(names) & set(lacking)}
    selection = replace(first.selection, observed=observed, roles=roles)
    recording = selection.recording(
        source,
        arrays,
        frames={camera: LazyFrames([episode.clip(camera) for episode in episodes]) for camera in first.compressed},
        metadata={"fps": first.fps or FPS, "files": files, TEXTS: robot_columns.text_columns(arrays, selection)},
        infos={name: arrays[name] for name in roles.get("reward", ())},  # where earlier releases put it
        episode_lengths=lengths,
    )
    assert isinstance(recording.infos, dict)
    recording.infos = {name.removeprefix("observations/"): array for name, array in recording.infos.items()}
    if all(numbers := [re.search(r"\d{1,18}$", episode.file.stem) for episode in episodes]):
        recording.infos.setdefault("episode_index", np.repeat([int(each[0]) for each in numbers if each], lengths))
    return recording


def write(
    path: Path, actions: np.ndarray, steps: Iterable[Mapping[str, np.ndarray]], attrs: Mapping[str, object]
) -> None:
    """Write a simulated episode. Each step holds what was observed before its action, by ALOHA's names."""
    with atomic(path) as partial_file, h5py.File(partial_file, "w") as file:
        file.attrs.update(attrs, sim=True)
        file["action"] = actions.astype(np.float32)
        group = file.create_group("observations")
        group.create_group("images")
        for row, step in enumerate(steps):
            for name, value in step.items():
                if name.startswith("images/") and row == 0:
                    shape = (len(actions), *value.shape)
                    group.create_dataset(name, shape, np.uint8, chunks=(1, *value.shape), compression=1)
                elif row == 0:
                    group.create_dataset(name, (len(actions), *value.shape), np.float32)
                group[name][row] = value


@dataclass(frozen=True)
class _Episode:
    file: Path
    length: int
    selection: Selection
    arrays: dict[str, np.ndarray]
    fps: float | None
    compressed: dict[str, bool]
    """By camera."""
    frames: dict[str, tuple[Path, Callable[[range], Iterator[np.ndarray]]]]
    """By camera: the file that holds them, past any links, and what reads them."""

    @classmethod
    def read(cls, columns: ColumnRoles | None, options: ReadOptions, path: Path) -> "_Episode":
        with open_hdf5(path) as file:
            items = {name: item for name, item in file.arrays().items() if name != "compress_len"}
            own = {role: with_parts(path, name, items, options) for role, name in _MAIN.items()}
            if missing := [_MAIN[role] for role in own if not (own[role] or getattr(columns, role, None))]:
                raise missing_keys(path, missing, items)
            images = _images(path, items, columns, options)
            cameras = {camera: items[name] for camera, name in images.cameras.items()}
            others = images.others(items) | robot_columns.text_attributes(attributes := file.attrs)
            selection = select_columns(
                path,
                others,
                columns,
                options,
                observed={"state": own["observation"], "environment_state": [_OBJECTS] * (_OBJECTS in items)},
                # A mobile robot's base is driven too, so its two velocities follow the joints.
                own=ColumnRoles(
                    action=(*own["action"], *["base_action"] * ("base_action" in items)),
                    reward=_reward_in(items) if options.reader_version > 1 else None,
                    instruction=robot_columns.instruction_in(others),
                ),
                cameras=images.cameras,
                names=robot_columns.names_in(attributes, state=own["observation"], action=own["action"]),
                left_out=images.left_out,
            )
            if not (length := len(items[action := selection.roles["action"][0]])):
                raise NoSteps(path)
            for item in (*(items[name] for name in selection.numeric), *cameras.values()):
                if len(item) != length:
                    raise DataError(f"{path}: {item.name[1:]!r} has {len(item):,} rows and {action!r} has {length:,}")
            unread = {name for name in others if name.startswith(_IMAGES) or name in images.every}
            unread -= set(selection.numeric)
            arrays = robot_columns.read_columns({n: others[n] for n in others if n not in unread}, selection, [length])
            for name in selection.numeric:
                if arrays[name].dtype.kind not in "biuf" or (arrays[name].ndim > 2 and columns is None):
                    raise DataError(f"{path}: {name!r} must hold one vector of numbers per step")
                options.require_finite(arrays[name], f"{path}: {name!r}")
            compressed = {name: _is_compressed(item, path) for name, item in cameras.items()}
            for item in cameras.values():
                item.require_frames()
            frames = {name: (item.file, item.rows()) for name, item in cameras.items()}
            return cls(path, length, selection, arrays, robot_columns.rate_in(attributes), compressed, frames)

    def clip(self, camera: str) -> Clip:
        (file, rows), source = self.frames[camera], f"{self.file}, camera {camera!r}"
        (clip,) = lazy_frames(partial(_decode, rows, source), range(self.length), file=file, name=camera).clips
        return replace(clip, source=source, selection=camera.encode())


def _reward_in(items: Mapping[str, Array]) -> str | None:
    """Return the column of rewards that some recorders add."""
    rows = items["action"].shape[:1] if "action" in items else ()
    fitting = [
        name for name, item in items.items() if item.shape in (rows, (*rows, 1)) and robot_columns.is_vector(item)
    ]
    return robot_columns.first_of(("reward", "rewards"), fitting)


def _images(path: Path, items: Mapping[str, Array], columns: ColumnRoles | None, options: ReadOptions) -> Images:
    names = {name: name.removeprefix(_IMAGES).replace("/", "_") for name in items if name.startswith(_IMAGES)}
    if options.reader_version == 1:
        cameras = [name for name in names if name.count("/") == 2 and "depth" not in names[name].lower()]
        return Images.of(path, items, {name: names[name] for name in cameras}, cameras, columns, options)
    cameras = [name for name in names if is_camera(items[name]) or is_encoded_camera(items[name])]
    elsewhere = {name: item for name, item in items.items() if name not in names}
    elsewhere = {name: item for name, item in elsewhere.items() if is_image(item) or first_encoded(item)}
    names |= {name: name.removeprefix("observations/").replace("/", "_") for name in elsewhere}
    cameras += [name for name, item in elsewhere.items() if item.shape[3:] == (3,) and item.dtype == np.uint8]
    cameras += [name for name, item in elsewhere.items() if is_encoded_camera(item)]
    return Images.of(path, items, names, cameras, columns, options)


def _is_compressed(frames: Array, path: Path) -> bool:
    """Tell JPEG rows from raw frames by the shape: the attributes `sim` and `compress` are often wrong."""
    if frames.ndim in (1, 2):
        return True
    if frames.shape[3:] in ((), (1,), (3,)) and frames.dtype == np.uint8:
        return False
    raise DataError(
        f"{path}: {frames.name[1:]!r} holds neither JPEG rows nor uint8 frames of shape (steps, height, width, 3). "
        "Leave it out by naming the other cameras (data.cameras)"
    )


def _require_alike(folder: Path, episodes: Sequence[_Episode]) -> None:
    jpeg, raw = ([e.file.name for e in episodes if kind in e.compressed.values()] for kind in (True, False))
    if jpeg and raw:
        raise DataError(f"{folder} mixes JPEG frames (in {listing(jpeg)}) with raw frames (in {listing(raw)})")
    first = episodes[0]
    for episode in episodes:
        if episode.compressed.keys() != first.compressed.keys():
            raise DataError(
                f"{episode.file} has the cameras {list(episode.compressed)}, but {first.file.name} has "
                f"{list(first.compressed)}. Name those to use (data.cameras)"
            )
        if ("base_action" in episode.arrays) != ("base_action" in first.arrays):
            raise DataError(f"{folder}: only one of {first.file.name} and {episode.file.name} has a 'base_action'")


def _decode(stored: Callable[[range], Iterator[np.ndarray]], camera: str, steps: range) -> Iterator[np.ndarray]:
    for step, row in zip(steps, stored(steps), strict=True):
        source = f"{camera}, frame {step}"
        if row.ndim > 1:
            yield as_rgb(row, source)
            continue
        # `compress_len` is no help: its rows follow an order of cameras that is not saved.
        data = row.tobytes().rstrip(b"\0")
        if not data.startswith(b"\x89PNG") and _END_OF_JPEG not in data[-16:]:
            raise DataError(f"{source}: not a whole JPEG")
        # The recorders hand RGB frames to OpenCV, which takes them for BGR.
        yield decode_image(data, source)[..., ::-1]
