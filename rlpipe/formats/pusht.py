"""Read the PushT demonstrations of Diffusion Policy (Chi et al., 2023): a zarr store with no rewards or flags."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from rlpipe.errors import DataError, import_extra
from rlpipe.formats import flat
from rlpipe.formats.io.errors import missing_keys, reading
from rlpipe.formats.io.limits import require_frame
from rlpipe.formats.io.paths import require_inside
from rlpipe.formats.io.zarr import Array
from rlpipe.formats.reader import ReadOptions
from rlpipe.schema import Clip, LazyFrames, Recording

TITLE = "PushT zarr"
FPS = 10

_GOAL = np.array([[256, 256, np.pi / 4]])
_SUCCESS = 0.95
# The corners of the T's bar and stem, in the order of gym-pusht's keypoints.
_CORNERS = np.array([(-60, 0), (60, 0), (60, 30), (-60, 30), (-15, 30), (15, 30), (15, 120), (-15, 120)])
_OUTLINE = [0, 1, 2, 5, 6, 7, 4, 3]


def matches(path: Path) -> bool:
    return _store(path) is not None


def read(path: Path, options: ReadOptions) -> Iterator[Recording]:
    path = _store(path) or path
    require_inside(path)
    names = [f"{file.parent.parent.name}/{file.parent.name}" for file in path.glob("*/*/.zarray")]
    if missing := [name for name in ("data/state", "data/action", "meta/episode_ends") if name not in names]:
        raise missing_keys(path, missing, names)
    needed = ("data/state", "data/action", "data/img")
    arrays = {name: Array(path / name, whole=name in needed) for name in sorted(names) if name.startswith("data/")}
    frames = arrays.pop("data/img", None)
    with reading(path):
        ends = Array(path / "meta/episode_ends", whole=False)[:].astype(np.int64).reshape(-1)
        rows, *width = arrays["data/state"].shape
        if width != [5]:
            raise DataError(f"{path}: 'data/state' must hold PushT's five values per row, and has {(rows, *width)}")
        if not len(ends) or ends[-1] != rows or np.diff(ends, prepend=0).min() < 1:
            raise DataError(f"{path}: 'meta/episode_ends' must rise to the number of rows, {rows:,}")
        last = np.zeros(rows, bool)
        last[ends - 1] = True
        for source, span in flat.pieces(path, last, arrays.values(), options):
            data = {name.removeprefix("data/"): array[span] for name, array in arrays.items()}
            cameras = {} if frames is None else {"images/image": _lazy_frames(frames, span)}
            yield _recording(source, data, cameras, last[span])


def _recording(source: str, data: dict[str, np.ndarray], cameras: dict[str, LazyFrames], last: np.ndarray) -> Recording:
    state, actions = data.pop("state"), data.pop("action")
    poses, covered = state[:, 2:], np.full(len(state), np.nan)
    finite = np.isfinite(poses).all(axis=1)
    covered[finite] = coverage(poses[finite])
    # A row's reward belongs to the state after its action. That is not stored for an episode's last row.
    covered = covered[np.arange(len(state)) + ~last]
    return Recording(
        source=source,
        observations={"state": state[:, :2], "environment_state": keypoints(poses).reshape(len(state), -1), **cameras},
        actions=actions,
        rewards=(covered / _SUCCESS).clip(0, 1),
        successes=covered > _SUCCESS,
        episode_lengths=np.diff(np.flatnonzero(last), prepend=-1).tolist(),
        infos={"block_pose": poses, **data},
        metadata={"fps": FPS},
    )


@np.errstate(invalid="ignore", over="ignore")
def keypoints(poses: np.ndarray) -> np.ndarray:
    """Return the T's corners, (N, 8, 2), for its positions and angles, (N, 3)."""
    x, y, angle = poses.astype(np.float64).T[..., None]
    corners = (_CORNERS @ [1, 1j]) * np.exp(1j * angle) + x + 1j * y
    return np.stack([corners.real, corners.imag], axis=-1)


def coverage(poses: np.ndarray) -> np.ndarray:
    """Return the share of the goal that the T covers."""
    shapely = import_extra("shapely", "pusht")
    goal, blocks = (shapely.polygons(keypoints(each)[:, _OUTLINE]) for each in (_GOAL, poses))
    return shapely.area(shapely.intersection(blocks, goal)) / shapely.area(goal)


def _store(path: Path) -> Path | None:
    """Return `path`, or the one store in it, as the published archive unpacks."""
    stores = [path] if (path / ".zgroup").is_file() else [file.parent for file in path.glob("*/.zgroup")]
    return stores[0] if len(stores) == 1 else None


def _lazy_frames(frames: Array, span: slice) -> LazyFrames:
    folder = frames.folder
    if frames.ndim != 4 or frames.shape[3] != 3:
        raise DataError(f"{folder} must have the shape (rows, height, width, 3), not {frames.shape}")
    require_frame(folder, *frames.shape[1:3])
    rows = range(frames.shape[0])[span]
    selection = b"" if len(rows) == frames.shape[0] else str(rows).encode()
    decode = partial(_decode, frames, rows)
    return LazyFrames(
        [Clip(source=str(folder), count=len(rows), decode=decode, files=frames.files, selection=selection)]
    )


def _decode(frames: Array, rows: range) -> Iterator[np.ndarray]:
    folder = frames.folder
    for first in rows[:: frames.chunks[0]]:
        chunk = frames[first : min(first + frames.chunks[0], rows.stop)]
        if not ((chunk >= 0) & (chunk <= 255) & (np.rint(chunk) == chunk)).all():
            raise DataError(f"{folder}: pixels must be whole numbers from 0 to 255, unlike some from row {first} on")
        yield from chunk.astype(np.uint8)
