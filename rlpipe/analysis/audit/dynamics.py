"""Tell ordinary steps from jumps, with a dynamics model that is fitted to the data itself."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rlpipe.analysis.audit.cycles import Cycles, ticks

_SAMPLE = 10_000
_CHUNK = 2**14
_FEWEST_STEPS = 8
_ROWS_PER_WEIGHT = 10
_MOST_FOR_PRODUCTS = 6
_NEIGHBOURS = 3
_FEW_VALUES = 8


class DynamicsModel:
    """Predicts each step's change by least squares, and rates a step by the Mahalanobis length of its error.

    That length is large as soon as a step breaks any regularity, such as that positions follow velocities.
    Nine steps in ten have an `anomaly` below 1. With too few steps to fit, the change itself stands for the error.
    """

    def __init__(self, before: np.ndarray, actions: np.ndarray, after: np.ndarray, cycles: Cycles) -> None:
        self.cycles = cycles
        span = np.ptp(before, axis=0)
        self._angles = (span > 1.8 * np.pi) & (span < 2.001 * np.pi)
        sizes = np.abs(self._change(before, after))
        usual, rare = np.quantile(sizes, [0.9, 0.995], axis=0, method="lower")
        scale = np.maximum(usual, rare / 10)
        # A switch, such as a gripper or a contact, jumps in ordinary steps.
        switches = np.count_nonzero(np.diff(np.sort(before, axis=0), axis=0), axis=0) < _FEW_VALUES
        switches |= ticks(after - before)
        self._gain = np.divide(1, scale, out=np.zeros_like(scale), where=(scale > 0) & ~switches)
        self._used = np.flatnonzero(self._gain)
        self._centres = [np.median(values, axis=0) for values in (before, actions)]
        spreads = before.std(0), np.median(np.abs(actions - self._centres[1]), axis=0) + actions.std(0) / 100
        self._spreads = [np.where(spread > 0, spread, 1) for spread in spreads]
        self._products = len(self._used) <= _MOST_FOR_PRODUCTS and len(before) > 1000
        self._weights: np.ndarray | None = None
        self._whitening, self._unit = np.eye(len(self._used)), 1.0
        for _ in range(2):  # without the jumps that the last round found
            anomaly = self.anomaly(before, actions, after)
            inliers = anomaly <= 3 * np.quantile(anomaly, 0.9)
            self._fit(self._features(before[inliers], actions[inliers]), self.changes(before[inliers], after[inliers]))
        self._unit = float(np.quantile(self.anomaly(before, actions, after), 0.9)) or 1.0
        shuffled = np.random.default_rng(0).permutation(after)
        self.is_informative = bool(np.median(self.anomaly(before, actions, shuffled)) > 1.5)
        """Whether a row from elsewhere would stand out as a successor."""

    @classmethod
    def of(
        cls, states: np.ndarray, actions: np.ndarray, successors: np.ndarray, steps: np.ndarray, cycles: Cycles
    ) -> "DynamicsModel | None":
        """Fit on the rows `steps`. None if they are too few or unordered."""
        if cycles:
            steps = steps[~cycles.wraps(states[steps], successors[steps]).any(1)]
        if len(steps) < _FEWEST_STEPS or not states.shape[1]:
            return None
        steps = np.random.default_rng(0).choice(steps, _SAMPLE, replace=False) if len(steps) > _SAMPLE else steps
        before, actions, after = (part[steps].astype(np.float64) for part in (states, actions, successors))
        model = cls(before, actions, after, cycles)
        return model if model.is_informative else None

    def changes(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Return each column's change, as a multiple of a large ordinary one."""
        return (self._change(before, after) * self._gain)[:, self._used]

    def anomaly(
        self, before: np.ndarray, actions: np.ndarray, after: np.ndarray, ignored: np.ndarray | None = None
    ) -> np.ndarray:
        """Rate each step, without the columns that `ignored` marks in it."""
        lengths = np.empty(len(before))
        for start in range(0, len(before), _CHUNK):
            rows = slice(start, start + _CHUNK)
            errors = self.changes(before[rows], after[rows])
            if self._weights is not None:
                errors -= self._features(before[rows], actions[rows]) @ self._weights
            if self.cycles:
                errors[self.cycles.wraps(before[rows], after[rows])[:, self._used]] = 0
            if ignored is not None:
                errors[ignored[rows][:, self._used]] = 0
            errors = errors @ self._whitening
            lengths[rows] = np.sqrt(np.einsum("ij,ij->i", errors, errors))
        return lengths / self._unit

    def _change(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        change = after.astype(np.float64) - before
        change[:, self._angles] = (change[:, self._angles] + np.pi) % (2 * np.pi) - np.pi
        return change

    def _features(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        states = ((states - self._centres[0]) / self._spreads[0])[:, self._used]
        actions = (actions - self._centres[1]) / self._spreads[1]
        parts = [states, actions.clip(-10, 10), np.ones((len(states), 1))]
        if self._products:
            left, right = np.triu_indices(states.shape[1])
            parts += [states[:, left] * states[:, right], np.sign(actions)]
        return np.concatenate(parts, axis=1)

    def _fit(self, features: np.ndarray, changes: np.ndarray) -> None:
        (rows, count), width = features.shape, changes.shape[1]
        if rows < _ROWS_PER_WEIGHT * count or not width:
            return
        ridge = count**2 / rows * np.eye(count)
        self._weights = np.linalg.solve(features.T @ features + ridge, features.T @ changes)
        errors = changes - features @ self._weights
        covariance = errors.T @ errors / rows
        covariance += (1e-4 + np.trace(covariance) / rows) * np.eye(width)
        self._whitening = np.linalg.cholesky(np.linalg.inv(covariance))


def neighbour_anomaly(anomaly: np.ndarray, ordinary: np.ndarray) -> np.ndarray:
    """Return the greatest anomaly of each step's `ordinary` neighbours, and at least 1.

    An impact upsets several steps in a row, and a reset only one.
    """
    windows = sliding_window_view(np.pad(np.where(ordinary, anomaly, 0), _NEIGHBOURS), len(anomaly))
    return np.maximum(np.maximum(windows[:_NEIGHBOURS].max(0), windows[_NEIGHBOURS + 1 :].max(0)), 1)


@dataclass(frozen=True)
class InitialStates:
    """The region in which episodes are known to begin."""

    centre: np.ndarray
    gain: np.ndarray

    @classmethod
    def of(cls, starts: np.ndarray, states: np.ndarray) -> "InitialStates":
        centre = np.quantile(starts, 0.5, axis=0, method="lower") if len(starts) > 2 else starts[0]
        spread = np.median(np.abs(starts - centre), axis=0) * (len(starts) > 2)
        scale = spread + states[:: len(states) // _SAMPLE + 1].std(0, dtype=np.float64) / 20
        return cls(centre.astype(np.float64), np.divide(1, scale, out=np.zeros_like(scale), where=scale > 0))

    def approach(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Return how many times nearer to the initial states each step comes."""
        far, near = (np.linalg.norm((states - self.centre) * self.gain, axis=1) + 1 for states in (before, after))
        return far / near
