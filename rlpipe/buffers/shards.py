"""Train on a source of many files, with one shard of them in memory at a time."""

import hashlib
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from rlpipe import schema
from rlpipe.buffers import holdout
from rlpipe.buffers.samplers import Sampler, usable_rows
from rlpipe.buffers.storage import Batch
from rlpipe.buffers.table import Table
from rlpipe.buffers.table_layout import build_table
from rlpipe.buffers.windows import Windows
from rlpipe.data.sources import Sources
from rlpipe.errors import DataError
from rlpipe.progress import progress_bar

log = logging.getLogger(__name__)


class _Content(NamedTuple):
    """Whether a shard has any row, and any with a TD target."""

    rows: bool = False
    td_rows: bool = False

    @classmethod
    def of(cls, table: Table, without: torch.Tensor) -> "_Content":
        kept = ~torch.isin(table.columns[schema.EPISODE], without)
        return cls(bool(kept.any()), bool(kept[table.td_rows()].any()))


class Shards:
    """Holds some files out, and divides the others into shards of at most `size`. This depends on no seed.

    Where a format keeps episodes apart inside its files, those are divided instead.
    """

    def __init__(self, sources: Sources, *, size: int, holdout_share: float) -> None:
        self.sources = sources
        self.parts = sources.parts()
        order = holdout.shuffled(len(self.parts))
        held = min(holdout.held_out_count(len(order), holdout_share), size)  # so that memory follows `size`
        self.shards = np.array_split(order[held:], max(1, math.ceil((len(order) - held) / size)))
        if len(self.parts) == 1:
            log.warning("%s can only be read whole, so data.window saves no memory", sources.name)
        self.options, self.has_read = sources.options, False
        self.held_out = self.read(order[:held])
        self.held_digests = set(holdout.digests(self.held_out)) if self.held_out else set()
        self.contents: list[_Content] = []
        self.fingerprint, self.rows, self.episodes = "", 0, 0

    def read(self, numbers: np.ndarray) -> Table | None:
        episodes = self.sources.episodes_of([self.parts[number] for number in np.sort(numbers)])
        if episodes is None:
            return None
        table = build_table(episodes, self.options, shards=len(self.parts) / len(numbers), quiet=self.has_read)
        if self.options.frames == "auto":  # the first shard decides for all
            self.options = replace(self.options, frames="video" if table.decoders else "cache")
        self.has_read = True
        return table

    def example(self) -> Table:
        """Return a few rows that show the layout: the held-out ones, or else one file's."""
        tables = (self.read(np.array([number])) for number in range(len(self.parts)))
        if (table := self.held_out or next(filter(None, tables), None)) is None:
            raise self.sources.each[0].nothing_read()
        return table

    def scan(self) -> Iterator[Table]:
        """Yield every table once, so that a fault in any file shows before training."""
        digest, with_copies = hashlib.sha256(), []

        def counted(table: Table) -> Table:
            digest.update(table.fingerprint().encode())
            self.rows, self.episodes = self.rows + len(table), self.episodes + table.episodes
            return table

        if self.held_out:
            yield counted(self.held_out)
        for shard in progress_bar("Checking", iterable=self.shards, unit="shard", delay=2):
            table = self.read(shard)
            self.contents.append(_Content.of(table, holdout.copies(table, self.held_digests)) if table else _Content())
            with_copies.append(_Content.of(table, torch.empty(0)) if table else _Content())
            if table:
                yield counted(table)
            del table
        if self.held_digests and not any(content.rows for content in self.contents):
            log.warning(holdout.ALL_COPIES, self.sources.name)
            self.held_digests, self.contents = set(), with_copies
        for source in self.sources.each:
            source.report_skipped()
        self.fingerprint = digest.hexdigest()

    def usable(self, *, td: bool) -> list[np.ndarray]:
        """Return the shards that have a row to train on. `scan` must have run."""
        usable = []
        for number, (shard, content) in enumerate(zip(self.shards, self.contents, strict=True), start=1):
            if content.td_rows if td else content.rows:
                usable.append(shard)
            else:
                log.warning("Skipping shard %d of %d, which has no row to train on", number, len(self.shards))
        if not usable:
            raise DataError(f"{self.sources.name}: no shard has a row {'with a TD target' if td else 'to train on'}")
        return usable


class ShardSampler(Sampler):
    """Draws from one shard for `every` updates, and then from the next. The update's number alone tells which.

    Args:
        example: Windows over any rows of the source, for their shapes.
        windows_of: Makes the same windows over another table.
        every: By default, an equal share of the run's `steps`, up to 5,000.
    """

    def __init__(
        self,
        example: Windows[Table],
        shards: Shards,
        windows_of: Callable[[Table], Windows[Table]],
        *,
        every: int | None,
        steps: int,
    ) -> None:
        super().__init__(example, torch.zeros(1, dtype=torch.int64))
        self.uniform = False
        self.idle, self.shards, self.windows_of = example, shards, windows_of
        self.usable = shards.usable(td=example.reads(schema.NEXT_OBSERVATION))
        self.every = every or max(1, min(5000, steps // len(self.usable)))
        self.loaded: int | None = None
        log.info("The data has %d shards, and each in turn gets %d updates", len(self.usable), self.every)
        if (reached := math.ceil(steps / self.every)) < len(self.usable):
            advice = "Lower data.window_steps, or train longer"
            log.warning("The run ends after %d of its %d shards. %s", reached, len(self.usable), advice)

    def draw(self, size: int, rng: np.random.Generator, update: int, share: slice = slice(None)) -> Batch:
        if (number := update // self.every % len(self.usable)) != self.loaded:
            self.windows, self.loaded = self.idle, None  # frees the last shard first
            if (table := self.shards.read(self.usable[number])) is None:
                raise DataError(f"{self.shards.sources.name} has changed while the run was training")
            self.windows, self.loaded = self.windows_of(table), number
            self.rows = usable_rows(self.windows, holdout.copies(table, self.shards.held_digests))
        return super().draw(size, rng, update, share)
