"""The replay buffer of online training. Once it is full, each new row replaces the oldest."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe import schema
from rlpipe.buffers.storage import Storage
from rlpipe.errors import RlpipeError
from rlpipe.schema import Key


class Ring(Storage):
    """`num_envs` environments write in turn, so the next step of an episode lies `num_envs` rows on.

    Args:
        example: One row, which gives the keys, shapes and dtypes.
    """

    source = "the rows collected online"

    def __init__(self, example: Mapping[Key, np.ndarray], *, capacity: int, num_envs: int) -> None:
        try:
            # Zeros from the system take memory only once they are written to.
            self.arrays = {key: np.zeros((capacity, *value.shape), value.dtype) for key, value in example.items()}
        except MemoryError as error:
            size = capacity * sum(value.nbytes for value in example.values())
            raise RlpipeError(f"{capacity:,} online rows need {size / 1e9:.0f} GB. Lower online.capacity") from error
        self.columns = {key: torch.from_numpy(array) for key, array in self.arrays.items()}
        self.keys = list(self.columns)
        self.capacity = capacity
        self.num_envs = num_envs
        self.written = 0

    def __len__(self) -> int:
        return min(self.written, self.capacity)

    def add(self, rows: Mapping[Key, np.ndarray]) -> np.ndarray:
        """Write one step of the first lanes, or of all. Return where the rows went."""
        slots = np.arange(self.written, self.written + len(rows[schema.EPISODE])) % self.capacity
        for key, array in self.arrays.items():
            array[slots] = rows[key].reshape(len(slots), *array.shape[1:])
        self.written += len(slots)
        return slots

    def gather(self, index: Tensor, keys: Iterable[Key]) -> dict[Key, Tensor]:
        return {key: torch.from_numpy(self.arrays[key].take(index.numpy(), 0)) for key in keys}

    def shifted(self, index: Tensor, offsets: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        slots, episode = index.numpy()[:, None], self.arrays[schema.EPISODE]
        steps = np.arange(min(0, *offsets), max(0, *offsets) + 1)
        # Counted back from the newest row. An episode can be on both sides of the write position.
        ages = (self.written - 1 - slots) % self.capacity - steps * self.num_envs
        same = episode[(slots + steps * self.num_envs) % self.capacity] == episode[slots]
        reached = np.where(same & (ages >= 0) & (ages < len(self)), steps, 0)
        nearest = np.clip(offsets, reached.min(1, keepdims=True), reached.max(1, keepdims=True))
        return torch.from_numpy((slots + nearest * self.num_envs) % self.capacity), torch.from_numpy(nearest == offsets)

    def state_dict(self) -> dict[str, Any]:
        # Slices of the tensors would be saved with all of their storage.
        rows = {key: torch.from_numpy(array[: len(self)]) for key, array in self.arrays.items()}
        return {"written": self.written, "rows": rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the rows, and close the episodes that were under way as timeouts."""
        self.written = state["written"]
        for key, column in self.columns.items():
            column[: len(self)] = state["rows"][key]
        newest = np.arange(max(0, self.written - self.num_envs), self.written) % self.capacity
        unfinished = newest[~self.arrays[schema.DONE][newest, 0]]
        for key in (schema.TIMEOUT, schema.TRUNCATED, schema.DONE):
            self.arrays[key][unfinished] = True
