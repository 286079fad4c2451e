"""Read the PushT demonstrations of Diffusion Policy (Chi et al., 2023): a zarr store with no rewards or flags."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rlpipe.errors import DataError, import_extra
from rlpipe.formats.io.errors import missing_keys
from rlpipe.formats.reader import Rank, ReadOptions
from rlpipe.formats.replay_buffers import ReplayBuffer, columns_in
from rlpipe.formats.roles import ColumnRoles
from rlpipe.schema import Recording

TITLE = "PushT zarr"
OPTIONS = ("columns",)
RANK = Rank.VARIANT
FPS = 10

_BOARD = 512
_GOAL = np.array([[256, 256, np.pi / 4]])
_SUCCESS = 0.95
# The corners of the T's bar and stem, in the order of gym-pusht's keypoints.
_CORNERS = np.array([(-60, 0), (60, 0), (60, 30), (-60, 30), (-15, 30), (15, 30), (15, 120), (-15, 120)])
_OUTLINE = [0, 1, 2, 5, 6, 7, 4, 3]


def matches(path: Path) -> bool:
    """Look for PushT's own columns, or for a T on its board. Five values of state may as well be an arm's joints."""
    columns = columns_in(path)
    shapes = {name: array.shape[1:] for name, array in columns.items()}
    if shapes.get("state") != (5,):
        return False
    if shapes.get("keypoint") == (9, 2) and "n_contacts" in shapes:
        return True
    if shapes.get("action") != (2,):
        return False
    poses = columns["state"][:][:, 2:]
    if not len(poses := poses[np.isfinite(poses).all(axis=1)]):
        return False
    places, angles = poses[:, :2], abs(poses[:, 2])
    turn = 2 * np.pi + 1e-3
    return bool(places.min() >= 0 and places.max() <= _BOARD and places.mean() > turn >= angles.max())


def read(path: Path, options: ReadOptions, *, columns: ColumnRoles | None = None) -> Iterator[Recording]:
    buffer = ReplayBuffer(path, options)
    if missing := [f"data/{name}" for name in ("state", "action") if name not in buffer.columns]:
        raise missing_keys(buffer.path, missing, (f"data/{name}" for name in buffer.columns))
    stored = buffer.columns["state"]
    if stored.shape != (buffer.rows, 5):
        raise DataError(f"{buffer.path}: 'data/state' must hold PushT's five values per row, and has {stored.shape}")
    for name in ("state", "action", "img") if options.cameras is None or options.cameras else ("state", "action"):
        if name in buffer.columns:  # none of these is ever all zeros, so an absent chunk is a lost one
            buffer.columns[name].require_readable(whole=True)
    told = f"{buffer.path} is read as PushT, with rewards from the T's pose. For another task, give format=zarr"
    options.say(logging.INFO, told)
    state = stored[:]
    poses, covered = state[:, 2:], np.full(len(state), np.nan)
    finite = np.isfinite(poses).all(axis=1)
    covered[finite] = coverage(poses[finite])
    # A row's reward belongs to the state after its action. That is not stored for an episode's last row.
    after = np.arange(1, len(state) + 1)
    after[buffer.ends - 1] -= 1
    made = {
        "agent_pos": state[:, :2],
        "block_pose": poses,
        "block_corners": keypoints(poses).reshape(len(state), -1),
        "goal_coverage": (covered[after] / _SUCCESS).clip(0, 1),
        "success": covered[after] > _SUCCESS,
    }
    for recording in buffer.recordings(
        columns,
        observed={"state": ["agent_pos"], "environment_state": ["block_corners"]},
        own=ColumnRoles(action=("action",), reward="goal_coverage"),
        fps=FPS,
        made=made,
        routine=("state", "success"),
        one_clip=True,  # the frames' digest in a checkpoint depends on it
    ):
        assert isinstance(recording.infos, dict)
        recording.infos.pop("state", None)
        recording.successes = recording.infos.pop("success", None)
        yield recording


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
