"""Find the columns that hold a part of a robot's state or action, beside the main column or in place of it."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlpipe.formats.reader import ReadOptions
from rlpipe.formats.robot_columns import is_vector

_BOOKKEEPING = re.compile(r"(^|[/._])(time_?stamps?|index|idx|is_pad|mask)$|(^|/)(time|stage|steps?)$|time_?stamp")
_GRIPPER = re.compile(r"((left|right)_)?gripper(_(left|right))?(_(pos|position|qpos|width|states?))?")


def is_bookkeeping(column: str) -> bool:
    """Tell by its name whether a column describes the recording, as a clock or a counter does."""
    return bool(_BOOKKEEPING.search(column))


def with_parts(
    source: object,
    main: str,
    items: Mapping[str, Any],
    options: ReadOptions,
    sample: Callable[[str], np.ndarray] | None = None,
) -> list[str]:
    """Return the column `main`, if there is one, and those of its parts that it does not hold already.

    Parts are named like `action.arm`, `action/arm` or `action_gripper`. Other names, such as `action_abs`, are more
    often the same thing in other units. `sample` gives the rows of a column that are compared; by default, all.
    """
    if options.reader_version == 1:
        return [main] if main in items else []
    parts = [name for name, item in items.items() if _is_part(name, main) and is_vector(item)]
    if main not in items:
        return parts
    if not is_vector(items[main]):
        return [main]
    if not (parts := [name for name in parts if items[name].shape[0] == items[main].shape[0]]):
        return [main]
    # The first episode decides for all. In a later one, a gripper may rest at zero as some joint does.
    if (key := ("inside", main, *parts)) not in options.known:
        sample = sample or (lambda name: items[name][()])
        whole = _series(sample(main))
        options.known[key] = [name for name in parts if _series(sample(name)) <= whole]
    if inside := options.known[key]:
        options.say_of(logging.INFO, source, f"{main} already holds {', '.join(inside)}")
    return [main, *(name for name in parts if name not in inside)]


def _is_part(name: str, main: str) -> bool:
    if name.startswith((f"{main}.", f"{main}/")):
        return not is_bookkeeping(name)
    (group, _, own), (main_group, _, stem) = name.rpartition("/"), main.rpartition("/")
    rest = re.sub(rf"^{re.escape(stem)}_|_{re.escape(stem)}$", "", own, count=1)
    # A gripper's column that does not say which it is belongs to the state.
    return group == main_group and bool(_GRIPPER.fullmatch(rest)) and (rest != own or "action" not in stem)


def _series(column: np.ndarray) -> set[bytes]:
    """Return each value's course over time. A recorder may store it as float32 in one column and float64 in another."""
    with np.errstate(over="ignore"):
        values = np.moveaxis(np.asarray(column).astype(np.float32), 0, -1)
    return {values[place].tobytes() for place in np.ndindex(values.shape[:-1])}
