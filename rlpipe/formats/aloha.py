"""Read and write ALOHA's layout: one HDF5 file per episode, with raw or JPEG frames."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from rlpipe.errors import DataError
from rlpipe.files import atomic
from rlpipe.formats.columns import join
from rlpipe.formats.io.errors import listing, missing_keys
from rlpipe.formats.io.frames import decode_image
from rlpipe.formats.io.hdf5 import Array, Group, first_whole, hdf5_files, open_hdf5
from rlpipe.formats.reader import NoSteps, ReadOptions
from rlpipe.images import choose_cameras
from rlpipe.schema import Clip, LazyFrames, Recording

TITLE = "ALOHA HDF5 (a file or a folder)"
FPS = 50  # the files do not say

_IMAGES = "observations/images"
_OBSERVED = {"observations/qpos": "state", "observations/env_state": "environment_state"}
_END_OF_JPEG = b"\xff\xd9"


def matches(path: Path) -> bool:
    return first_whole(
        parts(path, ReadOptions()),
        lambda file: "actions" not in file and isinstance(file.get("observations"), Group),
    )


def parts(path: Path, options: ReadOptions) -> list[Path]:
    return hdf5_files(path) if path.is_dir() else [path]


def read(path: Path, options: ReadOptions) -> Iterator[Recording]:
    episodes = options.each(options.parts or parts(path, options), partial(_Episode.read, options=options))
    first = None
    files: list[str] = []
    for group in ([episode] for episode in episodes) if options.streaming else filter(None, [list(episodes)]):
        _require_alike(path, [first := first or group[0], *group][not files :])
        files += [episode.file.name for episode in group]
        yield _recording(str(group[0].file if options.streaming else path), group, files)


def _recording(source: str, episodes: Sequence["_Episode"], files: list[str]) -> Recording:
    shared = [name for name in episodes[0].arrays if all(name in episode.arrays for episode in episodes)]
    arrays = {name: join(name, {str(episode.file): episode.arrays[name] for episode in episodes}) for name in shared}
    observations: dict[str, np.ndarray | LazyFrames] = {
        ours: arrays.pop(theirs) for theirs, ours in _OBSERVED.items() if theirs in arrays
    }
    for camera in episodes[0].compressed:
        observations[f"images/{camera}"] = LazyFrames([episode.clip(camera) for episode in episodes])
    # A mobile robot's base is driven too, so its two velocities follow the joints.
    actions = np.column_stack([arrays.pop(name) for name in ("action", "base_action") if name in arrays])
    return Recording(
        source=source,
        observations=observations,
        actions=actions,
        episode_lengths=[episode.length for episode in episodes],
        infos={name.removeprefix("observations/"): array for name, array in arrays.items()},
        metadata={"fps": FPS, "files": files},
    )


def write(
    path: Path, actions: np.ndarray, steps: Iterable[Mapping[str, np.ndarray]], attrs: Mapping[str, bytes]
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
    arrays: dict[str, np.ndarray]
    compressed: dict[str, bool]
    """By camera."""
    frames: dict[str, tuple[Path, Callable[[range], Iterator[np.ndarray]]]]
    """By camera: the file that holds them, past any links, and what reads them."""

    @classmethod
    def read(cls, path: Path, options: ReadOptions) -> "_Episode":
        with open_hdf5(path) as file:
            datasets = {
                name: item
                for name in (*file, *(f"observations/{name}" for name in file.get("observations") or ()))
                if isinstance(item := file.get(name), Array) and item.ndim and name != "compress_len"
            }
            if missing := [name for name in ("action", "observations/qpos") if name not in datasets]:
                raise missing_keys(path, missing, datasets)
            if not (length := len(datasets["action"])):
                raise NoSteps(path)
            names = [name for name in file.get(_IMAGES) or () if "depth" not in name.lower()]
            cameras = {name: file[_IMAGES][name] for name in choose_cameras(names, options.cameras, path)}
            needed = [datasets[name] for name in (*_OBSERVED, "base_action") if name in datasets]
            for item in (*needed, *cameras.values()):
                if len(item) != length:
                    raise DataError(f"{path}: {item.name[1:]!r} has {len(item):,} rows and 'action' has {length:,}")
            arrays = {
                name: item[()]
                for name, item in datasets.items()
                if len(item) == length and item.ndim <= 2 and item.dtype.kind in "biuf"
            }
            for name in ("action", "base_action", *_OBSERVED):
                if name in arrays:
                    options.require_finite(arrays[name], f"{path}: {name!r}")
                elif name in datasets:
                    raise DataError(f"{path}: {name!r} must hold one vector of numbers per step")
            compressed = {name: _is_compressed(item, path) for name, item in cameras.items()}
            for item in cameras.values():
                item.require_frames()
            return cls(
                path, length, arrays, compressed, {name: (item.file, item.rows()) for name, item in cameras.items()}
            )

    def clip(self, camera: str) -> Clip:
        (file, rows), source = self.frames[camera], f"{self.file}, camera {camera!r}"
        decode = partial(_decode, rows, self.length, source)
        return Clip(source=source, count=self.length, decode=decode, files=[file], selection=camera.encode())


def _is_compressed(frames: Array, path: Path) -> bool:
    """Tell JPEG rows from raw frames by the shape: the attributes `sim` and `compress` are often wrong."""
    if frames.ndim in (1, 2):
        return True
    if frames.ndim == 4 and frames.shape[3] == 3 and frames.dtype == np.uint8:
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


def _decode(rows: Callable[[range], Iterator[np.ndarray]], length: int, camera: str) -> Iterator[np.ndarray]:
    for step, row in enumerate(rows(range(length))):
        if row.ndim == 3:
            yield row
            continue
        # `compress_len` is no help: its rows follow an order of cameras that is not saved.
        data, source = row.tobytes().rstrip(b"\0"), f"{camera}, frame {step}"
        if _END_OF_JPEG not in data[-16:]:
            raise DataError(f"{source}: not a whole JPEG")
        # The recorders hand RGB frames to OpenCV, which takes them for BGR.
        yield decode_image(data, source)[..., ::-1]
