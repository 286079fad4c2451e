"""Read the recordings of UMI's hand-held grippers (Chi et al., 2024): a zipped zarr store with JPEG XL frames."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from rlpipe.formats.io.paths import by_number
from rlpipe.formats.reader import Rank, ReadOptions
from rlpipe.formats.replay_buffers import ReplayBuffer, columns_in
from rlpipe.formats.roles import ColumnRoles
from rlpipe.schema import Recording

TITLE = "UMI zarr"
OPTIONS = ("columns",)
RANK = Rank.VARIANT
FPS = 60  # not stored; UMI's own code counts with it

_POSE = ("eef_pos", "eef_rot_axis_angle", "gripper_width")


def matches(path: Path) -> bool:
    return bool(_poses(columns_in(path)))


def read(path: Path, options: ReadOptions, *, columns: ColumnRoles | None = None) -> Iterator[Recording]:
    buffer = ReplayBuffer(path, options)
    poses = _poses(buffer.columns)
    # A hand-held gripper gets no commands. As in UMI's training, its poses stand for the actions.
    action, fps = (("action",), None) if "action" in buffer.columns else (tuple(poses) or None, FPS)
    return buffer.recordings(columns, observed={"state": poses}, own=ColumnRoles(action=action), fps=fps)


def _poses(names: Collection[str]) -> list[str]:
    """List the position, the rotation and the opening of each gripper in turn."""
    robots = {found[1] for name in names if (found := re.fullmatch(r"(robot\d+)_eef_rot_axis_angle", name))}
    return [name for robot in sorted(robots, key=by_number) for part in _POSE if (name := f"{robot}_{part}") in names]
