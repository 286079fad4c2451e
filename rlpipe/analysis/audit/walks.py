"""Stretches of rows that are long enough for statistics, and short enough for memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from rlpipe import schema
from rlpipe.schema import Episodes, Key

_ROWS = 2**17
_VALUES = 2**22
_WIDEST = 256


@dataclass(frozen=True, kw_only=True)
class Walk:
    """Whole episodes, with flat states and actions in which zeros stand for non-finite values."""

    first: int
    """The number of the first row in the source."""
    states: np.ndarray
    actions: np.ndarray
    sound: np.ndarray
    """Per row, whether its values are finite."""
    last: np.ndarray
    terminal: np.ndarray
    unpaid: np.ndarray
    """Per row, whether its reward is 0 or absent."""
    final_observations: np.ndarray
    """Per episode, as are `known` and `unflagged`."""
    known: np.ndarray
    unflagged: np.ndarray
    following: np.ndarray | None = None
    """The source's next state, with shape (1, D)."""

    def __len__(self) -> int:
        return len(self.states)

    @classmethod
    def of(cls, piece: Episodes, first: int, non_finite: Iterable[np.ndarray]) -> "Walk":
        states, actions = flat_states(piece.observations, len(piece)), piece.columns[schema.ACTION]
        final_observations = (
            flat_states(piece.final_observations, len(piece.ends))
            if piece.final_observations
            else np.zeros_like(states[piece.ends])
        )
        actions, sound, last = actions.reshape(len(piece), -1), np.ones(len(piece), bool), np.zeros(len(piece), bool)
        last[piece.ends] = True
        for rows in non_finite:
            sound[rows] = False
        if not sound.all():
            states, actions, final_observations = (
                np.nan_to_num(each, posinf=0, neginf=0) for each in (states, actions, final_observations)
            )
        return cls(
            first=first,
            states=states,
            actions=actions,
            sound=sound,
            last=last,
            terminal=piece.columns[schema.TERMINAL],
            unpaid=piece.columns.get(schema.REWARD, np.zeros(len(piece))) == 0,
            final_observations=final_observations,
            known=piece.known,
            unflagged=np.zeros(len(piece.ends), bool) if piece.unflagged is None else piece.unflagged,
        )


def flat_states(parts: Mapping[Key, Any], rows: int) -> np.ndarray:
    """Return all but the cameras side by side. Of a very wide state, evenly spaced columns stand for all."""
    arrays = [parts[key].reshape(rows, -1) for key in sorted(parts) if not schema.within(key, schema.IMAGES)]
    every = (sum(array.shape[1] for array in arrays) - 1) // _WIDEST + 1
    return np.concatenate([np.empty((rows, 0), np.float32), *(array[:, ::every] for array in arrays)], axis=1)


def gathered(walks: Iterable[Walk]) -> Iterator[Walk]:
    """Join short walks. A short rest goes with the one before it."""
    ready: list[Walk] = []
    pending: list[Walk] = []
    rows = 0
    for walk in walks:
        pending.append(walk)
        rows += len(walk)
        if rows >= min(_ROWS, _VALUES // (walk.states.shape[1] + walk.actions.shape[1])):
            if ready:
                yield replace(ready[0], following=pending[0].states[:1] if pending[0].sound[0] else None)
            ready, pending, rows = [_joined(pending)], [], 0
    if ready or pending:
        yield _joined(ready + pending)


def _joined(walks: Sequence[Walk]) -> Walk:
    names = [field.name for field in fields(Walk) if field.name not in ("first", "following")] * (len(walks) > 1)
    arrays: dict[str, Any] = {name: np.concatenate([getattr(walk, name) for walk in walks]) for name in names}
    return replace(walks[0], **arrays)
