"""Read a Diffusion Policy replay buffer of any robot."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from rlpipe.formats import pusht
from rlpipe.formats.io.zarr import Store
from rlpipe.formats.reader import ReadOptions
from rlpipe.formats.replay_buffers import ReplayBuffer
from rlpipe.formats.robot_columns import first_of, named_in
from rlpipe.formats.roles import ColumnRoles
from rlpipe.schema import Recording

TITLE = "Diffusion Policy zarr (a folder or a zip)"
OPTIONS = ("columns",)

# Columns that tell of the recording or of what follows, and not of the robot.
_NOT_STATE = re.compile(
    r"action|reward|done|termina|truncat|timeout|success|time_?stamp|^time$|^stage$|index|_idx$|^episode|^next|^step"
)


def matches(path: Path) -> bool:
    return Store.find(path) is not None


def read(path: Path, options: ReadOptions, *, columns: ColumnRoles | None = None) -> Iterator[Recording]:
    if options.reader_version == 1:  # it read no other store
        return pusht.read(path, options, columns=columns)
    buffer = ReplayBuffer(path, options)
    if (videos := buffer.path.parent / "videos").is_dir() and options.cameras is None:
        options.say(logging.WARNING, f"{videos} is left out, because only frames inside the zarr store are read")
    vectors = buffer.vectors()
    main = first_of(("action", "actions"), buffer.columns)
    action = [main] if main else [name for name in vectors if re.match(r"actions?[/._]", name)]
    state = first_of(("state", "obs", "observation"), buffer.columns)
    own = ColumnRoles(
        action=tuple(action) or None,
        reward=first_of(("reward", "rewards"), vectors),
        terminal=first_of(("terminal", "terminals", "terminated"), vectors),
    )
    parts = [name for name in vectors if not _NOT_STATE.search(name) and name not in named_in(columns)]
    return buffer.recordings(columns, observed={"state": [state] if state in vectors else parts}, own=own)
