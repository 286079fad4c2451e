"""Train through a TorchRL replay buffer that the user has made: its sampler draws, and its transform applies."""

import copy
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data import ReplayBuffer, replay_buffers

from rlpipe import schema
from rlpipe.buffers.buffer import OfflineBuffer
from rlpipe.buffers.prioritized import send_priorities
from rlpipe.buffers.samplers import Sampler
from rlpipe.buffers.storage import Batch
from rlpipe.buffers.table import PaddedEpisodes, Table, nested
from rlpipe.buffers.tensordicts import Steps, row_columns
from rlpipe.buffers.transforms import TransformedStorage
from rlpipe.buffers.windows import Windows
from rlpipe.errors import RlpipeError
from rlpipe.torch_private import drawing_with

log = logging.getLogger(__name__)

_MOST_EMPTY_DRAWS = 1000


def is_plain(buffer: ReplayBuffer) -> bool:
    """Tell whether a buffer draws uniformly and changes nothing, so that the fast sampler can stand in for it."""
    return type(buffer.sampler) is replay_buffers.RandomSampler and not len(buffer.transform)


@dataclass(frozen=True)
class GivenBuffer:
    """What training takes from a buffer, beside its rows."""

    sampler: replay_buffers.Sampler | None
    """None if it draws uniformly."""
    candidates: replay_buffers.Storage
    """The storage that the sampler looks at."""
    row_of: Tensor
    """The table's row for each place in `candidates`, or -1."""
    transformed: TransformedStorage | None

    @classmethod
    def of(cls, buffer: ReplayBuffer, table: Table, steps: Steps | None) -> "GivenBuffer":
        """`steps` are those that `table` was made from, unless the buffer is from `rlpipe.load`."""
        sampler = None if type(buffer.sampler) is replay_buffers.RandomSampler else buffer.sampler
        read: Callable[[Tensor, list[schema.Key]], Batch]
        if steps is None:
            assert isinstance(buffer, OfflineBuffer)
            candidates, row_of = buffer._candidates, buffer._drawable
            of_episodes = isinstance(buffer.storage, PaddedEpisodes)
            read = partial(_transformed_rows, buffer, table)
        else:
            candidates, count = buffer.storage, max(len(buffer), int(steps.positions.max()) + 1)
            row_of = torch.full((count,), -1).index_put_((steps.positions,), torch.arange(len(table)))
            of_episodes = count > len(buffer)
            read = lambda rows, _: row_columns(buffer.transform(steps.data[rows]))  # noqa: E731
        if sampler is not None and of_episodes:
            log.warning("The buffer's sampler draws whole episodes, and training draws rows, so it is not used")
            sampler = None
        return cls(sampler, candidates, row_of, TransformedStorage(table, read) if len(buffer.transform) else None)


class TorchRLSampler(Sampler):
    """Draws rows with a buffer's own sampler, and passes over those that are not among `rows`.

    Args:
        prioritized: The objective gives priorities. A prioritised sampler then gets them, and weighs the rows.
        shared: Other seeds draw from the buffer too, so this works on a copy of the sampler.
    """

    def __init__(self, windows: Windows, rows: Tensor, given: GivenBuffer, *, prioritized: bool, shared: bool) -> None:
        super().__init__(windows)
        self.sampler: Any = copy.deepcopy(given.sampler) if shared else given.sampler
        self.given = given
        self.has_priorities = isinstance(self.sampler, replay_buffers.PrioritizedSampler)
        self.prioritized = prioritized and self.has_priorities
        self.allowed = torch.isin(given.row_of, rows)
        # Places in the buffer, with their importance weights: the last batch's, and those drawn beyond it.
        self.drawn = self.spare = torch.empty(0, dtype=torch.int64)
        self.spare_weights = torch.empty(0)
        self.priorities = torch.full((len(given.row_of) * self.prioritized,), torch.nan)
        log.info("Drawing rows with the buffer's %s", type(self.sampler).__name__)

    def draw(self, size: int, rng: np.random.Generator, update: int, share: slice = slice(None)) -> Batch:
        places, weights, empty = self.spare, self.spare_weights, 0
        while len(places) < size:
            more, more_weights = self._sample(size)
            kept = self.allowed[more]
            places, weights = torch.cat([places, more[kept]]), torch.cat([weights, more_weights[kept]])
            if (empty := 0 if kept.any() else empty + 1) == _MOST_EMPTY_DRAWS:
                raise RlpipeError("the buffer's sampler draws only rows that are held out or have no TD target")
        self.drawn, self.spare, self.spare_weights = places[:size], places[size:], weights[size:]
        batch = self.read(self.given.row_of[self.drawn[share]])
        return batch | {schema.PRIORITY_WEIGHT: weights[:size][share]} if self.prioritized else batch

    def update_priorities(self, priorities: Tensor) -> None:
        if self.prioritized and (finite := priorities.isfinite()).any():
            self.priorities[self.drawn[finite]] = priorities[finite]
            send_priorities(self.sampler, self.drawn[finite], self.priorities)

    def state_dict(self) -> dict[str, Any]:
        # A prioritised sampler's state holds compiled objects, which a checkpoint cannot.
        own = {} if self.has_priorities else _storable(self.sampler.state_dict())
        return {"spare": (self.spare, self.spare_weights), "priorities": self.priorities, "sampler": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "spare" not in state:  # the run has drawn with another sampler so far
            return
        self.spare, self.spare_weights = state["spare"]
        if state["sampler"]:
            self.sampler.load_state_dict(state["sampler"])
        if self.prioritized and len(state["priorities"]):
            self.priorities = state["priorities"]
            send_priorities(self.sampler, self.priorities.isfinite().nonzero()[:, 0], self.priorities)

    def _sample(self, size: int) -> tuple[Tensor, Tensor]:
        storage = self.given.candidates
        # Without generators of their own they use PyTorch's, which the batch loader seeds for each update.
        try:
            with drawing_with(None, self.sampler, storage):
                index, info = self.sampler.sample(storage, size)
        except (RuntimeError, ValueError, KeyError) as error:
            name = type(self.sampler).__name__
            raise RlpipeError(f"the buffer's {name} cannot draw train.batch_size={size} rows: {error}") from error
        places = _flat_places(index if isinstance(index, tuple) else (index,), storage)
        weights = torch.as_tensor(info.get("priority_weight", 1.0)).float().cpu().flatten()
        return places, weights.expand(len(places))


def _transformed_rows(buffer: ReplayBuffer, table: Table, rows: Tensor, keys: list[schema.Key]) -> Batch:
    batch = dict(buffer.transform(nested(table.gather(rows, keys), rows.shape)).items(True, True))
    # TorchRL's transforms change `terminated`, and objectives read `terminal`.
    if schema.TERMINATED in batch and schema.TERMINAL in batch:
        changed = batch[schema.TERMINATED] != table.columns[schema.TERMINATED][rows]
        batch[schema.TERMINAL] = batch[schema.TERMINATED].where(changed, batch[schema.TERMINAL])
    return batch


def _flat_places(index: Iterable[Any], storage: replay_buffers.Storage) -> Tensor:
    axes = [torch.as_tensor(axis).cpu().flatten().numpy() for axis in index]
    return torch.from_numpy(np.ravel_multi_index(axes, storage.shape if len(axes) > 1 else (len(storage),)))


def _storable(state: Any) -> Any:
    """Return a sampler's state, if a checkpoint can hold it."""
    parts = [state]
    for part in parts:
        if isinstance(part, dict | list | tuple):
            parts += part.values() if isinstance(part, dict) else part
        elif not (isinstance(part, Tensor) or type(part) in (bool, int, float, str, type(None))):
            log.warning("The sampler's state holds a %s, so a resumed run will start it afresh", type(part).__name__)
            return {}
    return state
