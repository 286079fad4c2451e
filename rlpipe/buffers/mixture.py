"""Give each of several sources its share of every batch."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlpipe.buffers.samplers import Sampler
from rlpipe.buffers.windows import Windows
from rlpipe.errors import DataError
from rlpipe.schema import Share

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Mixture:
    """Where each source's rows lie among those that may be drawn."""

    bounds: np.ndarray
    """The position of each source's first row, and then the number of all rows."""
    limits: np.ndarray
    """The shares, summed up to each source."""

    @classmethod
    def of(cls, shares: Sequence[Share], rows: Tensor) -> "Mixture":
        bounds = np.append(0, rows.cpu().numpy().searchsorted([share.end for share in shares]))
        for share, count in zip(shares, np.diff(bounds), strict=True):
            if share.weight and not count:
                raise DataError(
                    f"{share.source} has a weight, but no row to draw: each is excluded, held out or without a TD "
                    "target. Give it the weight 0, or leave it out"
                )
        limits = np.cumsum([share.weight for share in shares], dtype=float)
        return cls(bounds, limits / limits[-1])

    def positions(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Draw a batch. A source gets its share of the rows, rounded up or down so that the mean is exact."""
        points = (rng.permutation(size) + rng.uniform(1e-9, 1 - 1e-9)) / size
        sources = self.limits.searchsorted(points, side="right")
        return rng.integers(self.bounds[sources], self.bounds[sources + 1])

    def draw(self, size: int, generator: torch.Generator | None) -> Tensor:
        """Return `positions` for the random numbers of PyTorch, which TorchRL's buffers use."""
        seed = int(torch.randint(2**62, (), generator=generator))
        return torch.from_numpy(self.positions(size, np.random.default_rng(seed)))


def split_by_source(shares: Sequence[Share], items: Tensor, rows: Tensor) -> tuple[Tensor, ...]:
    """Split items by their source, given the rising row of each."""
    return items.tensor_split(rows.numpy().searchsorted([share.end for share in shares[:-1]]).tolist())


def weighted_parts(shares: Sequence[Share], rows: Tensor) -> list[tuple[float, Tensor]]:
    """Split rising rows by their source, and give each part its share. Without weights, they are all one part."""
    if not shares:
        return [(1.0, rows)] if len(rows) else []
    parts = split_by_source(shares, rows, rows)
    found = [(share.weight, part) for share, part in zip(shares, parts, strict=True) if share.weight and len(part)]
    total = sum(weight for weight, _ in found)
    return [(weight / total, part) for weight, part in found]


class MixtureSampler(Sampler):
    """Draws each source's share of a batch uniformly from its rows."""

    def __init__(self, windows: Windows, rows: Tensor, shares: Sequence[Share]) -> None:
        super().__init__(windows, rows)
        self.mixture = Mixture.of(shares, rows)
        parts = zip(shares, np.diff(self.mixture.limits, prepend=0), np.diff(self.mixture.bounds), strict=True)
        for share, part, count in parts:
            log.info("%.3g%% of each batch comes from the %s rows of %s", 100 * part, f"{count:,}", share.source)

    def positions(self, size: int, rng: np.random.Generator) -> np.ndarray:
        return self.mixture.positions(size, rng)
