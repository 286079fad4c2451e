"""The one place that decides where episodes end, and sets flags and ids."""

import logging

import numpy as np
import torch
from tensordict import TensorDict

from rlpipe import schema
from rlpipe.buffers.checks import checked, require_finite
from rlpipe.buffers.table import Table
from rlpipe.schema import Recording

log = logging.getLogger(__name__)

# Rows compared at a time, so that the temporary stays in the processor's cache.
_BLOCK = 8192


def build_table(recording: Recording, *, use_timeout_as_done: bool = True, time_limit: int | None = None) -> Table:
    """Turn a recording into rows. `time_limit` stands in where it has neither timeouts nor successors."""
    recording = checked(recording)
    observations, successors = recording.observations, recording.next_observations
    count = len(observations)
    terminal = np.zeros(count, bool) if recording.terminals is None else recording.terminals
    timeout = np.zeros(count, bool) if recording.timeouts is None else recording.timeouts

    last = timeout | terminal if recording.terminal_resets else timeout.copy()
    last[-1] = True
    if successors is not None:
        last[_breaks(observations, successors)] = True
    elif recording.timeouts is None and time_limit is not None:
        at_limit = _ids(np.flatnonzero(last))[1] % time_limit == time_limit - 1
        log.info(
            "%s has no timeouts, so its episodes are cut at the time limit of %d steps", recording.source, time_limit
        )
        last |= at_limit
    timeout = timeout | (last & ~terminal)

    ends = np.flatnonzero(last)
    episode, step = _ids(ends)
    if successors is None:
        known, finals = ~last, np.zeros((len(ends), *observations.shape[1:]), observations.dtype)
    else:
        known, finals = np.ones(count, bool), successors[ends]
        require_finite(finals, f"{recording.source}: 'next_observations'", ends)

    per_row = {
        schema.KNOWN: known,
        schema.REWARD: recording.rewards,
        schema.TERMINAL: terminal,
        schema.TIMEOUT: timeout,
        schema.DONE: terminal | timeout if use_timeout_as_done else terminal,
        schema.TERMINATED: terminal,
        schema.TRUNCATED: timeout,
    }
    columns: dict[schema.Key, np.ndarray] = {
        schema.OBSERVATION: observations,
        schema.ACTION: recording.actions,
        schema.EPISODE: episode,
        schema.STEP: step,
        **{key: array[:, None] for key, array in per_row.items() if array is not None},
    }
    if isinstance(recording.infos, dict):
        columns.update({(schema.INFO, *name.split("/")): array for name, array in recording.infos.items()})
    else:
        columns[schema.INFO] = recording.infos
    return Table(
        TensorDict({key: _tensor(array) for key, array in columns.items()}, [count]),
        last=_tensor(last),
        finals=_tensor(finals),
        source=recording.source,
        metadata=recording.metadata,
    )


def _breaks(observations: np.ndarray, successors: np.ndarray) -> np.ndarray:
    """Return the rows whose stored successor is not the following row."""
    following, stored = observations[1:], successors[:-1]
    found = [np.empty(0, np.int64)]
    for start in range(0, len(stored), _BLOCK):
        block = slice(start, start + _BLOCK)
        found.append(start + np.unique(np.flatnonzero(following[block] != stored[block]) // observations[0].size))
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
