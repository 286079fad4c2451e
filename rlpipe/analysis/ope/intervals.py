"""Intervals from resampling episodes."""

from typing import NamedTuple

import numpy as np

LEVEL = 0.9
RESAMPLES = 2000
_MOST_GROUPS = 1000


class Interval(NamedTuple):
    value: float
    low: float
    high: float


class Bootstrap:
    """Draws episodes with replacement. Every estimate gets the same draws, so their differences are paired.

    Very many episodes are first dealt at random into groups, and the groups are drawn.
    """

    def __init__(self, episodes: int) -> None:
        rng = np.random.default_rng(0)
        self.groups = min(episodes, _MOST_GROUPS)
        self.group = rng.permutation(episodes) % self.groups
        drawn = rng.multinomial(self.groups, np.full(self.groups, 1 / self.groups), RESAMPLES)
        self.counts = np.vstack([np.ones(self.groups), drawn])
        """How often each group is in each sample. The first sample is the data itself."""
        # Few episodes understate their own spread. These factors widen it as Student's t does.
        self.widening = np.sqrt(self.groups / rng.chisquare(self.groups - 1, RESAMPLES))
        self.noise = rng.standard_normal(RESAMPLES)

    def means(self, values: np.ndarray) -> np.ndarray:
        """Return each sample's mean of one value per episode."""
        return self.counts @ np.bincount(self.group, values) / (self.counts @ np.bincount(self.group))

    def deviations(self, samples: np.ndarray, error: float = 0.0) -> np.ndarray:
        """Return how far each sample is from the first, with a further normal error of that standard deviation."""
        return (samples[1:] - samples[0]) * self.widening + error * self.noise

    def interval(self, samples: np.ndarray, error: float = 0.0) -> Interval:
        ends = np.quantile(self.deviations(samples, error), [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
        return Interval(float(samples[0]), *(samples[0] + ends).tolist())
