"""Collect the rows where the audit finds each fault, and put them into words."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlpipe.analysis.audit.kinds import SEVERITIES, Fault

Repair = dict[str, Any]
"""Arguments of `rlpipe.load`."""

_PLACES_NAMED, _IDS_NAMED = 5, 10
_LONGEST_REPAIR = 40


@dataclass(frozen=True)
class Finding:
    fault: Fault
    rows: np.ndarray
    """Empty for a fault that belongs to no particular rows."""
    episodes: np.ndarray
    """Their positions, by which `exclude_episodes` counts."""
    ids: list[Any]
    """The source's own ids of those episodes. Empty if it has none."""

    @property
    def where(self) -> str:
        if not len(self.rows):
            return ""
        where = f"{describe_numbers(self.rows, 'row')}, in {describe_numbers(self.episodes, 'episode')}"
        if self.ids in ([], self.episodes.tolist()):
            return where
        named = ", ".join(map(repr, self.ids[:_IDS_NAMED])) + ", ..." * (len(self.ids) > _IDS_NAMED)
        return f"{where} by position, with the source's id{'s' * (len(self.ids) > 1)} {named}"

    @property
    def repair(self) -> Repair:
        if self.fault.option is None:
            return {}
        values = {"cut_at": self.rows, "exclude_episodes": self.episodes, "timeout_at": np.array(self.fault.limit)}
        return {self.fault.option: values[self.fault.option].tolist()}

    @property
    def remedy(self) -> str:
        return f"{self.fault.remedy}: {as_overrides(self.repair)}" if self.repair else f"{self.fault.remedy}."

    @property
    def headline(self) -> str:
        return f"{self.fault.what}: {self.where}." if self.where else f"{self.fault.what.rstrip('.')}."


@dataclass
class FaultLog:
    """Collects the rows of each fault while a source is read."""

    rows: dict[Fault, list[np.ndarray]] = field(default_factory=lambda: defaultdict(list))

    def add(self, fault: Fault, rows: np.ndarray) -> None:
        if len(rows):
            self.rows[fault].append(rows)

    def note(self, fault: Fault) -> None:
        """Record a fault that has no rows."""
        self.rows.setdefault(fault, [])

    def of(self, fault: Fault) -> np.ndarray:
        return np.unique(np.concatenate([np.empty(0, np.int64), *self.rows.get(fault, ())]))

    def pop(self, fault: Fault) -> np.ndarray:
        rows = self.of(fault)
        self.rows.pop(fault, None)
        return rows

    def findings(self, ends: np.ndarray, ids: list[Any]) -> list[Finding]:
        """Return the findings, the most severe first. `ends` are the episodes' last rows."""
        found = []
        for fault in sorted(self.rows, key=lambda fault: SEVERITIES.index(fault.severity)):
            episodes = np.unique(ends.searchsorted(rows := self.of(fault)))
            own = [ids[position] for position in episodes.tolist()]
            found.append(Finding(fault, rows, episodes, [] if all(each is None for each in own) else own))
        return found


def true_ranges(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the stop of each range where `mask` is true."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return edges[::2], edges[1::2]


def consecutive_ranges(numbers: np.ndarray) -> np.ndarray:
    """Return the first and the last of each range of consecutive numbers, with shape (N, 2)."""
    breaks = np.flatnonzero(np.diff(numbers) > 1)
    return np.column_stack([numbers[np.r_[0, breaks + 1]], numbers[np.r_[breaks, -1]]])


def describe_numbers(numbers: np.ndarray, unit: str) -> str:
    """Describe numbers in words such as `row 7` or `5 rows (7, 10-13)`."""
    if len(numbers) == 1:
        return f"{unit} {numbers[0]}"
    spans = consecutive_ranges(numbers)
    named = [str(first) if first == last else f"{first}-{last}" for first, last in spans[:_PLACES_NAMED].tolist()]
    return f"{len(numbers):,} {unit}s ({', '.join(named)}{', ...' * (len(spans) > _PLACES_NAMED)})"


def as_overrides(repair: Repair) -> str:
    """Write a repair as overrides for `rlpipe train`, quoted for any shell."""
    words = []
    for option, value in repair.items():
        if isinstance(value, int):
            words.append(f"data.{option}={value}".lower())
        elif len(value) <= _LONGEST_REPAIR:
            words.append(f'"data.{option}=[{",".join(map(str, value))}]"')
        else:
            words.append(f"data.{option}=[the {len(value):,} numbers that --json gives]")
    return " ".join(words)
