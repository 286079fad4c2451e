"""Record each key's shape and range, and find non-finite, constant and out-of-bounds values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlpipe import schema
from rlpipe.analysis.audit import kinds
from rlpipe.analysis.audit.blocks import Block
from rlpipe.analysis.audit.findings import FaultLog, describe_numbers, true_ranges
from rlpipe.analysis.audit.motion import followers
from rlpipe.schema import Episodes, Key

Bounds = tuple[Any, Any]
"""The lowest and the highest action: numbers, or one per column."""

_ROUNDING = 1e-4
_SAMPLE = 10**5
_TAIL_VALUES = 20
_SWITCH_LEVELS = 3


@dataclass
class Range:
    """The lowest and the highest finite value of each column."""

    shape: tuple[int, ...]
    dtype: str
    low: np.ndarray = field(default_factory=lambda: np.array(np.inf))
    high: np.ndarray = field(default_factory=lambda: np.array(-np.inf))

    def widen(self, low: Any, high: Any) -> None:
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)

    def add(self, values: np.ndarray) -> None:
        low, high = values.min(0), values.max(0)
        if not np.isfinite([low, high]).all():
            finite = np.isfinite(values)
            low, high = values.min(0, where=finite, initial=np.inf), values.max(0, where=finite, initial=-np.inf)
        self.widen(low, high)


def check_values(
    episodes: Episodes, first: int, non_finite: Mapping[str, np.ndarray], ranges: dict[Key, Range], faults: FaultLog
) -> None:
    for key, values in (episodes.observations | episodes.columns).items():
        if isinstance(values, np.ndarray) and values.size and not schema.within(key, schema.IMAGES):
            known = ranges.setdefault(key, Range(values.shape[1:], values.dtype.name))
            if known.shape == values.shape[1:]:  # only infos can differ
                known.add(values)
    for name, rows in non_finite.items():
        faults.add(kinds.NON_FINITE.about(name=name), first + rows)


def check_constants(ranges: dict[Key, Range], faults: FaultLog) -> None:
    for key, known in ranges.items():
        read = key == schema.ACTION or (
            schema.within(key, schema.OBSERVATION) and not schema.within(key, schema.IMAGES)
        )
        if read and len(columns := np.flatnonzero(known.low == known.high)):
            faults.note(kinds.CONSTANT.about(name=schema.name_of(key), columns=describe_numbers(columns, "column")))


def check_actions(block: Block, bounds: Bounds | None, faults: FaultLog) -> None:
    if bounds is not None:
        (low, high), words = bounds, f"the bounds of {_number(bounds[0])} to {_number(bounds[1])}"
    elif block.actions.dtype.kind != "f":
        return
    else:
        values = block.actions[:: block.actions.size // _SAMPLE + 1]
        sizes = np.abs(values)
        below, beyond = (
            np.count_nonzero((edge < sizes) & (sizes <= edge + 0.05)) for edge in (0.95 + _ROUNDING, 1.001)
        )
        if (sizes <= 1 + _ROUNDING).mean() > 0.8 and below > 3 + 10 * beyond:
            low, high, words = -1, 1, "-1 to 1, where the others stop"
        else:
            least, most = np.quantile(values.astype(np.float64), [0.01, 0.99], method="nearest").tolist()
            low, high = -_upper_bound(-block.actions, -most, -least), _upper_bound(block.actions, least, most)
            words = "the range of the others, by far"
    outside = (block.actions < low - _ROUNDING) | (block.actions > high + _ROUNDING)
    if bounds is None and outside.any():
        outside &= ~_is_usual(block, outside)
    faults.add(kinds.OUT_OF_BOUNDS.about(bounds=words), block.first + np.flatnonzero(outside.any(1)))


def _is_usual(block: Block, outside: np.ndarray) -> np.ndarray:
    """Mark the actions that are ordinary for their own column, which may have other units than the rest."""
    usual, following = np.zeros_like(outside), followers(block)
    for column in np.flatnonzero(outside.any(0)).tolist():
        values = block.actions[:, column]
        levels, counts = np.unique(values, return_counts=True)
        if len(levels) <= _SWITCH_LEVELS:
            usual[:, column] = np.isin(values, levels[counts > 1])
            continue
        # A position that the robot reaches is valid.
        reached = block.states[:, following[column]] if column in following else values[:0]
        low, high = np.quantile(values, [0.03, 0.97], method="nearest")
        if outside[:, column].mean() > 0.03 and len(values) >= 100:
            reached = np.append(reached, [2 * low - high, 2 * high - low])
        if len(reached):
            margin = np.ptp(reached) / 5
            usual[:, column] = (reached.min() - margin <= values) & (values <= reached.max() + margin)
        # So is the peak of a smooth curve.
        for start, stop in zip(*true_ranges(outside[:, column]), strict=True):
            around = values[max(0, start - 1) : stop + 1]
            height = np.abs(around - (low + high) / 2).max()
            usual[start:stop, column] |= np.abs(np.diff(around)).max(initial=0) < height / 5
    return usual


def _upper_bound(actions: np.ndarray, low: float, high: float) -> float:
    """Return where the first wide gap in the actions above `high` begins, or at most `2 * high - low`.

    A thin tail has gaps of its own, so a gap must also be wide beside the values just below it.
    """
    count = min(actions.size, int(np.sum(actions > high)) + 1 + _TAIL_VALUES)
    tail = np.sort(np.partition(actions, -count, axis=None)[-count:]).astype(np.float64)
    edges = tail[_TAIL_VALUES:-1]
    wide = tail[_TAIL_VALUES + 1 :] - edges > np.maximum((edges - low) / 5, 2 * (edges - tail[: len(edges)]))
    return float(edges[wide].min(initial=2 * high - low)) if high > low else np.inf


def _number(bound: Any) -> str:
    values = np.unique(bound)
    return f"{values[0]:g}" if len(values) == 1 else f"[{', '.join(f'{value:g}' for value in np.ravel(bound))}]"
