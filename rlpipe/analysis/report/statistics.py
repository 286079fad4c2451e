"""Aggregate scores across tasks, with a confidence interval (Agarwal et al., 2021)."""

from collections.abc import Sequence

import numpy as np

RESAMPLES = 50_000


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Average along the last axis, without the lowest and the highest quarter, each rounded down."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(-1)


def stratified_interval(by_task: Sequence[Sequence[float]]) -> tuple[float, float]:
    """Return a 95% percentile interval for the interquartile mean of all scores. Seeds are redrawn within each task."""
    rng = np.random.default_rng(0)
    redrawn = np.hstack([rng.choice(sorted(scores), (RESAMPLES, len(scores))) for scores in by_task])
    low, high = np.percentile(interquartile_mean(redrawn), [2.5, 97.5])
    return float(low), float(high)
