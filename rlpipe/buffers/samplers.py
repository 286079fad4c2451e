"""Samplers choose the rows of each training batch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe import schema
from rlpipe.buffers.storage import Batch
from rlpipe.buffers.table import Table
from rlpipe.buffers.windows import Windows
from rlpipe.errors import DataError

CPU = torch.device("cpu")


class Sampler:
    """Draws rows uniformly, and reads their windows. Other ways of drawing override `draw`.

    A sampler takes its random numbers from the generator that it is given, unless it sets `uses_torch_rng`.

    Args:
        rows: The rows that may be drawn, on the device of the storage. By default, all that it holds at the time.
    """

    def __init__(self, windows: Windows, rows: Tensor | None = None) -> None:
        self.windows = windows
        self.rows = rows
        self.stateless = rows is not None
        """A draw depends on no earlier update. So it can be prefetched, and seeds can share the sampler."""
        self.uniform = rows is not None
        """Every draw is from the same rows, so `draw_block` can read several at once."""
        self.uses_torch_rng = False
        """A draw runs the user's code, which may take random numbers from PyTorch."""
        self.prioritized = False
        """Batches have a `priority_weight`, and their rows' priorities come back through `update_priorities`."""

    @property
    def device(self) -> torch.device:
        return CPU if self.rows is None else self.rows.device

    def draw(self, size: int, rng: np.random.Generator, update: int, share: slice = slice(None)) -> Batch:
        """Draw `size` rows, and read this rank's `share` of them."""
        return self.read(torch.from_numpy(self.positions(size, rng)[share]))

    def draw_block(self, size: int, rngs: Sequence[np.random.Generator], share: slice) -> Batch:
        """Return what `draw` gives for each generator, joined. Only for a `uniform` sampler."""
        return self.read(torch.from_numpy(np.concatenate([self.positions(size, rng)[share] for rng in rngs])))

    def positions(self, size: int, rng: np.random.Generator) -> np.ndarray:
        return rng.integers(len(self.windows.storage if self.rows is None else self.rows), size=size)

    def read(self, positions: Tensor) -> Batch:
        positions = positions.to(self.device, non_blocking=True)
        return self.windows.items_at(positions if self.rows is None else self.rows[positions])

    def example(self, size: int) -> Batch:
        """Return a batch of the right shapes, without drawing."""
        weights = {schema.PRIORITY_WEIGHT: torch.ones(size)} if self.prioritized else {}
        return self.read(torch.zeros(size, dtype=torch.int64)) | weights

    def add(self, positions: np.ndarray) -> None:
        """Take note of newly written rows."""

    def update_priorities(self, priorities: Tensor) -> None:
        """Take in a priority for each row of the last draw."""

    def state_dict(self) -> dict[str, Any] | None:
        return None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""


@contextmanager
def seeded_torch(*entropy: int) -> Iterator[None]:
    """Seed PyTorch's generator for the CPU inside the block, for a user's sampler or transform that draws from it."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
        yield


def usable_rows(windows: Windows[Table], excluded: Tensor | None = None) -> Tensor:
    """Return the rows outside the `excluded` episodes. If successors are read, only rows with a TD target."""
    table = windows.storage
    rows = table.td_rows() if windows.reads(schema.NEXT_OBSERVATION) else torch.arange(len(table))
    if excluded is not None and len(excluded):
        rows = rows[~torch.isin(table.columns[schema.EPISODE][rows], excluded)]
    if not len(rows):
        raise DataError(f"{table.source}: no row is terminal or has a successor, so none has a TD target")
    return rows
