"""From a task's name, a path or a dict of arrays to a buffer."""

import copy
import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchrl.data import TensorDictReplayBuffer
from torchrl.data.replay_buffers import Sampler
from torchrl.envs import Transform

from rlpipe import formats
from rlpipe.buffers.buffer import OfflineBuffer
from rlpipe.buffers.episodes import build_table, marks_time_limits
from rlpipe.buffers.table import Table
from rlpipe.buffers.windows import Offsets
from rlpipe.errors import DataError, unknown_name
from rlpipe.formats import d4rl
from rlpipe.hub import is_hub_id
from rlpipe.images import ImageSize
from rlpipe.schema import Recording
from rlpipe.tasks import TASKS, Task, locate, locate_on_hub, task_of_file

log = logging.getLogger(__name__)

Source = str | os.PathLike[str] | Mapping[str, Any] | Recording


def load(
    name_or_path: Source,
    batch_size: int | None = 256,
    use_timeout_as_done: bool = True,
    *,
    all_rows: bool = False,
    time_limit: int | None = None,
    windows: Offsets | None = None,
    cameras: Sequence[str] | None = None,
    image_size: ImageSize = None,
    fps: float | None = None,
    sampler: Sampler | None = None,
    transform: Transform | None = None,
    prefetch: int | None = None,
    pin_memory: bool = False,
) -> TensorDictReplayBuffer:
    """Load recorded experience into a read-only replay buffer, with one row per transition.

    Args:
        name_or_path: A task's name, a file or folder, a data set's id on the Hugging Face hub, a dict of arrays
            under D4RL's names, or a `Recording`.
        batch_size: The number of rows in a sample.
        use_timeout_as_done: Whether `done` is `terminal or timeout`, or `terminal` alone.
        all_rows: Also sample rows that are neither terminal nor have a known successor, as imitation may.
        time_limit: Where to cut episodes in data that has neither timeouts nor successors.
        windows: Offsets in steps, by key: `{"action": range(100)}`. Each such key gains a time axis, and a mask under
            `("mask", *key)` that is false where the episode's edge is repeated.
        cameras: The cameras to keep. By default, all.
        image_size: The frames' `(height, width)`, or a limit on their shorter side.
        fps: The frame rate, in place of the source's.
        sampler, transform, prefetch, pin_memory: As in TorchRL's `TensorDictReplayBuffer`.

    Raises:
        DataError: The data is missing, damaged or inconsistent.
    """
    _check_options(cameras, image_size, fps)
    table = table_of(
        *read(name_or_path, cameras),
        use_timeout_as_done=use_timeout_as_done,
        time_limit=time_limit,
        cameras=cameras,
        image_size=image_size,
        fps=fps,
    )
    return OfflineBuffer(
        table,
        batch_size=batch_size,
        all_rows=all_rows,
        windows=windows,
        sampler=sampler,
        transform=transform,
        prefetch=prefetch,
        pin_memory=pin_memory,
    )


def read(source: Source, cameras: Sequence[str] | None = None) -> tuple[Recording, Task | None]:
    """Parse a source. Also return its task, where its name or its file's name tells."""
    # Copies, because the table would otherwise share the caller's arrays.
    if isinstance(source, Recording):
        return copy.deepcopy(source), None
    if isinstance(source, Mapping):
        return copy.deepcopy(d4rl.parse(source, "the given arrays")), None
    if isinstance(source, str) and source in TASKS:
        return formats.read(locate(TASKS[source]), cameras), TASKS[source]
    path = local_path(source)
    if isinstance(source, str) and source == path.stem and not path.exists():
        raise DataError(f"no such file, and {unknown_name('task', source, TASKS)}")
    return formats.read(path, cameras), task_of_file(path.name)


def local_path(source: str | os.PathLike[str]) -> Path:
    return locate_on_hub(str(source)) if is_hub_id(source) else Path(source).expanduser()


def table_of(
    recording: Recording,
    task: Task | None,
    *,
    time_limit: int | None = None,
    fps: float | None = None,
    **options: Any,
) -> Table:
    """Build the table, adding what the task and the user know to what was recorded."""
    if time_limit is not None and time_limit < 1:
        raise ValueError(f"time_limit must be at least 1, not {time_limit}")
    if task is not None:
        recording = replace(recording, terminal_resets=recording.terminal_resets and task.terminal_resets)
        time_limit = time_limit or (task.step_limit if task.recorded_with_limit else None)
    if fps is not None:
        recording = replace(recording, metadata=recording.metadata | {"fps": fps})
    table = build_table(recording, time_limit=time_limit, **options)
    if not marks_time_limits(recording) and time_limit is None and (task is None or not task.terminal_resets):
        log.warning(
            "%s has neither timeouts nor successors, so no episode ends at a time limit. If there was one, give it "
            "as time_limit (data.time_limit in training).",
            recording.source,
        )
    return table


def _check_options(cameras: Sequence[str] | None, image_size: ImageSize, fps: float | None) -> None:
    if isinstance(cameras, str):
        raise ValueError(f"cameras must be a list of names, such as [{cameras!r}]")
    if image_size is not None:
        sides = image_size if isinstance(image_size, Sequence) else (image_size, image_size)
        if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
            raise ValueError(f"image_size must be a positive whole number or two, not {image_size!r}")
    if fps is not None and not 0 < fps < math.inf:
        raise ValueError(f"fps must be positive, not {fps}")
