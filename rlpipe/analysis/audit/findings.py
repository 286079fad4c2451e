"""The kinds of fault that the audit reports, and the rows where it has found each."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")
Repair = dict[str, Any]
"""Arguments of `rlpipe.load`."""

_PLACES_NAMED = 5
_LONGEST_REPAIR = 40


@dataclass(frozen=True)
class Fault:
    kind: str
    severity: Severity
    what: str
    effect: str
    remedy: str
    option: Literal["cut_at", "exclude_episodes", "timeout_at"] | None = None
    limit: int | None = None
    camera: str | None = None

    def about(self, **names: Any) -> "Fault":
        return replace(self, what=self.what.format(**names), limit=names.get("limit"), camera=names.get("camera"))

    def rated(self, severity: Severity) -> "Fault":
        return replace(self, severity=severity)


_WRONG_TARGET = "Values bootstrap from another episode, and windows and returns run across the two."

UNREADABLE = Fault(
    "unreadable",
    "error",
    "{reason}",
    "Loading stops there. The audit has not seen these rows, and does not count them.",
    "Fix it or get the file again. If other parts are whole, data.skip_damaged=true loads them",
)
READER_WARNING = Fault("reader_warning", "warning", "{message}", "Training would say the same.", "Check that you agree")
RESET = Fault(
    "unflagged_reset",
    "error",
    "The state jumps as in a reset, with no flag",
    _WRONG_TARGET,
    "End the episodes there",
    "cut_at",
)
JUMP = Fault(
    "unflagged_reset",
    "warning",
    "The state jumps with no flag, which may be a reset",
    f"If it is: {_WRONG_TARGET[0].lower()}{_WRONG_TARGET[1:]}",
    "Look at the traces (--html). If they show resets, end the episodes there",
    "cut_at",
)
BROKEN_CHAIN = Fault(
    "unflagged_reset",
    "warning",
    "An episode ends with no flag: the stored successor is not the following row",
    "rlpipe sets a timeout there. Tools that go by flags join the episodes.",
    "Nothing needs doing here. rlpipe.convert writes a copy with the flags",
)
NO_RESET = Fault(
    "flag_without_reset",
    "warning",
    "The state runs on across a {flag}, with no reset",
    "One episode counts as two, so its return is split. After a terminal, values also stop bootstrapping.",
    "If the recorder did not mean that, correct the flags, or leave these episodes out",
    "exclude_episodes",
)
FOREIGN_SUCCESSOR = Fault(
    "foreign_successor",
    "warning",
    "The stored successor belongs to another episode",
    "There, values bootstrap from a state that the action did not lead to.",
    "Forget these successors",
    "cut_at",
)
BLANK_SUCCESSOR = replace(FOREIGN_SUCCESSOR, what="The stored successor is all zeros")
FOREIGN_AFTER_TERMINAL = Fault(
    "foreign_successor",
    "warning",
    "A terminal row's stored successor belongs to another episode",
    "TD targets do not read it, but a model of the dynamics does.",
    "For such a model, forget these successors",
    "cut_at",
)
NO_DYNAMICS = Fault(
    "resets_unchecked",
    "info",
    "No state shows which row follows which",
    "The audit cannot see resets in these rows.",
    "Check the recorder's flags yourself",
)
TERMINAL_AT_LIMIT = Fault(
    "terminal_at_time_limit",
    "error",
    "Terminals stand at exactly {limit:,} steps, which looks like a time limit",
    "Values learn that the task ends there, though nothing in the state says so.",
    "Treat them as timeouts",
    "timeout_at",
)
OVERLONG = Fault(
    "overlong_episode",
    "warning",
    "An episode runs past the time limit of {limit:,} steps",
    f"If it hides a reset: {_WRONG_TARGET[0].lower()}{_WRONG_TARGET[1:]}",
    "If the recorder did reset at the limit, end the episodes there",
    "cut_at",
)
TERMINAL_RUN = Fault(
    "terminal_run",
    "warning",
    "Terminals stand on consecutive rows",
    "Each after the first is an episode of one step, which distorts lengths and returns.",
    "If the agent walks on after a terminal, as in AntMaze, name the task, or load a Recording with "
    "terminal_resets=False",
)
WALKS_ON = Fault(
    "terminal_run",
    "info",
    "Terminals stand on consecutive rows, where the agent walks on",
    "rlpipe keeps them in one episode, and each stops bootstrapping.",
    "Nothing needs doing",
)
CUT = Fault(
    "cut_episode",
    "warning",
    "The recording of an episode stops before the task ends or its time is up",
    "Its transitions are valid, but its return is too low for ranking episodes or conditioning on returns. "
    "The statistics here leave it out.",
    "For those methods, leave these episodes out",
    "exclude_episodes",
)
DUPLICATE = Fault(
    "duplicate_episode",
    "warning",
    "An episode repeats every state and action of an earlier one",
    "It is drawn more often than the others.",
    "Leave the copies out",
    "exclude_episodes",
)
FILLER = Fault(
    "filler_rows",
    "error",
    "Rows of zeros stand among the real ones",
    "They teach transitions that never happened, and shift the normaliser.",
    "Leave these episodes out",
    "exclude_episodes",
)
NON_FINITE = Fault(
    "non_finite",
    "error",
    "{name!r} holds NaN or infinite values",
    "One such row would make every weight NaN, so loading refuses the data.",
    "Leave these episodes out",
    "exclude_episodes",
)
CONSTANT = Fault(
    "constant_column",
    "info",
    "{name!r} never changes in {columns}",
    "A policy learns nothing of it, and may act oddly if it moves in use.",
    "If it should move, check the sensor or the recorder",
)
OUT_OF_BOUNDS = Fault(
    "action_out_of_bounds",
    "warning",
    "Actions lie outside {bounds}",
    "A bounded policy cannot imitate them, and the environment probably clipped them.",
    "If the bounds are wider, give action.low and action.high. Otherwise leave these episodes out",
    "exclude_episodes",
)
FROZEN = Fault(
    "frozen_frames",
    "warning",
    "Camera {camera!r} repeats one picture while the state moves",
    "A policy learns to act on a stale picture, or to ignore the camera.",
    "Unless the motion is out of its view, drop the camera (data.cameras), or leave these episodes out",
    "exclude_episodes",
)
BLACK = Fault(
    "black_frames",
    "warning",
    "Camera {camera!r} shows black",
    "A policy learns to act without seeing.",
    "Drop the camera (data.cameras), or leave these episodes out",
    "exclude_episodes",
)
MISSING = Fault(
    "missing_frames",
    "error",
    "Camera {camera!r} cannot be read from a missing frame on ({reason})",
    "Loading with this camera is refused.",
    "Drop the camera (data.cameras), or leave these episodes out",
    "exclude_episodes",
)


@dataclass(frozen=True)
class Finding:
    fault: Fault
    rows: np.ndarray
    """Empty for a fault that belongs to no particular rows."""
    episodes: np.ndarray

    @property
    def where(self) -> str:
        if not len(self.rows):
            return ""
        return f"{describe_numbers(self.rows, 'row')}, in {describe_numbers(self.episodes, 'episode')}"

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

    def findings(self, ends: np.ndarray) -> list[Finding]:
        """Return the findings, the most severe first. `ends` are the episodes' last rows."""
        return [
            Finding(fault, rows := self.of(fault), np.unique(ends.searchsorted(rows)))
            for fault in sorted(self.rows, key=lambda fault: SEVERITIES.index(fault.severity))
        ]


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
