"""From a task's name, a path or a dict of arrays to a buffer."""

import copy
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchrl.data import TensorDictReplayBuffer
from torchrl.data.replay_buffers import Sampler
from torchrl.envs import Transform

from rlpipe import formats
from rlpipe.buffers.buffer import OfflineBuffer
from rlpipe.buffers.episodes import build_table
from rlpipe.buffers.table import Table
from rlpipe.errors import DataError, unknown_name
from rlpipe.formats import d4rl
from rlpipe.schema import Recording
from rlpipe.tasks import TASKS, Task, locate, task_of_file

log = logging.getLogger(__name__)

Source = str | os.PathLike[str] | Mapping[str, Any] | Recording


def load(
    name_or_path: Source,
    batch_size: int | None = 256,
    use_timeout_as_done: bool = True,
    *,
    all_rows: bool = False,
    time_limit: int | None = None,
    sampler: Sampler | None = None,
    transform: Transform | None = None,
    prefetch: int | None = None,
    pin_memory: bool = False,
) -> TensorDictReplayBuffer:
    """Load recorded experience into a read-only replay buffer, with one row per transition.

    Args:
        name_or_path: A task's name, a file, a dict of arrays under D4RL's names, or a `Recording`.
        batch_size: The number of rows in a sample.
        use_timeout_as_done: Whether `done` is `terminal or timeout`, or `terminal` alone.
        all_rows: Also sample rows that are neither terminal nor have a known successor, as imitation may.
        time_limit: Where to cut episodes in data that has neither timeouts nor successors.
        sampler, transform, prefetch, pin_memory: As in TorchRL's `TensorDictReplayBuffer`.

    Raises:
        DataError: The data is missing, damaged or inconsistent.
    """
    recording, task = read(name_or_path)
    table = table_of(recording, task, use_timeout_as_done=use_timeout_as_done, time_limit=time_limit)
    return OfflineBuffer(
        table,
        batch_size=batch_size,
        all_rows=all_rows,
        sampler=sampler,
        transform=transform,
        prefetch=prefetch,
        pin_memory=pin_memory,
    )


def read(source: Source) -> tuple[Recording, Task | None]:
    """Parse a source. Also return its task, where its name or its file's name tells."""
    # Copies, because the table would otherwise share the caller's arrays.
    if isinstance(source, Recording):
        return copy.deepcopy(source), None
    if isinstance(source, Mapping):
        return copy.deepcopy(d4rl.parse(source, "the given arrays")), None
    if isinstance(source, str) and source in TASKS:
        return formats.read(locate(TASKS[source])), TASKS[source]
    path = Path(source).expanduser()
    if isinstance(source, str) and source == path.stem and not path.exists():
        raise DataError(f"no such file, and {unknown_name('task', source, TASKS)}")
    return formats.read(path), task_of_file(path.name)


def table_of(
    recording: Recording, task: Task | None, *, use_timeout_as_done: bool = True, time_limit: int | None = None
) -> Table:
    """Build the table, adding what the task knows about episode ends to what was recorded."""
    if time_limit is not None and time_limit < 1:
        raise ValueError(f"time_limit must be at least 1, not {time_limit}")
    if task is not None:
        recording = replace(recording, terminal_resets=recording.terminal_resets and task.terminal_resets)
        time_limit = time_limit or (task.step_limit if task.recorded_with_limit else None)
    table = build_table(recording, use_timeout_as_done=use_timeout_as_done, time_limit=time_limit)
    blind = recording.timeouts is None and recording.next_observations is None and time_limit is None
    if blind and (task is None or not task.terminal_resets):
        log.warning(
            "%s has neither timeouts nor successors, so no episode ends at a time limit. If there was one, give it "
            "as time_limit (data.time_limit in training).",
            recording.source,
        )
    return table
