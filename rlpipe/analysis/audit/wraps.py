"""Undo the jumps that only come from how an angle, a time of day or a rotation is written."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from rlpipe.analysis.audit.blocks import sample

# A day in hours, minutes, seconds and milliseconds, and written as HHMM and HHMMSS.
_DAYS = (24, 1440, 86_400, 86_400_000, 2400, 240_000)
# Half turns and turns, a clock's faster hands, LeRobot's range of -100 to 100, and a 12-bit encoder.
_PERIODS = np.array([*_DAYS, np.pi, 2 * np.pi, 180, 360, 60, 3600, 200, 4096])

Rewrite = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Writes the second values in another way that means the same, as near to the first as it can."""


def _shifted(before: np.ndarray, after: np.ndarray, period: float) -> np.ndarray:
    return after - period * np.round((after - before) / period)


def _negated_quaternion(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    return -after


def _reversed_axis(before: np.ndarray, after: np.ndarray, turn: float) -> np.ndarray:
    """Turn the other way round the axis of a rotation vector."""
    return after * (1 - turn / _norm(after).clip(1e-6))[:, None]


def _other_euler_angles(before: np.ndarray, after: np.ndarray, turn: float) -> np.ndarray:
    return _shifted(before, after * [1, -1, 1] + turn / 2, turn)


# Each has its number of columns, and the size of the jump between its two forms.
_ROTATIONS: list[tuple[int, float, Rewrite]] = [
    (4, 2, _negated_quaternion),
    *(
        (3, turn / 2, partial(rewrite, turn=turn))
        for rewrite in (_reversed_axis, _other_euler_angles)
        for turn in (2 * np.pi, 360)
    ),
]


@dataclass(frozen=True)
class Wraps:
    """The columns that wrap with a usual period, and the neighbouring columns that hold a rotation."""

    periods: dict[int, float]
    rotations: list[tuple[slice, Rewrite]]

    @classmethod
    def of(cls, states: np.ndarray, inside: np.ndarray) -> "Wraps":
        """Find those that wrap or flip in the steps `inside` episodes, each of which leads to the following row."""
        sizes, inside = np.abs(np.diff(states, axis=0)), inside[:-1]
        found = cls({}, [])
        if not inside.any():
            return found
        largest, span = sizes.max(0, where=inside[:, None], initial=0), np.ptp(states, axis=0)
        small = np.quantile(sizes[sample(np.flatnonzero(inside))], 0.25, axis=0)  # half of all steps may be flips
        possible = (span[:, None] <= 1.001 * _PERIODS) & (largest[:, None] > 0.75 * _PERIODS)
        for column, index in np.argwhere(possible & (small[:, None] < _PERIODS / 16)).tolist():
            period = float(_PERIODS[index])
            if period < found.periods.get(column, np.inf) and _wraps_at(period, sizes[:, column], inside):
                found.periods[column] = period
        taken: set[int] = set()
        candidates = found._rotations(states, sizes, inside, largest, small)
        for _, columns, rewrite in sorted(candidates, key=lambda each: -each[0]):
            if taken.isdisjoint(own := range(columns.start, columns.stop)):
                found.rotations.append((columns, rewrite))
                taken.update(own)
        return found

    def nearest(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Return `after`, written so that it is nearest to `before`."""
        result = after.copy() if self.periods or self.rotations else after
        for column, period in self.periods.items():
            result[:, column] = _shifted(before[:, column], after[:, column], period)
        for columns, rewrite in self.rotations:
            other = rewrite(before[:, columns], after[:, columns])
            nearer = _norm(other - before[:, columns]) < _norm(result[:, columns] - before[:, columns])
            result[nearer, columns] = other[nearer]
        return result

    def _rotations(
        self, states: np.ndarray, sizes: np.ndarray, inside: np.ndarray, largest: np.ndarray, small: np.ndarray
    ) -> Iterator[tuple[float, slice, Rewrite]]:
        """Yield each rewrite that undoes most of the jumps in some columns, with how much nearer it comes."""
        for width, jump, rewrite in _ROTATIONS:
            for first in range(states.shape[1] - width + 1):
                columns = slice(first, first + width)
                if largest[columns].max() < 0.4 * jump or small[columns].max() > jump / 16:
                    continue
                if width == 4 and np.quantile(np.abs(_norm(sample(states[:, columns])) - 1), 0.9) > 0.01:
                    continue
                rows = np.flatnonzero(inside & (sizes[:, columns].max(1) >= 0.4 * jump))
                before, after = states[rows], states[rows + 1]
                now = _norm((Wraps(self.periods, []).nearest(before, after) - before)[:, columns])
                then = _norm(rewrite(before[:, columns], after[:, columns]) - before[:, columns])
                undone = (then < jump / 4) & (then < now)
                if undone.any() and 2 * undone.sum() >= np.count_nonzero(now > jump / 4):
                    yield float((now**2 - then**2)[undone].sum()) / jump**2, columns, rewrite


def _wraps_at(period: float, sizes: np.ndarray, inside: np.ndarray) -> bool:
    """Tell whether a column moves slowly, and some of its jumps are a period less an ordinary step."""
    ordinary = sizes[inside & (sizes > 0) & (sizes <= period / 4)]
    step = np.quantile(sample(ordinary), 0.99) if len(ordinary) else period / 24
    wraps = sizes >= period - 3 * step
    # A step counter wraps too, but mostly at flags. So may a clock, where episodes are days.
    fewest = 1 if period in _DAYS else max(1, int(np.count_nonzero(wraps & ~inside)))
    return bool(step < period / 8 and np.count_nonzero(wraps & inside) >= fewest)


def _norm(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
