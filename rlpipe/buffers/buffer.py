"""The replay buffer that `rlpipe.load` returns."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite, TensorStorage, Unbounded
from torchrl.data.replay_buffers import ImmutableDatasetWriter, PrioritizedSampler, RandomSampler

from rlpipe import schema
from rlpipe.buffers.hindsight import Hindsight, observed_keys
from rlpipe.buffers.mixture import Mixture
from rlpipe.buffers.table import PaddedEpisodes, Table, nested
from rlpipe.buffers.windows import Offsets, Windows, windowed_rows
from rlpipe.errors import DataError
from rlpipe.torch_private import DrawingBuffer, drawing_with


class OfflineBuffer(DrawingBuffer):
    """A read-only buffer over a table.

    Indexing reaches every row. The sampler is shown only the rows that may be drawn, so that none of TorchRL's
    samplers can return a row without a TD target. A sample's `index` holds row numbers all the same.
    """

    def __init__(
        self,
        table: Table,
        *,
        all_rows: bool = False,
        padded: bool = False,
        windows: Offsets | None = None,
        pin_memory: bool = False,
        **options: Any,
    ) -> None:
        self._table = table
        self._all_rows = all_rows or padded or schema.REWARD not in table.columns
        super().__init__(
            storage=PaddedEpisodes(table) if padded else windowed_rows(table, windows) if windows else table,
            writer=ImmutableDatasetWriter(),
            pin_memory=pin_memory and torch.cuda.is_available(),
            **options,
        )
        self._mixture = Mixture.of(table.shares, self._drawable) if table.shares else None
        if table.shares and type(self.sampler) is not RandomSampler:
            raise DataError("weights and sampler would both choose the rows of a batch. Give only one of them")

    @property
    def metadata(self) -> dict[str, Any]:
        """What the source holds beside its rows, as nested dicts."""
        return self._table.metadata

    @cached_property
    def specs(self) -> Composite:
        """TorchRL specs of one row. The action's bounds are the extremes of the data."""
        specs = Composite()
        row = (self.storage if isinstance(self.storage, Windows) else self._table).get(0)
        for key, value in row.items(include_nested=True, leaves_only=True):
            flag = value.dtype == torch.bool
            specs[key] = (
                Categorical(2, value.shape, dtype=torch.bool) if flag else Unbounded(value.shape, dtype=value.dtype)
            )
        low, high = self._table.columns[schema.ACTION].aminmax(dim=0)
        shape = row[schema.ACTION].shape
        if low.is_floating_point() or low < 0:
            specs[schema.ACTION] = Bounded(low.expand(shape), high.expand(shape), shape, dtype=low.dtype)
        else:
            specs[schema.ACTION] = Categorical(int(high) + 1, shape)
        return specs

    def sample(self, *args: Any, **options: Any) -> Any:
        """As `TensorDictReplayBuffer.sample`, whose general way takes as long as the gathering."""
        size = args[0] if args else self.batch_size
        uniform = type(self.sampler) is RandomSampler and not isinstance(self.storage, PaddedEpisodes)
        if options or args[1:] or size is None or not uniform or not self._only_gathers(size):
            return super().sample(*args, **options)
        if self._mixture:
            index = self._mixture.draw(size, self._generator())
        else:
            index = torch.randint(len(self._drawable), (size,), generator=self._generator())
        if len(self._drawable) < len(self._table.last):
            index = self._drawable.index_select(0, index)
        self._count_sample(size)
        return nested(self.storage.items_at(index) | {"index": index}, index.shape)

    def with_goals(self, batch: TensorDict, goals: Mapping[str, schema.Goals]) -> TensorDict:
        """Return a sample of rows with hindsight goals under `"goals"`, as an objective's `goals` asks for them."""
        if not goals:
            return batch
        hindsight = Hindsight(self._table, observed_keys(self._table.keys), self._drawable)
        rng = np.random.default_rng(int(torch.randint(2**62, (), generator=self._generator())))
        return batch.copy().update(TensorDict(hindsight.draw(batch, goals, [rng], len(batch)), batch.shape))

    def update_priority(self, index: Any, priority: Any) -> None:
        index = torch.as_tensor(index).reshape(-1).contiguous()
        priority = torch.as_tensor(priority).reshape(-1).expand(len(index))
        position = torch.searchsorted(self._drawable, index).clamp_(max=len(self._drawable) - 1)
        drawable = self._drawable[position] == index
        super().update_priority(position[drawable], priority[drawable])

    @cached_property
    def _drawable(self) -> Tensor:
        rows = torch.arange(len(self.storage)) if self._all_rows else self._table.td_rows()
        if not len(rows):
            raise DataError(f"{self._table.source}: no row is terminal or has a successor. Load it with all_rows=True")
        return rows

    @cached_property
    def _candidates(self) -> TensorStorage:
        if isinstance(self.storage, PaddedEpisodes):
            return TensorStorage(self._drawable)
        table, rows = self._table, self._drawable
        narrow = [key for key, column in table.columns.items() if column[0].numel() == 1]
        columns = table.gather(rows, narrow)
        # An episode whose last row cannot be drawn must still end, or a slice would run on into the next one.
        last = table.last[rows] | (rows.diff(append=rows[-1:]) != 1)
        columns[schema.TRUNCATED] |= last[:, None] & ~columns[schema.TERMINATED]
        columns[schema.DONE] |= last[:, None]
        return TensorStorage(TensorDict(columns, rows.shape), compilable=True)

    def _set_first_priorities(self) -> None:
        if isinstance(self.sampler, PrioritizedSampler):
            self.sampler.update_priority(torch.arange(len(self._drawable)), self.sampler.default_priority)

    def _draw_rows(self, batch_size: int) -> tuple[Tensor, dict[str, Any]]:
        if self._mixture and type(self.sampler) is RandomSampler:
            return self._drawable[self._mixture.draw(batch_size, self._generator())], {}
        with drawing_with(self._generator(), self._candidates):
            position, info = self.sampler.sample(self._candidates, batch_size)
        return self._drawable[position], info
