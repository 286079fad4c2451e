"""Find where a policy acts otherwise than the logs."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rlpipe.analysis.ope.logs import Logs, standardised
from rlpipe.analysis.ope.sources import Evidence

_MOST_ROWS, _MOST_GROUPS, _SMALLEST_SHARE = 50_000, 5, 0.02


class Group(NamedTuple):
    """The rows that meet one condition."""

    condition: str
    share: float
    departs: float
    unsupported: float
    logged: str
    chosen: str


def departs(logs: Logs, actions: np.ndarray) -> np.ndarray:
    """Tell where the action is another than the logged one, or lies a standard deviation away on average."""
    if logs.action_count:
        return actions != logs.actions
    return ((standardised(actions, logs.actions) - standardised(logs.actions, logs.actions)) ** 2).mean(1) > 1


def groups(evidence: Evidence, actions: np.ndarray, unsupported: np.ndarray) -> list[Group]:
    """Return all rows, and then for a few observed values the range in which the policy departs most often."""
    logs = evidence.logs
    rows = np.random.default_rng(0).permutation(len(logs))[:_MOST_ROWS]
    differs = departs(logs, actions)[rows]

    def usual(values: np.ndarray) -> str:
        if not logs.action_count:
            return ", ".join(f"{mean:.3g}" for mean in values.mean(0)[:3]) + ", …" * (values.shape[1] > 3)
        counts = np.bincount(values)
        return f"{evidence.action_names[counts.argmax()]} ({counts.max() / len(values):.0%})"

    def group(condition: str, inside: np.ndarray) -> Group:
        own = rows[inside]
        share, departs, outside = (float(each.mean()) for each in (inside, differs[inside], unsupported[own]))
        return Group(condition, share, departs, outside, usual(logs.actions[own]), usual(actions[own]))

    found = []
    for name, values in zip(evidence.state_names, logs.states[rows].T, strict=True):
        own = [group(text, inside) for text, inside in _ranges(name, values) if _SMALLEST_SHARE <= inside.mean() < 1]
        found += [max(own, key=lambda each: each.departs)] if own else []
    above = sorted((each for each in found if each.departs > differs.mean()), key=lambda each: -each.departs)
    return [group("all rows", np.ones(len(rows), bool)), *above[:_MOST_GROUPS]]


def _ranges(name: str, values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    if np.isin(values, (0, 1)).all():
        is_condition = "=" in name or name.endswith(" is missing")
        yield name if is_condition else f"{name} = 1", values == 1
        yield from [] if is_condition else [(f"{name} = 0", values == 0)]
        return
    edges = np.unique(np.quantile(values, [0.2, 0.4, 0.6, 0.8], method="lower"))
    places = np.searchsorted(edges, values)
    for place in np.unique(places):
        low, high = (own := values[places == place]).min(), own.max()
        yield f"{name} = {low:.4g}" if low == high else f"{name} from {low:.4g} to {high:.4g}", places == place
