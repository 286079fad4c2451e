"""Find the columns that lose their detail in float32, which is the type of observations, actions and rewards."""

import numpy as np

LARGEST = float(np.finfo(np.float32).max)

_EXACT_INTEGERS = 2**24
_SAMPLE_VALUES = 2**15
# Where rows are sampled. At even distances, they could all be the same step of episodes of one length.
_PLACES = np.arange(256) * 0.618034 % 1
_NOISE = 1e-6
"""Smaller changes are taken for a simulator's noise, such as that of an object at rest."""
_FEWEST_LEVELS = 256


def lossy_columns(array: np.ndarray) -> list[int]:
    """Return the columns of the flattened rows in which rounding to float32 does harm.

    It does where it changes a whole number, garbles most steps between consecutive rows, or leaves a column few
    distinct values. Floats are judged by a sample of their rows, so the cost does not grow with the data.
    """
    if np.can_cast(array.dtype, np.float32) or not array.size:
        return []
    table = array.reshape(len(array), -1)
    with np.errstate(all="ignore"):
        if array.dtype.kind == "f":
            return _lossy_floats(table)
        if array.min() >= -_EXACT_INTEGERS and array.max() <= _EXACT_INTEGERS:
            return []
        return np.flatnonzero((table.astype(np.float32).astype(array.dtype) != table).any(0)).tolist()


def _lossy_floats(table: np.ndarray) -> list[int]:
    places = _PLACES[: max(8, _SAMPLE_VALUES // table.shape[1])]
    rows = (places * len(table)).astype(int) if len(table) > len(places) else np.arange(len(table))
    largest = np.fmax.reduce(np.abs(table[rows]))
    if not len(columns := np.flatnonzero((largest >= _NOISE * _EXACT_INTEGERS) & (largest <= LARGEST))):
        return []
    before, after = (table[each[:, None], columns] for each in (np.maximum(rows - 1, 0), rows))
    errors, sizes = after.astype(np.float32) - after, np.abs(after - before)
    moves = sizes > _NOISE
    garbled = (moves & (np.abs(errors - (before.astype(np.float32) - before)) > sizes / 4)).sum(0)
    error, span = np.fmax.reduce(np.abs(errors)), np.ptp(after, axis=0)
    whole = (largest[columns] < 2**53) & (after == np.round(after)).all(0)  # beyond that, every float64 is whole
    few_levels = (error > 100 * _NOISE) & (span > _NOISE) & (span < 2 * error * _FEWEST_LEVELS)
    lossy = (whole & (error > 0)) | few_levels | ((2 * garbled > moves.sum(0)) & (10 * garbled >= len(rows)))
    return columns[lossy].tolist()
