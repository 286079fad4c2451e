"""Split flat arrays into episodes by a column of episode ids."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlpipe.formats.reader import ReadOptions

NAMES = (
    *(
        f"{noun}{ending}"
        for noun in ("episode", "trajectory", "traj", "eps", "ep")
        for ending in ("_id", "_ids", "_index", "_idx", "_number")
    ),
    *("episode", "episodes", "trajectory", "collector/traj_ids"),
)


def find_ids(columns: Mapping[str, np.ndarray], rows: int) -> tuple[str, np.ndarray] | None:
    """Return the name and values of the first column that is named as episode ids, and has one for each row."""
    for name in NAMES:
        if (ids := columns.get(name)) is not None and ids.shape[:1] == (rows,) and ids.size == rows > 0:
            whole = ids.dtype.kind == "f" and np.isfinite(ids).all() and not (ids % 1).any()
            if whole or ids.dtype.kind in "iuUSO":
                return name, ids.reshape(rows).astype(str) if ids.dtype.kind == "O" else ids.reshape(rows)
    return None


def last_rows(ids: np.ndarray) -> np.ndarray:
    """Mark the rows after which the id changes, and the last."""
    return np.append(ids[1:] != ids[:-1], True)


def grouping(name: str, ids: np.ndarray, flagged: np.ndarray, options: ReadOptions) -> Any:
    """Return the order that brings each episode's rows together, if most rows are followed by another episode's.

    Parallel environments log in that way. Otherwise an id that comes back is taken for a new episode's, as in logs that
    were joined, and the rows keep their order.
    """
    _, firsts, numbers = np.unique(ids, return_index=True, return_inverse=True)
    lasts = np.flatnonzero(last_rows(ids))
    comes_back = np.ones(len(lasts), bool)
    comes_back[len(lasts) - 1 - np.unique(ids[lasts][::-1], return_index=True)[1]] = False
    breaks = np.count_nonzero(comes_back & ~flagged[lasts])
    if 2 * breaks >= len(ids) - len(firsts) and breaks:
        options.say(logging.INFO, f"The episodes' rows are interleaved, so they are grouped by {name!r}")
        return np.argsort(firsts[numbers], kind="stable")
    if breaks:
        message = f"Some values of {name!r} come back after other episodes. Each run of rows is an episode of its own. "
        options.say(logging.WARNING, message + "If they belong together, sort the rows by that column")
    return slice(None)
