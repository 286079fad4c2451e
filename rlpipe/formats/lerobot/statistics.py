"""Gather the statistics by which LeRobot's policies normalise, as the values pass."""

from typing import Any

import numpy as np

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_MOST_VALUES = 2**22


class Statistics:
    """One feature's statistics. The quantiles are exact up to `_MOST_VALUES`, and come from a random sample beyond."""

    def __init__(self) -> None:
        self.count, self.low, self.high, self.mean, self.squares = 0, np.inf, -np.inf, 0.0, 0.0
        self.sample: list[np.ndarray] = []
        self.share, self.sampled = 1.0, 0
        self.random: np.random.Generator | None = None

    def add(self, values: np.ndarray) -> None:
        """Take more rows. An info may hold NaN or infinity, which JSON cannot, so those count as 0."""
        values = np.where(np.isfinite(values), values, 0).astype(np.float64)
        mean, before, self.count = values.mean(0), self.count, self.count + len(values)
        self.low, self.high = np.minimum(self.low, values.min(0)), np.maximum(self.high, values.max(0))
        # Chan et al.'s update, which keeps the spread of values that are far from 0.
        shift = mean - self.mean
        self.squares += np.square(values - mean).sum(0) + np.square(shift) * before * len(values) / self.count
        self.mean += shift * len(values) / self.count

        self.sample.append(values if self.share == 1 else self._some(values, self.share))
        self.sampled += len(self.sample[-1])
        while self.sampled > max(100, _MOST_VALUES // values[0].size):
            self.sample, self.share = [self._some(np.concatenate(self.sample), 0.5)], self.share / 2
            self.sampled = len(self.sample[0])

    def summary(self, rows: int) -> dict[str, Any]:
        std = np.sqrt(self.squares / self.count)
        named = {"min": self.low, "max": self.high, "mean": self.mean, "std": std, "count": rows}
        named |= zip(QUANTILES, np.quantile(np.concatenate(self.sample), list(QUANTILES.values()), axis=0), strict=True)
        return {name: np.atleast_1d(value).tolist() for name, value in named.items()}

    def _some(self, values: np.ndarray, share: float) -> np.ndarray:
        self.random = self.random or np.random.default_rng(0)
        return values[self.random.random(len(values)) < share]
