"""Prioritised replay (Schaul et al., 2016), on TorchRL's sampler."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data import TensorStorage, replay_buffers

from rlpipe import schema
from rlpipe.buffers.samplers import Sampler
from rlpipe.buffers.storage import Batch
from rlpipe.buffers.windows import Windows
from rlpipe.torch_private import drawing_with

_SMALLEST = 1e-6


def send_priorities(sampler: replay_buffers.PrioritizedSampler, positions: Tensor, priorities: Tensor) -> None:
    """Give TorchRL's sampler the `priorities` of `positions`, with the same rounding however many there are.

    PyTorch's power rounds differently in the remainder of a vectorised loop, so each part is padded with repeats.
    """
    for part in positions.split(2**12) if len(positions) else ():
        padded = torch.cat([part, part[-1:].expand(-len(part) % 64)])
        sampler.update_priority(padded, priorities[padded])


class PrioritizedSampler(Sampler):
    """Draws rows in proportion to priority ** alpha. The largest possible importance weight is 1.

    Args:
        betas: The exponent of the importance weights, at the first update and after `steps`.
    """

    def __init__(
        self, windows: Windows, rows: Tensor | None, *, alpha: float, betas: tuple[float, float], steps: int
    ) -> None:
        super().__init__(windows, rows)
        self.stateless, self.uniform, self.prioritized = False, False, True
        capacity = len(windows if rows is None else rows)
        self.sampler = replay_buffers.PrioritizedSampler(capacity, alpha, betas[0], eps=_SMALLEST)
        self.generator = torch.Generator()
        self.betas = betas
        self.steps = steps
        # The state of TorchRL's sampler holds compiled objects, which a checkpoint cannot.
        self.values = np.zeros(capacity, np.float32)
        self.highest = 1.0
        self.count = 0
        self.drawn = torch.empty(0, dtype=torch.int64)
        if rows is not None:
            self.add(np.arange(capacity))

    def add(self, positions: np.ndarray) -> None:
        """Give new rows the highest priority so far, so that each is drawn soon."""
        self.count = max(self.count, int(positions.max()) + 1)
        self._set(positions, np.full(len(positions), self.highest, np.float32))

    def update_priorities(self, priorities: Tensor) -> None:
        # An fp16 overflow says nothing about a row. Any other cause stops the run at the next look at the losses.
        finite = priorities.isfinite()
        if finite.any():
            self._set(self.drawn[finite].numpy(), priorities[finite].numpy())

    def draw(self, size: int, rng: np.random.Generator, update: int, share: slice = slice(None)) -> Batch:
        self.sampler.beta = float(np.interp(update, (0, max(self.steps, 1)), self.betas))
        with drawing_with(self.generator.manual_seed(int(rng.integers(2**63))), self.sampler):
            positions, info = self.sampler.sample(TensorStorage(torch.from_numpy(self.values[: self.count])), size)
        self.drawn = positions.reshape(size)  # one row comes with no axis
        weights = info["priority_weight"].float().reshape(size)
        return self.read(self.drawn[share]) | {schema.PRIORITY_WEIGHT: weights[share]}

    def state_dict(self) -> dict[str, Any]:
        return {"values": torch.from_numpy(self.values[: self.count]), "highest": self.highest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count, self.highest = len(state["values"]), state["highest"]
        if self.count:
            self._set(np.arange(self.count), state["values"].numpy())

    def _set(self, positions: np.ndarray, values: np.ndarray) -> None:
        self.values[positions] = values
        self.highest = max(self.highest, float(values.max()))
        send_priorities(self.sampler, torch.from_numpy(positions), torch.from_numpy(self.values))
