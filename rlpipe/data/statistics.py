"""The statistics of a data set's observations and actions, from which a policy's normaliser is made."""

from typing import NamedTuple

import torch
from torch import Tensor


class Statistics(NamedTuple):
    """One value per column."""

    mean: Tensor
    std: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "Statistics":
        std, mean = torch.std_mean(values, dim=0, correction=0) if values.numel() else (values[0], values[0])
        return cls(mean, std, *values.aminmax(dim=0))

    def merged(self, new: "Statistics", share: float) -> "Statistics":
        """Return the statistics of both sets of rows together. `share` is the new rows' share of all."""
        if share == 1:
            return new
        between = share * (1 - share) * (new.mean - self.mean).square()
        std = (self.std.square().lerp(new.std.square(), share) + between).sqrt()
        return Statistics(self.mean.lerp(new.mean, share), std, self.low.minimum(new.low), self.high.maximum(new.high))

    def named(self, prefix: str) -> dict[str, Tensor]:
        return {f"{prefix}_{name}": value for name, value in self._asdict().items()}
