"""Regroup a stream of episodes into blocks that are long enough for statistics, and small enough for memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from rlpipe import schema
from rlpipe.schema import Episodes, Key

_ROWS = 2**17
_VALUES = 2**22
_WIDEST = 256
_SAMPLE = 5000


@dataclass(frozen=True, kw_only=True)
class Block:
    """Whole episodes, with flat states and actions in which zeros stand for non-finite values."""

    first: int
    """The number of the first row in the source."""
    states: np.ndarray
    actions: np.ndarray
    finite: np.ndarray
    """Per row, whether its values are finite."""
    last: np.ndarray
    terminal: np.ndarray
    zero_reward: np.ndarray
    """Per row, whether its reward is 0 or absent."""
    final_observations: np.ndarray
    """Per episode, as are `known`, `unflagged` and `at_will`."""
    known: np.ndarray
    unflagged: np.ndarray
    at_will: np.ndarray
    """Whether a person may have ended it: the source keeps its episodes apart, or has no rewards."""
    following: np.ndarray | None = None
    """The first state of the next block, with shape (1, D)."""

    def __len__(self) -> int:
        return len(self.states)

    @classmethod
    def of(cls, episodes: Episodes, first: int, non_finite: Iterable[np.ndarray]) -> "Block":
        states, actions = flat_states(episodes.observations, len(episodes)), episodes.columns[schema.ACTION]
        stored = episodes.final_observations
        successors = flat_states(stored, len(episodes.ends)) if stored else np.zeros_like(states[episodes.ends])
        finite, last = np.ones(len(states), bool), np.zeros(len(states), bool)
        last[episodes.ends] = True
        for rows in non_finite:
            finite[rows] = False
        if not finite.all():
            states, actions, successors = (
                np.nan_to_num(each, posinf=0, neginf=0) for each in (states, actions, successors)
            )
        return cls(
            first=first,
            states=states,
            actions=actions.reshape(len(states), -1),
            finite=finite,
            last=last,
            terminal=episodes.columns[schema.TERMINAL],
            zero_reward=episodes.columns.get(schema.REWARD, np.zeros(len(episodes))) == 0,
            final_observations=successors,
            known=episodes.known,
            unflagged=np.zeros(len(episodes.ends), bool) if episodes.unflagged is None else episodes.unflagged,
            at_will=np.full(len(episodes.ends), episodes.kept_apart or schema.REWARD not in episodes.columns),
        )


def flat_states(parts: Mapping[Key, Any], rows: int) -> np.ndarray:
    """Concatenate the observations other than frames. Of a very wide state, keep evenly spaced columns."""
    arrays = [parts[key].reshape(rows, -1) for key in sorted(parts) if not schema.within(key, schema.IMAGES)]
    every = (sum(array.shape[1] for array in arrays) - 1) // _WIDEST + 1
    return np.concatenate([np.empty((rows, 0), np.float32), *(array[:, ::every] for array in arrays)], axis=1)


def sample(values: np.ndarray) -> np.ndarray:
    """Draw rows at random, since evenly spaced ones could all be at one hour of the day."""
    return values[np.random.default_rng(0).integers(len(values), size=_SAMPLE)] if len(values) > _SAMPLE else values


def merge_blocks(blocks: Iterable[Block]) -> Iterator[Block]:
    """Join short blocks into long ones. A short remainder is added to the last."""
    ready: list[Block] = []
    pending: list[Block] = []
    rows = 0
    for block in blocks:
        pending.append(block)
        rows += len(block)
        if rows >= min(_ROWS, _VALUES // (block.states.shape[1] + block.actions.shape[1])):
            if ready:
                yield replace(ready[0], following=pending[0].states[:1] if pending[0].finite[0] else None)
            ready, pending, rows = [_joined(pending)], [], 0
    if ready or pending:
        yield _joined(ready + pending)


def _joined(blocks: Sequence[Block]) -> Block:
    names = [field.name for field in fields(Block) if field.name not in ("first", "following")] * (len(blocks) > 1)
    arrays: dict[str, Any] = {name: np.concatenate([getattr(block, name) for block in blocks]) for name in names}
    return replace(blocks[0], **arrays)
