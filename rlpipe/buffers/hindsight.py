"""Hindsight goals (Andrychowicz et al., 2017): observations of the data, handed to its rows as their goals."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe import schema
from rlpipe.buffers.samplers import Sampler
from rlpipe.buffers.storage import Batch, Storage
from rlpipe.schema import Goals, Key


class Hindsight:
    """Draws goals from a storage of whole episodes. An episode's final observation can be one, if it was recorded.

    Args:
        keys: The parts of an observation that a goal has.
        pool: The rows whose observations may be random goals.
    """

    def __init__(self, storage: Storage, keys: Sequence[Key], pool: Tensor) -> None:
        self.storage, self.keys, self.pool = storage, keys, pool.numpy()
        self.lasts = np.flatnonzero(np.diff(storage.columns[schema.EPISODE].numpy(), append=-1))
        self.starts = np.append(0, self.lasts[:-1] + 1)
        # An episode's final observation counts as the place after its last row.
        self.ends = self.lasts + storage.columns[schema.KNOWN].numpy()[self.lasts, 0]

    def draw(
        self,
        batch: Any,
        wanted: Mapping[str, Goals],
        rngs: Sequence[np.random.Generator],
        size: int,
        share: slice = slice(None),
    ) -> Batch:
        """Return the goals of a batch, which is the `share` of `size` rows for each generator.

        It must have `episode` and `step`.
        """
        episode, step = (batch[key].cpu().numpy() for key in (schema.EPISODE, schema.STEP))
        rows, end, found = self.starts[episode] + step, self.ends[episode], Batch()
        for name, goals in wanted.items():
            kind, ahead, other = np.hstack([rng.random((3, size))[:, share] for rng in rngs])
            if goals.steps is not None:
                offset: Any = goals.steps
            elif goals.discount is None:
                offset = 1 + (ahead * (end - rows)).astype(np.int64)
            else:
                offset = 1 + (np.log1p(-ahead) / np.log(max(goals.discount, 1e-300))).astype(np.int64)
            is_random = kind >= 1 - goals.random
            later = np.where(kind < goals.current, rows, np.minimum(rows + offset, end))
            goal = np.where(is_random, self.pool[(other * len(self.pool)).astype(np.int64)], later)
            found |= self.observations((schema.GOALS, name, schema.OBSERVATION), goal, episode, ~is_random)
            found[schema.GOALS, name, "reached"] = torch.from_numpy(goal == rows)[:, None]
            if goals.subgoal_steps:
                subgoal = np.minimum(rows + goals.subgoal_steps, np.where(is_random, end, later))
                found |= self.observations((schema.GOALS, name, "subgoal"), subgoal, episode)
        return found

    def observations(self, prefix: tuple[str, ...], places: np.ndarray, episode: np.ndarray, own: Any = True) -> Batch:
        """Return the observations at `places`, under `prefix`. Those that are the `episode`'s `own` may be final."""
        final = torch.from_numpy(own & (places > self.lasts[episode]))
        rows = torch.from_numpy(places) - final.long()
        values = self.storage.gather(rows, self.keys)
        if final.any():
            finals = self.storage.gather(rows[final], list(map(schema.next_key, self.keys)))
            for key in self.keys:
                values[key][final] = finals[schema.next_key(key)]
        return {(*prefix, *schema.parts(key)[1:]): value for key, value in values.items()}


class HindsightSampler(Sampler):
    """Adds goals to the rows that another sampler draws. Random goals come from the rows that it may draw."""

    def __init__(self, inner: Sampler, wanted: Mapping[str, Goals]) -> None:
        super().__init__(inner.windows, inner.rows)
        self.inner, self.wanted = inner, wanted
        self.stateless, self.uniform = inner.stateless, inner.uniform
        self.uses_torch_rng, self.prioritized = inner.uses_torch_rng, inner.prioritized
        self.hindsight: Hindsight | None = None

    def draw(self, size: int, rng: np.random.Generator, update: int, share: slice = slice(None)) -> Batch:
        batch = self.inner.draw(size, rng, update, share)
        return batch | self._hindsight().draw(batch, self.wanted, [rng], size, share)

    def draw_block(self, size: int, rngs: Sequence[np.random.Generator], share: slice) -> Batch:
        batch = self.inner.draw_block(size, rngs, share)
        return batch | self._hindsight().draw(batch, self.wanted, rngs, size, share)

    def example(self, size: int) -> Batch:
        batch = self.inner.example(size)
        return batch | self._hindsight().draw(batch, self.wanted, [np.random.default_rng(0)], size)

    def update_priorities(self, priorities: Tensor) -> None:
        self.inner.update_priorities(priorities)

    def state_dict(self) -> dict[str, Any] | None:
        return self.inner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.inner.load_state_dict(state)

    def _hindsight(self) -> Hindsight:
        windows, rows = self.inner.windows, self.inner.rows
        if self.hindsight is None or self.hindsight.storage is not windows.storage:  # each shard has its own
            assert rows is not None
            self.hindsight = Hindsight(windows.storage, observed_keys(windows.keys), rows)
        return self.hindsight


def observed_keys(keys: Sequence[Key]) -> list[Key]:
    return [key for key in keys if schema.within(key, schema.OBSERVATION)]
