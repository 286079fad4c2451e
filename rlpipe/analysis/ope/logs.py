"""The logged episodes, in the form that every estimator reads."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rlpipe import schema
from rlpipe.buffers.table import Table
from rlpipe.errors import DataError

FOLDS = 3
"""Each network is fitted without one of this many parts of the episodes, and judged on that part."""

_FEWEST_PIECES = 10
_FEW_STEPS, _FEW_DIMENSIONS = 10, 8
_MOST_KNOTS = 32
_LARGEST_STATE = 10.0  # in standard deviations


@dataclass(frozen=True, kw_only=True)
class Logs:
    """Episodes laid end to end. Inside an episode, a row's successor is the following row."""

    states: np.ndarray
    actions: np.ndarray
    """Indices, or flat continuous actions."""
    rewards: np.ndarray
    lengths: np.ndarray
    timed_out: np.ndarray
    """For each episode, whether it stops without a terminal."""
    checked: np.ndarray
    """For each episode, whether it may judge the policies. The others only help to fit the networks."""
    discount: float
    action_count: int | None = None
    probabilities: np.ndarray | None = None
    """Those of the logged actions, if they were logged."""
    masks: np.ndarray | None = None

    @classmethod
    def of(cls, table: Table, discount: float, action_count: int | None) -> tuple["Logs", np.ndarray]:
        """Return a table's episodes up to their first terminals, and the numbers of those rows."""
        columns = {key: column.numpy() for key, column in table.columns.items()}
        terminal, episode = columns[schema.TERMINAL][:, 0], columns[schema.EPISODE]
        earlier = terminal.cumsum() - terminal
        rows = np.flatnonzero(earlier == earlier[table.starts.numpy()][episode])
        lengths = np.bincount(episode[rows])
        vectors = [key for key in table.final_observations if not schema.within(key, schema.IMAGES)]
        actions = columns[schema.ACTION][rows].reshape(len(rows), -1)
        optional = {}
        if action_count and schema.PROBABILITY in columns:
            optional["probabilities"] = chances = columns[schema.PROBABILITY][rows].reshape(-1).astype(np.float64)
            if len(chances) != len(rows) or not ((chances > 0) & (chances <= 1 + 1e-6)).all():
                raise DataError(f"{table.source}: each logged action needs one probability, above 0 and at most 1")
        if action_count and schema.ACTION_MASK in columns:
            masks = columns[schema.ACTION_MASK][rows, :action_count] != 0
            optional["masks"] = np.pad(masks, ((0, 0), (0, action_count - masks.shape[1])))
        logs = cls(
            states=np.hstack([columns[key][rows].reshape(len(rows), -1) for key in vectors]),
            actions=actions[:, 0].astype(np.int64) if action_count else actions.astype(np.float32),
            rewards=columns[schema.REWARD][rows, 0].astype(np.float64),
            lengths=lengths,
            timed_out=~terminal[rows][lengths.cumsum() - 1],
            checked=np.ones(len(lengths), bool),
            discount=discount,
            action_count=action_count,
            **optional,
        )
        return logs, rows

    def in_pieces(self) -> "Logs":
        """Cut a few long episodes into pieces, each of which then counts as an episode. Others stay as they are."""
        is_long = self.episodes < FOLDS or self.lengths.mean() >= 2 * self.horizon(0.01)
        size = int(min(self.horizon(0.001), len(self) // _FEWEST_PIECES))
        if self.episodes >= _FEWEST_PIECES or not is_long or not size:
            return self
        counts = np.maximum(self.lengths // size, 1)  # the last piece takes what is left over
        owner, last = np.repeat(np.arange(self.episodes), counts), counts.cumsum() - 1
        lengths, timed_out = np.full(len(owner), size), np.ones(len(owner), bool)
        lengths[last], timed_out[last] = self.lengths - size * (counts - 1), self.timed_out
        return replace(self, lengths=lengths, timed_out=timed_out, checked=self.checked[owner])

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def episodes(self) -> int:
        return len(self.lengths)

    @cached_property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    @cached_property
    def episode(self) -> np.ndarray:
        return np.repeat(np.arange(self.episodes), self.lengths)

    @cached_property
    def step(self) -> np.ndarray:
        return np.arange(len(self)) - self.starts[self.episode]

    @cached_property
    def last(self) -> np.ndarray:
        return self.step == self.lengths[self.episode] - 1

    @cached_property
    def fold(self) -> np.ndarray:
        """Each row's fold. The checked episodes are shared out evenly."""
        order = np.lexsort((np.random.default_rng(0).random(self.episodes), self.checked))
        return (order.argsort() % FOLDS)[self.episode]

    def inside_folds(self) -> list[np.ndarray]:
        return [np.flatnonzero(self.fold == fold) for fold in range(FOLDS)]

    def outside_folds(self) -> list[np.ndarray]:
        """Return the rows that each fold's networks learn from."""
        return [np.flatnonzero((self.fold != fold) & self.has_target) for fold in range(FOLDS)]

    @cached_property
    def returns(self) -> np.ndarray:
        return self.per_episode(self.rewards * self.discount**self.step)

    def per_episode(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.starts, axis=-1)

    @cached_property
    def mean_steps(self) -> float:
        """The mean length of an episode, with each step counted at its discount."""
        return float((self.discount**self.step).sum() / self.episodes)

    @cached_property
    def is_thin(self) -> bool:
        """Whether a continuous policy can drift into unlogged states while each of its actions looks like a logged one.

        Logs fill a space of a few dimensions, but are a thin band in one of many.
        """
        amounts = (~np.isin(self.states, (0, 1)).all(0)).sum()
        return not self.action_count and self.mean_steps > _FEW_STEPS and bool(amounts > _FEW_DIMENSIONS)

    def horizon(self, weight: float) -> float:
        """Return the first step at which the discount leaves a reward no more than this weight."""
        return math.inf if self.discount == 1 else math.ceil(math.log(weight) / math.log(max(self.discount, 1e-9)))

    @cached_property
    def timed_steps(self) -> int:
        """The number of steps that FQE tells apart, since a state is worth less near the end of an episode.

        It is the time limit if episodes pile up at one, or else their median length. Where episodes outlast the
        discount, it is 1.
        """
        steps = self._time_limit or np.median(self.lengths)
        return 1 if steps >= self._late and self._lost < 0.05 else int(min(steps, self._late))

    @cached_property
    def clock(self) -> np.ndarray:
        """Each row's step, from 0 to 1 over `timed_steps`."""
        return np.minimum(self.step / max(self.timed_steps - 1, 1), 1) * (self.timed_steps > 1)

    @cached_property
    def time_basis(self) -> np.ndarray:
        """(rows, knots) weights that interpolate between evenly spaced steps."""
        knots = np.arange(min(self.timed_steps, _MOST_KNOTS), dtype=np.float32)
        return (1 - np.abs((self.clock[:, None] * knots[-1]).astype(np.float32) - knots)).clip(min=0)

    @cached_property
    def has_target(self) -> np.ndarray:
        """False at a timeout that the return is not meant to stop at. What would have followed it is unknown."""
        is_late = (self.step + 1 >= self._late) | self._is_endless
        return ~(self.last & self._is_cut[self.episode] & is_late & (self.step > 0))

    @cached_property
    def onward(self) -> np.ndarray:
        """The factor on the next row's value, in each row's TD target."""
        # Without a clock, a slightly lower discount stands in for the little that timeouts cut off.
        discount = 1 - (1 - self.discount) / (1 - self._lost) if self._is_endless else self.discount
        return np.where(self.last, 0, max(discount, 0))

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest return that the logged rewards allow."""
        steps = self.lengths.max() if self.discount == 1 or self.lengths.max() == 1 else 1 / (1 - self.discount)
        steps = 1 if not self.rewards[~self.last].any() else steps  # paid only at the end
        return min(self.rewards.min(), 0) * steps, max(self.rewards.max(), 0) * steps

    @cached_property
    def inputs(self) -> np.ndarray:
        """What a network sees of each row: its standardised state, and the clock."""
        states = standardised(self.states, self.states).clip(-_LARGEST_STATE, _LARGEST_STATE)
        return np.column_stack([states, 3 * self.clock - 1.5, self.clock == 1]).astype(np.float32)

    @cached_property
    def shares(self) -> np.ndarray:
        """How much each step counts in the logged returns. The shares add up to 1."""
        sums = np.bincount(self.step, np.abs(self.rewards) * self.discount**self.step) + 1e-300
        return sums / sums.sum()

    @cached_property
    def _late(self) -> float:
        """The step from which rewards hardly count. It is later where the return rests on late payments."""
        return max(self.horizon(0.01), int(np.searchsorted(self.shares.cumsum(), 0.95)) + 2)

    @cached_property
    def _time_limit(self) -> int | None:
        longest = int(self.lengths.max())
        return longest if (self.lengths == longest).sum() >= max(2, 0.02 * self.episodes) else None

    @cached_property
    def _is_cut(self) -> np.ndarray:
        """For each episode, whether it stops for want of time. Many logs mark a time limit as a terminal."""
        return self.timed_out | (self.lengths == self._time_limit)

    @cached_property
    def _lost(self) -> float:
        """The share of an endless return that timeouts cut off."""
        return float((self._is_cut * self.discount**self.lengths).mean())

    @property
    def _is_endless(self) -> bool:
        return self.timed_steps == 1 and self.discount < 1 and self._lost < 0.05


def standardised(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    mean, spread = like.mean(0, dtype=np.float64), like.std(0, dtype=np.float64)
    return (values - mean.astype(np.float32)) / np.where(spread > 0, spread, 1).astype(np.float32)
