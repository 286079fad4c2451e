"""Tell discrete actions from continuous ones, in logs that write whole numbers as `1.0`."""

import logging
from collections.abc import Callable, Iterable

import numpy as np

from rlpipe.formats.reader import ReadOptions


def are_discrete(actions: Iterable[np.ndarray | None], options: ReadOptions) -> bool:
    """Tell whether a whole log's actions are discrete. RLlib gives even a single continuous value an axis."""
    integers = floats = has_axis = negative = False
    for each in actions:
        if each is None or not _are_whole(each):
            return False
        integers, floats = integers or each.dtype.kind != "f", floats or each.dtype.kind == "f"
        has_axis, negative = has_axis or each.ndim > 1, negative or each.min() < 0
    if options.reader_version == 1:
        return integers
    discrete = integers or not (has_axis or negative)
    if floats and discrete:
        message = "RLlib's actions are whole numbers written as floats, such as 1.0, and are read as discrete. "
        options.say(logging.WARNING, message + "If they are continuous, write each as a list, such as [1.0]")
    elif floats and not has_axis:
        options.say(logging.WARNING, "RLlib's actions are whole numbers, but are read as continuous: some are negative")
    return discrete


def lowest_whole(actions: np.ndarray | None) -> np.ndarray | None:
    """Return the lowest action if all are whole numbers, or else None. `are_discrete` needs no more of them."""
    return actions[[actions.argmin()]] if actions is not None and _are_whole(actions) else None


class ActionType:
    """Gives all episodes of a log one type of action. `decide` reads the whole log, so it is called only in doubt."""

    def __init__(self, decide: Callable[[], bool], discrete: bool | None = None) -> None:
        self.decide, self.discrete = decide, discrete

    def applied(self, actions: np.ndarray) -> np.ndarray:
        is_whole = _are_whole(actions)
        if self.discrete is None:
            self.discrete = is_whole and (actions.dtype.kind != "f" or self.decide())
        if is_whole and self.discrete == (actions.dtype.kind == "f"):
            return actions.astype(np.int64 if self.discrete else np.float32)
        return actions


def _are_whole(actions: np.ndarray) -> bool:
    """Tell whether each step has one whole number."""
    if actions.size != len(actions):
        return False
    return actions.dtype.kind != "f" or bool((abs(actions) < 2**31).all() and not (actions % 1).any())
