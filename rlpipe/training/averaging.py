"""An exponential moving average of an objective's weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_WARMUP_POWER = 0.75


class WeightAverage:
    """Keeps the average beside the weights, and exchanges the two whenever the other kind is needed.

    Between updates the objective holds the average, so every hook, checkpoint and saved policy has that.
    """

    def __init__(self, weights: Sequence[Tensor], decay: float) -> None:
        self.weights, self.decay = weights, decay
        self.others = [weight.detach().clone() for weight in weights]
        self.in_use = False
        """Whether the objective holds the average, and `others` the trained weights."""

    @torch.no_grad()
    def track(self, done: Tensor) -> None:
        """Take in the update that follows `done` others. The decay starts at 0, so the first weights fade quickly."""
        share = ((1 + done.float()) ** -_WARMUP_POWER).clamp(min=1 - self.decay)
        for average, weight in zip(self.others, self.weights, strict=True):
            average.copy_(average + share * (weight - average))

    @torch.no_grad()
    def use(self, wanted: bool) -> None:
        if wanted != self.in_use:
            for other, weight in zip(self.others, self.weights, strict=True):
                before = weight.clone()
                weight.copy_(other)
                other.copy_(before)
            self.in_use = wanted

    @torch.no_grad()
    def restart(self) -> None:
        """Start from the objective's present weights."""
        for other, weight in zip(self.others, self.weights, strict=True):
            other.copy_(weight)

    def state_dict(self) -> dict[str, Any]:
        return {"others": self.others, "in_use": self.in_use}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.in_use = state["in_use"]
        for other, saved in zip(self.others, state["others"], strict=True):
            other.copy_(saved)
