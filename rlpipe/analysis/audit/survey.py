"""Read a source once, piece by piece, and hand each piece to the checks."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe import schema
from rlpipe.analysis.audit import findings
from rlpipe.analysis.audit.boundaries import check_boundaries
from rlpipe.analysis.audit.cameras import check_cameras
from rlpipe.analysis.audit.episodes import Bookkeeper, Ledger
from rlpipe.analysis.audit.findings import Finding, Marks, Repair
from rlpipe.analysis.audit.values import Bounds, Range, check_actions, check_constants, check_values
from rlpipe.analysis.audit.walks import Walk, gathered
from rlpipe.data.sources import LoadOptions, Source, SourceLike
from rlpipe.data.validation import non_finite
from rlpipe.errors import DataError
from rlpipe.progress import progress_bar
from rlpipe.schema import Key

_MOST_UNREADABLE = 20


@dataclass
class Audit:
    source: str
    origin: Source | None
    """None for a source in no known format."""
    ledger: Ledger
    ranges: dict[Key, Range]
    findings: list[Finding]

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.fault.severity == "error"]

    @property
    def has_cameras(self) -> bool:
        return any(schema.within(key, schema.IMAGES) for key in self.ranges)

    @property
    def repair(self) -> Repair:
        """The errors' repairs in one. Rows are numbered without the parts that cannot be read."""
        skips = self.origin is not None and self.origin.request.skipped and len(self.ledger.ends)
        merged: Repair = {"skip_damaged": True} if skips else {}
        for option, value in (item for finding in self.errors for item in finding.repair.items()):
            merged[option] = sorted({*merged.get(option, ()), *value}) if isinstance(value, list) else value
        return merged


def audit(
    source: SourceLike,
    *,
    time_limit: int | None = None,
    cameras: Sequence[str] | None = None,
    policy: str | None = None,
    action_bounds: Bounds | None = None,
) -> Audit:
    """Whatever keeps the data from loading becomes a finding. Only a source that is not there raises."""
    options = LoadOptions(time_limit=time_limit, cameras=cameras, policy=policy, skip_damaged=True, non_finite=True)
    survey, origin, reasons = _Survey(), None, []
    with readers_warnings() as messages:
        try:
            origin = Source(source, options)
        except DataError as error:
            if not (isinstance(source, str | os.PathLike) and Path(source).expanduser().exists()):
                raise
            reasons = [str(error)]
        else:
            for walk in gathered(survey.walks(origin)):
                check_boundaries(walk, survey.marks)
                check_actions(walk, action_bounds or _declared_bounds(origin, survey.metadata, walk), survey.marks)
            reasons = [*survey.stopped, *origin.request.skipped]
    marks = survey.marks
    if len(reasons) > _MOST_UNREADABLE:
        reasons[_MOST_UNREADABLE:] = [f"{len(reasons) - _MOST_UNREADABLE:,} more parts cannot be read"]
    for reason in reasons:
        marks.note(findings.UNREADABLE.about(reason=reason))
    for message in messages:
        if not any(reason in message for reason in reasons):
            marks.note(findings.READER_WARNING.about(message=message))
    check_constants(survey.ranges, marks)
    ledger = survey.bookkeeper.close(origin.time_limit if origin else None, _recorded_limit(survey.metadata))
    return Audit(origin.name if origin else str(source), origin, ledger, survey.ranges, marks.findings(ledger.ends))


@dataclass
class _Survey:
    marks: Marks = field(default_factory=Marks)
    ranges: dict[Key, Range] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    stopped: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.bookkeeper = Bookkeeper(self.marks)

    def walks(self, origin: Source) -> Iterator[Walk]:
        first = 0
        try:
            with progress_bar("Auditing", unit="row", unit_scale=True, delay=3) as bar:
                for piece in origin.stream():
                    faulty = dict(non_finite(piece))
                    walk = Walk.of(piece, first, faulty.values())
                    self.metadata = self.metadata or piece.metadata
                    check_values(piece, first, faulty, self.ranges, self.marks)
                    check_cameras(piece, walk, self.ranges, self.marks)
                    self.bookkeeper.add(piece, walk)
                    yield walk
                    first += len(walk)
                    bar.update(len(walk))
            if not (first or origin.request.skipped):
                raise origin.nothing_read()
        except DataError as error:
            self.stopped.append(str(error))


@contextlib.contextmanager
def readers_warnings() -> Iterator[list[str]]:
    """Collect what loading would log."""
    messages: list[str] = []

    class Keep(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            messages.append(record.getMessage())

    logger, handler = logging.getLogger("rlpipe.formats"), Keep(logging.WARNING)
    logger.addHandler(handler)
    propagate, logger.propagate = logger.propagate, False
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagate


def _declared_bounds(origin: Source, metadata: Mapping[str, Any], walk: Walk) -> Bounds | None:
    """Every D4RL task acts between -1 and 1, and Minari records its space."""
    if origin.task and origin.task.urls:
        return -1, 1
    with contextlib.suppress(KeyError, TypeError, ValueError):
        space = json.loads(metadata["action_space"])
        if space["type"] == "Discrete":
            return int(space["start"]), int(space["start"]) + int(space["n"]) - 1
        low, high = (np.array(space[side], float).reshape(walk.actions.shape[1]) for side in ("low", "high"))
        return low, high
    return None


def _recorded_limit(metadata: Mapping[str, Any]) -> int | None:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return int(json.loads(metadata["env_spec"])["max_episode_steps"])
    return None
