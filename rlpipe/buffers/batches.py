"""Training batches as a pure function of the seed and the update's number."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from rlpipe import schema
from rlpipe.buffers.windows import Windows
from rlpipe.errors import DataError
from rlpipe.schema import Key

Batch = dict[Key, Tensor]

_AHEAD = 2


class Batches:
    """Uniform batches. They depend on no RNG state, so a resumed run draws the same ones, prefetched or not.

    Args:
        windows: What to read for each row.
        held_out: Episodes that are never drawn.
        pin: Prefetch into pinned memory, for a GPU.
    """

    def __init__(
        self, windows: Windows, *, size: int, seed: int, held_out: Tensor | None = None, pin: bool = False
    ) -> None:
        self.windows = windows
        self.table = table = windows.table
        self.size = size
        self.seed = seed
        self.pin = pin
        self.rows = usable_rows(windows)
        if held_out is not None and len(held_out):
            self.rows = self.rows[~torch.isin(table.columns[schema.EPISODE][self.rows], held_out)]
        if not len(self.rows):
            raise DataError(f"{table.source}: no row is terminal or has a successor, so none has a TD target")
        # Only frames take long enough to repay a thread.
        self.reader = ThreadPoolExecutor(1) if windows.reads(schema.IMAGES) else None
        self.pending: dict[int, Future[Batch]] = {}

    def __getitem__(self, update: int) -> Batch:
        if self.reader is None:
            return self._draw(update)
        self.pending = {
            number: self.pending.get(number) or self.reader.submit(self._prefetch, number)
            for number in range(update, update + 1 + _AHEAD)
        }
        return self.pending.pop(update).result()

    def _draw(self, update: int) -> Batch:
        positions = np.random.default_rng((self.seed, update)).integers(len(self.rows), size=self.size)
        return self.windows.gather(self.rows.index_select(0, torch.from_numpy(positions)))

    def _prefetch(self, update: int) -> Batch:
        return {key: value.pin_memory() if self.pin else value for key, value in self._draw(update).items()}


def usable_rows(windows: Windows) -> Tensor:
    """Whoever reads successors gets only the rows that have a TD target."""
    table = windows.table
    return table.td_rows() if windows.reads(schema.NEXT_OBSERVATION) else torch.arange(len(table))
