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
from rlpipe.formats.robot_parts import is_bookkeeping, with_parts
from rlpipe.formats.roles import ColumnRoles
from rlpipe.schema import Recording

TITLE = "Diffusion Policy zarr (a folder or a zip)"
OPTIONS = ("columns",)

# Columns that tell of what follows, and not of the robot. Only whole words count: `interaction_force` is a state.
_NOT_STATE = re.compile(r"(^|[/._])(action|reward|done|termina|truncat|timeout|success|episode|next|discount)")


def matches(path: Path) -> bool:
    return Store.find(path) is not None


def read(path: Path, options: ReadOptions, *, columns: ColumnRoles | None = None) -> Iterator[Recording]:
    if options.reader_version == 1:  # it read no other store
        return pusht.read(path, options, columns=columns)
    buffer = ReplayBuffer(path, options)
    if (videos := buffer.path.parent / "videos").is_dir() and options.cameras is None:
        options.say(logging.WARNING, f"{videos} is left out, because only frames inside the zarr store are read")
    vectors = buffer.vectors()
    if main := first_of(("action", "actions"), buffer.columns):
        action = with_parts(buffer.path, main, buffer.columns, options)
    else:
        action = [name for name in vectors if re.search(r"^actions?[/._]|_actions?$", name)]
        action = [name for name in action if not is_bookkeeping(name)]
    if main := first_of(("state", "obs", "observation"), vectors):
        state = with_parts(buffer.path, main, buffer.columns, options)
    else:
        state = [name for name in vectors if not (_NOT_STATE.search(name) or is_bookkeeping(name))]
    own = ColumnRoles(
        action=tuple(action) or None,
        reward=first_of(("reward", "rewards"), vectors),
        terminal=first_of(("terminal", "terminals", "terminated"), vectors),
    )
    state = [name for name in state if name == main or name not in named_in(columns)]
    return buffer.recordings(columns, observed={"state": state}, own=own)
