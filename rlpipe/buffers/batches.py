"""Training batches, drawn from one or more pools of rows."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from rlpipe import schema
from rlpipe.buffers.priorities import Priorities
from rlpipe.buffers.table import Table
from rlpipe.buffers.windows import Windows
from rlpipe.errors import DataError
from rlpipe.schema import Key

Batch = dict[Key, Tensor]

_AHEAD = 2


class Pool:
    """Draws `windows` at the rows that `index` lists or, without one, at all that their store holds by then."""

    def __init__(self, windows: Windows, index: Tensor | None = None, priorities: Priorities | None = None) -> None:
        self.windows = windows
        self.index = index
        self.priorities = priorities
        self.drawn = torch.empty(0, dtype=torch.int64)
        """The positions of the last prioritised draw."""
        if index is not None and priorities:
            priorities.add(np.arange(len(index)))

    @property
    def changes(self) -> bool:
        return self.index is None or self.priorities is not None

    def draw(self, size: int, rng: np.random.Generator, update: int) -> Batch:
        if self.priorities:
            self.drawn, weights = self.priorities.draw(size, rng, update)
            return self._read(self.drawn) | {schema.PRIORITY_WEIGHT: weights}
        count = len(self.windows.rows if self.index is None else self.index)
        return self._read(torch.from_numpy(rng.integers(count, size=size)))

    def example(self, size: int) -> Batch:
        weights = {schema.PRIORITY_WEIGHT: torch.ones(size)} if self.priorities else {}
        return self._read(torch.zeros(size, dtype=torch.int64)) | weights

    def _read(self, positions: Tensor) -> Batch:
        return self.windows.gather(positions if self.index is None else self.index.index_select(0, positions))


class Batches:
    """Each batch has exactly `sizes[pool]` rows of each pool.

    Draws depend on the seed and the update's number, and on no RNG state. So a resumed run makes the same ones,
    prefetched or not.

    Args:
        pin: Prefetch into pinned memory, for a GPU.
    """

    def __init__(self, sizes: Mapping[Pool, int], *, seed: int, pin: bool = False) -> None:
        self.sizes = {pool: size for pool, size in sizes.items() if size}
        self.size = sum(sizes.values())
        self.seed = seed
        self.pin = pin
        # Only frames take long enough to repay a thread.
        prefetch = all(pool.windows.reads(schema.IMAGES) and not pool.changes for pool in self.sizes)
        self.reader = ThreadPoolExecutor(1) if prefetch else None
        self.pending: dict[int, Future[Batch]] = {}

    def __getitem__(self, update: int) -> Batch:
        if self.reader is None:
            return self._draw(update)
        self.pending = {
            number: self.pending.get(number) or self.reader.submit(self._prefetch, number)
            for number in range(update, update + 1 + _AHEAD)
        }
        return self.pending.pop(update).result()

    def example(self) -> Batch:
        """Return a batch to compile for, also while a pool is still empty."""
        return _joined([pool.example(size) for pool, size in self.sizes.items()])

    def reprioritize(self, priorities: Tensor) -> None:
        """Take in the priorities of the last batch's rows."""
        for pool, share in zip(self.sizes, priorities.cpu().split(list(self.sizes.values())), strict=True):
            if pool.priorities:
                pool.priorities.update(pool.drawn, share)

    def _draw(self, update: int) -> Batch:
        rng = np.random.default_rng((self.seed, update))
        return _joined([pool.draw(size, rng, update) for pool, size in self.sizes.items()])

    def _prefetch(self, update: int) -> Batch:
        return {key: value.pin_memory() if self.pin else value for key, value in self._draw(update).items()}


def usable_rows(windows: Windows[Table], held_out: Tensor | None = None) -> Tensor:
    """Return the rows outside the episodes `held_out`. Whoever reads successors gets only those with a TD target."""
    table = windows.rows
    rows = table.td_rows() if windows.reads(schema.NEXT_OBSERVATION) else torch.arange(len(table))
    if held_out is not None and len(held_out):
        rows = rows[~torch.isin(table.columns[schema.EPISODE][rows], held_out)]
    if not len(rows):
        raise DataError(f"{table.source}: no row is terminal or has a successor, so none has a TD target")
    return rows


def _joined(parts: Sequence[Batch]) -> Batch:
    return parts[0] if len(parts) == 1 else {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
