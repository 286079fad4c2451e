"""Decide where episodes end, and whether by a terminal or a timeout. No other module does."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlpipe import schema
from rlpipe.data.validation import Warn, checked, with_cameras
from rlpipe.images import choose_cameras
from rlpipe.schema import Episodes, Key, Recording

# Values compared at a time, so that the temporary stays in the processor's cache.
_BLOCK = 2**17


@dataclass(kw_only=True)
class PartialRecording(Recording):
    """A recording that may lack the final observations of some episodes."""

    known: np.ndarray | None = None
    """Per row, whether its entry in `next_observations` was recorded."""


def split_episodes(
    recording: Recording, *, time_limit: int | None, cameras: Sequence[str] | None, warn: Warn
) -> Episodes:
    """Validate a recording and split it into episodes. `time_limit` applies if it marks no time limits itself.

    Its `dones` count as terminals, until a `DonesRule` has seen the whole source.
    """
    recording = checked(with_cameras(recording, cameras, warn), warn)
    unset = np.zeros(len(recording.actions), bool)
    terminal = next(flag for flag in (recording.terminals, recording.dones, unset) if flag is not None)
    timeout = unset if recording.timeouts is None else recording.timeouts
    resets = recording.terminal_resets or recording.dones is not None
    marked = _marked_ends(recording, timeout | terminal if resets else timeout.copy(), time_limit)
    last = marked | _broken(recording)
    last[-1] = True
    ends = np.flatnonzero(last)

    columns: dict[Key, Any] = {
        schema.ACTION: recording.actions,
        schema.REWARD: recording.rewards,
        schema.SUCCESS: recording.successes,
        schema.TERMINAL: terminal,
        schema.TIMEOUT: timeout | (last & ~terminal),
    }
    if isinstance(recording.infos, dict):
        columns.update({(schema.INFO, *name.split("/")): np.asarray(info) for name, info in recording.infos.items()})
    else:
        columns[schema.INFO] = np.asarray(recording.infos)

    parts = schema.by_key(recording.observations)
    frames = {key[-1]: parts.pop(key) for key in list(parts) if schema.within(key, schema.IMAGES)}
    parts |= {schema.camera_key(name): frames[name] for name in choose_cameras(frames, cameras, recording.source)}
    lengths = np.diff(ends, prepend=-1)
    if recording.steps is not None:
        lengths = np.maximum(lengths, np.asarray(recording.steps)[ends].astype(np.int64) + 1)
    known = np.full(len(ends), recording.next_observations is not None)
    if isinstance(recording, PartialRecording) and recording.known is not None:
        known &= recording.known.reshape(-1)[ends].astype(bool)
    return Episodes(
        source=recording.source,
        observations=parts,
        columns={key: column for key, column in columns.items() if column is not None},
        ends=ends,
        final_observations=_final_observations(recording, parts, ends),
        known=known,
        metadata=recording.metadata,
        undecided=None if recording.dones is None else np.where(terminal[ends], lengths, 0),
        unflagged=~marked[ends],
        kept_apart=recording.episode_lengths is not None,
    )


def marks_time_limits(recording: Recording) -> bool:
    """Tell whether a recording shows by itself where time limits end its episodes."""
    signs = recording.timeouts, recording.next_observations, recording.episode_lengths
    return any(sign is not None for sign in signs)


@dataclass(frozen=True)
class DonesRule:
    """Splits a source's `dones`: one at the time limit is a timeout, and any earlier one is a terminal."""

    limit: int | None
    explanation: str | None
    """What the rule does to this source. None if no episode ends in a done."""

    @classmethod
    def of(cls, groups: Iterable[Episodes], time_limit: int | None) -> "DonesRule":
        """Make the rule for a source. Without `time_limit`, it is the greatest length, if several episodes have it."""
        found, longest = [np.empty(0, np.int64)], 0
        for episodes in groups:
            longest = max(longest, int(episodes.lengths().max()))
            found += [] if episodes.undecided is None else [episodes.undecided[episodes.undecided > 0]]
        if not len(lengths := np.concatenate(found)):
            return cls(time_limit, None)
        longest = max(longest, int(lengths.max()))
        limit = time_limit or (longest if np.count_nonzero(lengths == longest) > 1 else None)
        remedy = "as time_limit (data.time_limit in training)"
        if limit is None:
            return cls(
                None, f"No time limit shows, so all {len(lengths):,} count as terminals. Give any limit {remedy}"
            )
        timeouts = np.count_nonzero(lengths >= limit)
        counts = f"The {timeouts:,} at {limit:,} steps count as timeouts, and {len(lengths) - timeouts:,} as terminals"
        guess = f". That limit is a guess, from the longest episodes. Give the true one {remedy}"
        return cls(limit, counts + guess * (time_limit is None))

    def apply(self, episodes: Episodes) -> None:
        if episodes.undecided is not None and self.limit is not None:
            rows = episodes.ends[episodes.undecided >= self.limit]
            episodes.columns[schema.TERMINAL][rows], episodes.columns[schema.TIMEOUT][rows] = False, True


def _marked_ends(recording: Recording, last: np.ndarray, time_limit: int | None) -> np.ndarray:
    """Add to the flagged ends in `last` those that the source's layout or the time limit gives."""
    if recording.episode_lengths is not None:
        last[np.cumsum(recording.episode_lengths) - 1] = True
    if time_limit is not None and not marks_time_limits(recording):
        last |= ids(np.append(np.flatnonzero(last[:-1]), len(last) - 1))[1] % time_limit == time_limit - 1
    return last


def _final_observations(recording: Recording, keys: Iterable[Key], ends: np.ndarray) -> dict[Key, Any]:
    if recording.next_observations is None:
        return {}
    successors = schema.by_key(recording.next_observations)
    return {key: successors[key][ends] for key in keys}


def _broken(recording: Recording) -> np.ndarray:
    """Mark the rows whose stored successor is not the following row."""
    broken = np.zeros(len(recording.actions), bool)
    if recording.next_observations is not None:
        successors = schema.by_key(recording.next_observations)
        for key, observations in schema.by_key(recording.observations).items():
            if isinstance(observations, np.ndarray):
                broken[_breaks(observations, successors[key])] = True
    return broken


def _breaks(observations: np.ndarray, successors: np.ndarray) -> np.ndarray:
    following, stored, width = observations[1:], successors[:-1], observations[0].size
    rows = max(1, _BLOCK // width)
    found = [np.empty(0, np.int64)]
    for start in range(0, len(stored), rows):
        block = slice(start, start + rows)
        if (differing := np.flatnonzero(following[block] != stored[block])).size:
            differing = differing[np.isfinite(following[block].take(differing))]  # those are faults, and no breaks
            found.append(start + np.unique(differing // width))
    return np.concatenate(found)


def ids(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's episode and step, given the last row of every episode."""
    lengths = np.diff(ends, prepend=-1)
    episode = np.repeat(np.arange(len(ends)), lengths)
    step = np.ones(len(episode), np.int64)
    step[0], step[ends[:-1] + 1] = 0, 1 - lengths[:-1]
    return episode, np.cumsum(step, out=step)
