"""Find the columns that wrap around in ordinary steps with a period of their own, such as the day of the month."""

from dataclasses import dataclass

import numpy as np

from rlpipe.analysis.audit.blocks import sample

# A wrap spans the column's range, less at most this many ordinary steps. A month may end on its 28th day.
_SLACK = 3
_FEWEST_WRAPS = 3


@dataclass(frozen=True)
class Cycles:
    """Tells a wrap from a reset, which also moves the other columns, and is usually flagged."""

    shortest: np.ndarray
    """Per column, the smallest change that is a wrap. It is infinite where the column is not cyclic."""

    @classmethod
    def of(cls, states: np.ndarray, sizes: np.ndarray, flagged: np.ndarray) -> "Cycles":
        """Fit on the absolute change of each state within its episode. `flagged` are those between episodes."""
        shortest = np.full(states.shape[1], np.inf)
        drawn, half = sample(sizes), np.ptp(sample(states), axis=0) / 2
        # A quick test on a sample spares most columns the full one.
        possible = (drawn > half / 2).mean(0) <= 2 * (drawn > half).mean(0) + 0.001
        for column in np.flatnonzero(possible & (sizes.max(0) > half)):
            shortest[column] = _shortest_wrap(states[:, column], sizes[:, column], flagged[:, column])
        if np.isinf(shortest).all():
            return cls(shortest)

        # A step counter wraps too, but only in resets. Without other columns, nothing tells the two apart.
        usual = np.quantile(drawn, 0.9, axis=0)
        others = np.isinf(shortest) & (usual > 0)
        for column in np.flatnonzero(np.isfinite(shortest)):
            jumps = sizes[sizes[:, column] >= shortest[column]][:, others] > 3 * usual[others]
            if not jumps.size or np.quantile(jumps.mean(1), 0.5, method="lower") > 0.2:
                shortest[column] = np.inf
        return cls(shortest)

    def __bool__(self) -> bool:
        return bool(np.isfinite(self.shortest).any())

    def wraps(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Mark the columns that wrap around in each step."""
        return np.abs(after - before) >= self.shortest


def _shortest_wrap(values: np.ndarray, sizes: np.ndarray, flagged: np.ndarray) -> float:
    """Return the smallest wrap, if most of a column's large changes span its range with no flag, or else infinity."""
    span = np.ptp(values)
    large, small = sizes[sizes > span / 4], sizes[(sizes > 0) & (sizes <= span / 2)]
    if not len(small):
        return np.inf
    median, high = np.quantile(sample(small), [0.5, 0.9])
    wraps, flagged_wraps = (np.count_nonzero(each >= span - _SLACK * median) for each in (large, flagged))
    is_cyclic = _SLACK * high <= 0.51 * span and 2 * wraps >= len(large) and 2 * wraps > flagged_wraps + 1
    # A reset may do that by chance, but then the values leave a gap. Only a steady clock is known without that sign.
    if is_cyclic and wraps < _FEWEST_WRAPS and high > 1.01 * median:
        is_cyclic = np.diff(np.sort(values)).max() <= _SLACK * median
    return max(span - 1.01 * _SLACK * high, 0.51 * span) if is_cyclic else np.inf


def ticks(changes: np.ndarray) -> np.ndarray:
    """Mark the columns that seldom change, and then by one fixed amount, as the hour does in a log of minutes."""
    found = np.zeros(changes.shape[1], bool)
    for column in np.flatnonzero((changes == 0).mean(0) > 0.8):
        if len(moves := changes[changes[:, column] != 0, column]):
            found[column] = np.isclose(moves, np.median(moves), rtol=0.01, atol=0).mean() > 0.8
    return found
