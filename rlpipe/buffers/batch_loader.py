"""Training batches, drawn from one or more pools of rows."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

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

CPU = torch.device("cpu")
_AHEAD = 2
# Small batches are gathered in blocks, since each gathering has a fixed cost.
_BLOCK_UPDATES, _BLOCK_BYTES = 32, 2**21


class RowSampler:
    """Draws `windows` at the rows that `index` lists or, without one, at all that their store holds by then.

    `index` is on the device that holds the rows.
    """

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
        """Whether a draw depends on the updates before it."""
        return self.index is None or self.priorities is not None

    @property
    def steady(self) -> bool:
        """Whether a position means the same row in every update."""
        return not self.changes

    @property
    def device(self) -> torch.device:
        return CPU if self.index is None else self.index.device

    def draw(self, size: int, rng: np.random.Generator, update: int, share: slice = slice(None)) -> Batch:
        """Draw `size` rows, and read a `share` of them."""
        if self.priorities:
            self.drawn, weights = self.priorities.draw(size, rng, update)
            return self.read(self.drawn[share]) | {schema.PRIORITY_WEIGHT: weights[share]}
        return self.read(torch.from_numpy(self.positions(size, rng)[share]))

    def example(self, size: int) -> Batch:
        weights = {schema.PRIORITY_WEIGHT: torch.ones(size)} if self.priorities else {}
        return self.read(torch.zeros(size, dtype=torch.int64)) | weights

    def positions(self, size: int, rng: np.random.Generator) -> np.ndarray:
        return rng.integers(len(self.windows.rows if self.index is None else self.index), size=size)

    def read(self, positions: Tensor) -> Batch:
        positions = positions.to(self.device, non_blocking=True)
        return self.windows.items_at(positions if self.index is None else self.index[positions])


class BatchLoader:
    """Each batch has exactly `sizes[pool]` rows of each pool, and is on `device`.

    Draws depend on the seed and the update's number, and on no RNG state. So a resumed run makes the same ones,
    prefetched or not.

    Args:
        rank: This process gets every `ranks`-th row of the draw, from this one on.
    """

    def __init__(
        self, sizes: Mapping[RowSampler, int], *, seed: int, device: torch.device = CPU, rank: int = 0, ranks: int = 1
    ) -> None:
        self.sizes = {pool: size for pool, size in sizes.items() if size}
        self.size = sum(sizes.values())
        self.seed = seed
        self.device = device
        self.share, self.ranks = slice(rank, None, ranks), ranks
        # Only frames, or a copy to another device, take long enough to repay a thread.
        prefetch = all(
            pool.device == CPU and (device != CPU or pool.windows.reads(schema.IMAGES)) and not pool.changes
            for pool in self.sizes
        )
        self.reader = ThreadPoolExecutor(1) if prefetch else None
        self.pending: dict[int, Future[list[Batch]]] = {}
        self.ready: dict[int, Batch] = {}

    def __getitem__(self, update: int) -> Batch:
        if self._span == 1:
            return self._fetch(update)
        if update not in self.ready:
            first = update - update % self._span
            block = self._fetch(first)
            batches = zip(*(values.chunk(self._span) for values in block.values()), strict=True)
            self.ready = {first + place: dict(zip(block, batch, strict=True)) for place, batch in enumerate(batches)}
        return self.ready[update]

    def example(self) -> Batch:
        """Return a batch to compile for, also while a pool is still empty."""
        return self._joined([pool.example(size // self.ranks) for pool, size in self.sizes.items()])

    def reprioritize(self, priorities: Tensor) -> None:
        """Take in the priorities of the last batch's rows."""
        for pool, share in zip(self.sizes, priorities.cpu().split(list(self.sizes.values())), strict=True):
            if pool.priorities:
                pool.priorities.update(pool.drawn, share)

    @cached_property
    def _span(self) -> int:
        """The number of updates in a block."""
        pool, *others = self.sizes
        if others or not pool.steady:
            return 1
        row_bytes = sum(values.nbytes for values in pool.example(1).values())
        return max(1, min(_BLOCK_UPDATES, _BLOCK_BYTES // (row_bytes * self.size)))

    def _fetch(self, first: int) -> Batch:
        if self.reader is None:
            return self._joined(self._block(first))
        self.pending = {
            number: self.pending.get(number) or self.reader.submit(self._prefetch, number)
            for number in range(first, first + (1 + _AHEAD) * self._span, self._span)
        }
        return self._joined(self.pending.pop(first).result())

    def _block(self, first: int) -> list[Batch]:
        """Return each pool's rows for the block of updates that starts with `first`."""
        rngs = [np.random.default_rng((self.seed, update)) for update in range(first, first + self._span)]
        if len(rngs) == 1:
            return [pool.draw(size, rngs[0], first, self.share) for pool, size in self.sizes.items()]
        (pool,) = self.sizes
        positions = np.concatenate([pool.positions(self.size, rng)[self.share] for rng in rngs])
        return [pool.read(torch.from_numpy(positions))]

    def _prefetch(self, first: int) -> list[Batch]:
        if self.device.type != "cuda":
            return self._block(first)
        with torch.cuda.device(self.device):  # a new thread would wake the first GPU
            return [{key: values.pin_memory() for key, values in part.items()} for part in self._block(first)]

    def _joined(self, parts: Sequence[Batch]) -> Batch:
        batch = {}
        for key in parts[0]:
            moved = [part[key].to(self.device, non_blocking=True) for part in parts]
            # `cat` also aligns NumPy's floats as PyTorch does. BLAS may round by alignment, and resuming is exact.
            copied = len(moved) > 1 or (moved[0].is_cpu and moved[0].is_floating_point())
            batch[key] = torch.cat(moved) if copied else moved[0]
        return batch


def usable_rows(windows: Windows[Table], held_out: Tensor | None = None) -> Tensor:
    """Return the rows outside the episodes `held_out`. Whoever reads successors gets only those with a TD target."""
    table = windows.rows
    rows = table.td_rows() if windows.reads(schema.NEXT_OBSERVATION) else torch.arange(len(table))
    if held_out is not None and len(held_out):
        rows = rows[~torch.isin(table.columns[schema.EPISODE][rows], held_out)]
    if not len(rows):
        raise DataError(f"{table.source}: no row is terminal or has a successor, so none has a TD target")
    return rows
