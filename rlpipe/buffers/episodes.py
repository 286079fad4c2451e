"""The one place that decides where episodes end, and sets flags and ids."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from tensordict import TensorDict

from rlpipe import schema
from rlpipe.buffers import frames
from rlpipe.buffers.checks import checked, require_finite
from rlpipe.buffers.table import Table
from rlpipe.errors import DataError
from rlpipe.images import ImageSize, choose_cameras, resize
from rlpipe.schema import Key, Recording

log = logging.getLogger(__name__)

# Values compared at a time, so that the temporary stays in the processor's cache.
_BLOCK = 2**17


def build_table(
    recording: Recording,
    *,
    use_timeout_as_done: bool = True,
    time_limit: int | None = None,
    cameras: Sequence[str] | None = None,
    image_size: ImageSize = None,
) -> Table:
    """Turn a recording into rows. `time_limit` stands in where it tells nothing of time limits."""
    recording = checked(recording)
    count = len(recording.actions)
    terminal = np.zeros(count, bool) if recording.terminals is None else recording.terminals
    timeout = np.zeros(count, bool) if recording.timeouts is None else recording.timeouts
    last = _last_rows(recording, timeout | terminal if recording.terminal_resets else timeout.copy(), time_limit)
    timeout = timeout | (last & ~terminal)
    ends = np.flatnonzero(last)
    episode, step = _ids(ends)

    per_row = {
        schema.KNOWN: ~last if recording.next_observations is None else np.ones(count, bool),
        schema.REWARD: recording.rewards,
        schema.SUCCESS: recording.successes,
        schema.TERMINAL: terminal,
        schema.TIMEOUT: timeout,
        schema.DONE: terminal | timeout if use_timeout_as_done else terminal,
        schema.TERMINATED: terminal,
        schema.TRUNCATED: timeout,
    }
    columns: dict[Key, np.ndarray] = {
        schema.ACTION: recording.actions,
        schema.EPISODE: episode,
        schema.STEP: step,
        **{key: array[:, None] for key, array in per_row.items() if array is not None},
    }
    if isinstance(recording.infos, dict):
        columns.update({(schema.INFO, *name.split("/")): array for name, array in recording.infos.items()})
    else:
        columns[schema.INFO] = recording.infos

    parts = schema.by_key(recording.observations)
    footage = {key[-1]: parts.pop(key) for key in list(parts) if schema.within(key, schema.IMAGES)}
    chosen = frames.prepare(
        {name: footage[name] for name in choose_cameras(footage, cameras, recording.source)}, image_size
    )
    observations = {key: _tensor(array) for key, array in parts.items()}
    observations |= {schema.camera_key(name): chosen[name].pixels for name in sorted(chosen)}
    if not observations:
        raise DataError(f"{recording.source} has no state, and none of its cameras is in use")
    return Table(
        TensorDict(observations | {key: _tensor(array) for key, array in columns.items()}, [count]),
        last=_tensor(last),
        finals={key: _finals(recording, key, column, ends) for key, column in observations.items()},
        cameras=chosen,
        source=recording.source,
        metadata=recording.metadata,
    )


def marks_time_limits(recording: Recording) -> bool:
    return any(
        sign is not None for sign in (recording.timeouts, recording.next_observations, recording.episode_lengths)
    )


def _last_rows(recording: Recording, last: np.ndarray, time_limit: int | None) -> np.ndarray:
    """Add to the flagged ends in `last` those that have no flag."""
    last[-1] = True
    if recording.episode_lengths is not None:
        last[np.cumsum(recording.episode_lengths) - 1] = True
    if recording.next_observations is not None:
        successors = schema.by_key(recording.next_observations)
        for key, observations in schema.by_key(recording.observations).items():
            last[_breaks(observations, successors[key])] = True
    if time_limit is not None and not marks_time_limits(recording):
        log.info(
            "%s has no timeouts, so its episodes are cut at the time limit of %d steps", recording.source, time_limit
        )
        last |= _ids(np.flatnonzero(last))[1] % time_limit == time_limit - 1
    return last


def _finals(recording: Recording, key: Key, column: torch.Tensor, ends: np.ndarray) -> torch.Tensor:
    """Return each episode's last successor, or zeros that take no memory."""
    if recording.next_observations is None:
        return column.new_zeros(()).expand(len(ends), *column.shape[1:])
    finals = schema.by_key(recording.next_observations)[key][ends]
    if schema.within(key, schema.IMAGES):
        return resize(_tensor(finals), (column.shape[2], column.shape[3]))
    require_finite(finals, f"{recording.source}: 'next_observations'", ends)
    return _tensor(finals)


def _breaks(observations: np.ndarray, successors: np.ndarray) -> np.ndarray:
    """Return the rows whose stored successor is not the following row."""
    following, stored, width = observations[1:], successors[:-1], observations[0].size
    rows = max(1, _BLOCK // width)
    found = [np.empty(0, np.int64)]
    for start in range(0, len(stored), rows):
        block = slice(start, start + rows)
        found.append(start + np.unique(np.flatnonzero(following[block] != stored[block]) // width))
    return np.concatenate(found)


def _ids(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's episode and step, given the last row of every episode."""
    lengths = np.diff(ends, prepend=-1)
    episode = np.repeat(np.arange(len(ends)), lengths)
    step = np.ones(len(episode), np.int64)
    step[0], step[ends[:-1] + 1] = 0, 1 - lengths[:-1]
    return episode, np.cumsum(step, out=step)


def _tensor(array: np.ndarray) -> torch.Tensor:
    array = np.asarray(array)
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
