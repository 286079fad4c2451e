"""Read-only TorchRL storages: the table of rows, and its episodes padded to one length."""

import hashlib
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NoReturn

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import TensorStorage

from rlpipe import schema
from rlpipe.schema import Key


class ReadOnlyStorage(TensorStorage):
    """A storage that builds a fresh copy of the items asked for."""

    def take(self, index: Tensor) -> TensorDict:
        """Return the items at a flat tensor of positions, all within range."""
        raise NotImplementedError

    def get(self, index: Any) -> TensorDict:
        positions = self._positions[index]
        items = self.take(positions.reshape(-1))
        return items if positions.ndim == 1 else items.reshape(*positions.shape, *items.shape[1:])

    @cached_property
    def _positions(self) -> Tensor:
        # Indexing this gives slices, masks, negative numbers and range errors their usual meaning.
        return torch.arange(len(self))

    def dumps(self, path: Any) -> None:
        TensorStorage(self[:]).dumps(path)

    def state_dict(self) -> dict[str, Any]:
        return TensorStorage(self[:]).state_dict()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("This buffer is read-only. To change rows, copy `buffer[:]` into a buffer of your own.")

    set = loads = load_state_dict = _empty = _refuse


class Table(ReadOnlyStorage):
    """Every row of a data set.

    Inside an episode a row's successor is the following row, so only each episode's final observation is
    stored apart, in `finals`. `last` marks the rows that lead to one.
    """

    def __init__(
        self, columns: TensorDict, *, last: Tensor, finals: Tensor, source: str, metadata: dict[str, Any]
    ) -> None:
        super().__init__(columns)
        self.columns: dict[Key, Tensor] = dict(columns.items(include_nested=True, leaves_only=True))
        self.last = last
        self.finals = finals
        self.source = source
        self.metadata = metadata
        self.keys: list[Key] = [*self.columns, schema.NEXT_OBSERVATION]

    @property
    def episodes(self) -> int:
        return len(self.finals)

    def gather(self, index: Tensor, keys: Iterable[Key]) -> dict[Key, Tensor]:
        """Copy out only `keys`, without the cost of a TensorDict."""
        return {
            key: self._successors(index) if key == schema.NEXT_OBSERVATION else self.columns[key].index_select(0, index)
            for key in keys
        }

    def take(self, index: Tensor) -> TensorDict:
        return TensorDict(self.gather(index, self.keys), index.shape)

    def _successors(self, index: Tensor) -> Tensor:
        successors = self.columns[schema.OBSERVATION].index_select(0, (index + 1).clamp_(max=len(self.last) - 1))
        at_end = self.last.index_select(0, index).nonzero()[:, 0]
        if len(at_end):
            successors[at_end] = self.finals[self.columns[schema.EPISODE][index[at_end]]]
        return successors

    def td_rows(self) -> Tensor:
        """Return the rows that have a TD target: those that are terminal or whose successor is known."""
        return (self.columns[schema.KNOWN] | self.columns[schema.TERMINAL])[:, 0].nonzero()[:, 0]

    def returns(self) -> Tensor:
        """Return each episode's summed reward."""
        rewards = self.columns[schema.REWARD][:, 0].double()
        return rewards.new_zeros(self.episodes).index_add_(0, self.columns[schema.EPISODE], rewards)

    def fingerprint(self) -> str:
        """Return a hash of all that training reads. Checkpoints store it, so its recipe is part of their format."""
        digest = hashlib.sha256()
        keys = (schema.OBSERVATION, schema.ACTION, schema.REWARD, schema.TERMINAL, schema.KNOWN)
        for tensor in (*(self.columns[key] for key in keys if key in self.columns), self.last, self.finals):
            digest.update(tensor.numpy().data)
        return digest.hexdigest()


class PaddedEpisodes(ReadOnlyStorage):
    """A table's episodes, each padded with zeros to the longest. `mask` is true on recorded steps."""

    def __init__(self, table: Table) -> None:
        ends = table.last.nonzero()[:, 0] + 1
        self.lengths = ends.diff(prepend=ends.new_zeros(1))
        self.starts = ends - self.lengths
        self.steps = torch.arange(int(self.lengths.max()))
        self.table = table
        super().__init__(self.starts)

    def take(self, index: Tensor) -> TensorDict:
        mask = self.steps < self.lengths[index, None]
        episodes = self.table.get((self.starts[index, None] + self.steps) * mask)
        return episodes.masked_fill_(~mask, 0).set("mask", mask)
