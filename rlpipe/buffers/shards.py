"""Train on a source of many files, with one window of them in memory at a time."""

import hashlib
import logging
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from rlpipe import schema
from rlpipe.buffers import holdout
from rlpipe.buffers.batch_loader import Batch, RowSampler, usable_rows
from rlpipe.buffers.table import Table
from rlpipe.buffers.table_layout import build_table
from rlpipe.buffers.windows import Windows
from rlpipe.data.sources import Sources
from rlpipe.errors import DataError
from rlpipe.progress import progress_bar

log = logging.getLogger(__name__)


class _Content(NamedTuple):
    """Whether a window has any row, and any with a TD target."""

    rows: bool = False
    td_rows: bool = False

    @classmethod
    def of(cls, table: Table, without: torch.Tensor) -> "_Content":
        kept = ~torch.isin(table.columns[schema.EPISODE], without)
        return cls(bool(kept.any()), bool(kept[table.td_rows()].any()))


class Shards:
    """Deals the files into windows of at most `size`, after holding some out. The deal depends on no seed.

    Where a format keeps episodes apart inside its files, those are dealt instead.
    """

    def __init__(self, origins: Sources, *, size: int, holdout_share: float) -> None:
        self.origins = origins
        self.parts = origins.parts()
        order = holdout.shuffled(len(self.parts))
        held = min(holdout.held_out_count(len(order), holdout_share), size)  # so that memory follows `size`
        self.windows = np.array_split(order[held:], max(1, math.ceil((len(order) - held) / size)))
        if len(self.parts) == 1:
            log.warning("%s can only be read whole, so data.window saves no memory", origins.name)
        self.held_out = self.read(order[:held])
        self.held_digests = set(holdout.digests(self.held_out)) if self.held_out else set()
        self.contents: list[_Content] = []
        self.fingerprint, self.rows, self.episodes = "", 0, 0

    def read(self, numbers: np.ndarray) -> Table | None:
        episodes = self.origins.episodes_of([self.parts[number] for number in np.sort(numbers)])
        return None if episodes is None else build_table(episodes, self.origins.options)

    def sample(self) -> Table:
        """Return a few rows that show the layout: the held-out ones, or else one file's."""
        tables = (self.read(np.array([number])) for number in range(len(self.parts)))
        if (table := self.held_out or next(filter(None, tables), None)) is None:
            raise self.origins.each[0].nothing_read()
        return table

    def survey(self) -> Iterator[Table]:
        """Yield every table once. A fault in any file shows now, and not when its turn comes."""
        digest, with_copies = hashlib.sha256(), []

        def counted(table: Table) -> Table:
            digest.update(table.fingerprint().encode())
            self.rows, self.episodes = self.rows + len(table), self.episodes + table.episodes
            return table

        if self.held_out:
            yield counted(self.held_out)
        for window in progress_bar("Checking", iterable=self.windows, unit="window", delay=2):
            table = self.read(window)
            self.contents.append(_Content.of(table, holdout.copies(table, self.held_digests)) if table else _Content())
            with_copies.append(_Content.of(table, torch.empty(0)) if table else _Content())
            if table:
                yield counted(table)
            del table
        if self.held_digests and not any(content.rows for content in self.contents):
            log.warning(holdout.ALL_COPIES, self.origins.name)
            self.held_digests, self.contents = set(), with_copies
        for origin in self.origins.each:
            origin.report_skipped()
        self.fingerprint = digest.hexdigest()

    def turns(self, *, td: bool) -> list[np.ndarray]:
        """Return the windows that have a row to train on. `survey` must have run."""
        turns = []
        for number, (window, content) in enumerate(zip(self.windows, self.contents, strict=True), start=1):
            if content.td_rows if td else content.rows:
                turns.append(window)
            else:
                log.warning(
                    "Skipping window %d of %d, which is empty: it has no row to train on", number, len(self.windows)
                )
        if not turns:
            raise DataError(f"{self.origins.name}: no window has a row {'with a TD target' if td else 'to train on'}")
        return turns


class ShardSampler(RowSampler):
    """Moves to the next of `turns` after `every` updates. The update's number alone tells which, so resuming is exact.

    Args:
        example: Windows over any rows of the source, for their shapes.
        cut: Makes the same over another table.
    """

    def __init__(
        self,
        example: Windows[Table],
        shards: Shards,
        turns: list[np.ndarray],
        cut: Callable[[Table], Windows[Table]],
        every: int,
    ) -> None:
        super().__init__(example, torch.zeros(1, dtype=torch.int64))
        self.idle, self.shards, self.turns, self.cut, self.every = example, shards, turns, cut, every
        self.turn: int | None = None

    @property
    def steady(self) -> bool:
        return False

    def draw(self, size: int, rng: np.random.Generator, update: int, share: slice = slice(None)) -> Batch:
        if (turn := update // self.every % len(self.turns)) != self.turn:
            self.windows, self.turn = self.idle, None  # lets go of the last window first
            if (table := self.shards.read(self.turns[turn])) is None:
                raise DataError(f"{self.shards.origins.name} has changed while the run was training")
            self.windows, self.turn = self.cut(table), turn
            self.index = usable_rows(self.windows, holdout.copies(table, self.shards.held_digests))
        return super().draw(size, rng, update, share)
