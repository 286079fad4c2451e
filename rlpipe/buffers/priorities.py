"""Prioritised replay (Schaul et al., 2016), on TorchRL's sampler."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data import TensorStorage
from torchrl.data.replay_buffers import PrioritizedSampler

_SMALLEST = 1e-6


class Priorities:
    """Positions from 0 to `count`, drawn in proportion to priority ** alpha.

    Args:
        betas: The exponent of the importance weights, at the first update and after `steps`.
    """

    def __init__(self, capacity: int, *, alpha: float, betas: tuple[float, float], steps: int) -> None:
        self.sampler = PrioritizedSampler(capacity, alpha, betas[0], eps=_SMALLEST)
        self.sampler._rng = torch.Generator()
        self.betas = betas
        self.steps = steps
        # The sampler's own state holds compiled objects, which a checkpoint cannot.
        self.values = np.zeros(capacity, np.float32)
        self.highest = 1.0
        self.count = 0

    def add(self, positions: np.ndarray) -> None:
        """Give new rows the highest priority so far, so that each is drawn soon."""
        self.count = max(self.count, int(positions.max()) + 1)
        self._set(positions, np.full(len(positions), self.highest, np.float32))

    def update(self, positions: Tensor, priorities: Tensor) -> None:
        # An fp16 overflow says nothing about a row. Any other cause stops the run at the next look at the losses.
        finite = priorities.isfinite()
        if finite.any():
            self._set(positions[finite].numpy(), priorities[finite].numpy())

    def draw(self, size: int, rng: np.random.Generator, update: int) -> tuple[Tensor, Tensor]:
        """Return positions, and their importance weights, of which the largest possible is 1."""
        self.sampler.beta = float(np.interp(update, (0, max(self.steps, 1)), self.betas))
        self.sampler._rng.manual_seed(int(rng.integers(2**63)))
        positions, info = self.sampler.sample(TensorStorage(torch.from_numpy(self.values[: self.count])), size)
        return positions.reshape(size), info["priority_weight"].float().reshape(size)  # one row comes with no axis

    def state_dict(self) -> dict[str, Any]:
        return {"values": torch.from_numpy(self.values[: self.count]), "highest": self.highest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count, self.highest = len(state["values"]), state["highest"]
        if self.count:
            self._set(np.arange(self.count), state["values"].numpy())

    def _set(self, positions: np.ndarray, values: np.ndarray) -> None:
        self.values[positions] = values
        self.highest = max(self.highest, float(values.max()))
        # Read back, so that a row that was drawn twice has the same value here and there.
        self.sampler.update_priority(torch.from_numpy(positions), torch.from_numpy(self.values[positions]))
