"""Audit a source: stream its episodes once, and run every check on them."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe import schema
from rlpipe.analysis.audit import kinds
from rlpipe.analysis.audit.blocks import Block, merge_blocks
from rlpipe.analysis.audit.boundaries import check_boundaries
from rlpipe.analysis.audit.cameras import check_cameras
from rlpipe.analysis.audit.episodes import EpisodeChecker, EpisodeTable
from rlpipe.analysis.audit.findings import FaultLog, Finding, Repair
from rlpipe.analysis.audit.values import Bounds, Range, check_actions, check_constants, check_values
from rlpipe.data.sources import LoadOptions, Source, SourceLike
from rlpipe.data.validation import non_finite
from rlpipe.errors import DataError
from rlpipe.formats.roles import NeedsColumns
from rlpipe.progress import progress_bar
from rlpipe.schema import Key

_MOST_UNREADABLE = 20


@dataclass
class Audit:
    """The result of an audit."""

    name: str
    source: Source | None
    """None for a source in no known format."""
    table: EpisodeTable
    ranges: dict[Key, Range]
    findings: list[Finding]
    columns: Any = None
    """The source's columns by role, if its reader chose them."""

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.fault.severity == "error"]

    @property
    def has_cameras(self) -> bool:
        return any(schema.within(key, schema.IMAGES) for key in self.ranges)

    @property
    def repair(self) -> Repair:
        """Merge the repairs of all errors. Row numbers leave out the parts that cannot be read."""
        skips = self.source is not None and self.source.read_options.skipped and len(self.table.ends)
        merged: Repair = {"skip_damaged": True} if skips else {}
        for option, value in (item for finding in self.errors for item in finding.repair.items()):
            merged[option] = sorted({*merged.get(option, ()), *value}) if isinstance(value, list) else value
        return merged


def audit(
    given: SourceLike,
    *,
    format: str | None = None,
    time_limit: int | None = None,
    cameras: Sequence[str] | None = None,
    policy: str | None = None,
    columns: Mapping[str, Sequence[str]] | None = None,
    follow_links: bool = False,
    action_bounds: Bounds | None = None,
) -> Audit:
    """Audit a source. Anything that keeps it from loading becomes a finding; only a missing source raises."""
    options = LoadOptions(
        format=format,
        time_limit=time_limit,
        cameras=cameras,
        policy=policy,
        columns=columns,
        follow_links=follow_links,
        skip_damaged=True,
        non_finite=True,
    )
    scan, source, reasons = _Scan(), None, []
    with captured_warnings() as messages:
        try:
            source = Source(given, options)
        except DataError as error:
            if not (isinstance(given, str | os.PathLike) and Path(given).expanduser().exists()):
                raise
            reasons = [str(error)]
        else:
            for block in merge_blocks(scan.blocks(source)):
                check_boundaries(block, scan.faults)
                check_actions(block, action_bounds or _declared_bounds(source, scan.metadata, block), scan.faults)
            reasons = [*scan.stopped, *source.read_options.skipped]
    faults = scan.faults
    if len(reasons) > _MOST_UNREADABLE:
        reasons[_MOST_UNREADABLE:] = [f"{len(reasons) - _MOST_UNREADABLE:,} more parts cannot be read"]
    for reason in reasons:
        faults.note(kinds.UNREADABLE.about(reason=reason))
    for message in messages:
        if not any(reason in message for reason in reasons):
            faults.note(kinds.READER_WARNING.about(message=message))
    check_constants(scan.ranges, faults)
    table = scan.checker.close(source.time_limit if source else None, _recorded_limit(scan.metadata))
    found = faults.findings(table.ends, table.ids)
    return Audit(source.name if source else str(given), source, table, scan.ranges, found, scan.metadata.get("columns"))


class _Scan:
    def __init__(self) -> None:
        self.faults = FaultLog()
        self.checker = EpisodeChecker(self.faults)
        self.ranges: dict[Key, Range] = {}
        self.metadata: dict[str, Any] = {}
        self.stopped: list[str] = []

    def blocks(self, source: Source) -> Iterator[Block]:
        first = 0
        try:
            with progress_bar("Auditing", unit="row", unit_scale=True, delay=3) as bar:
                for episodes in source.stream():
                    faulty = dict(non_finite(episodes))
                    block = Block.of(episodes, first, faulty.values())
                    self.metadata = self.metadata or episodes.metadata
                    check_values(episodes, first, faulty, self.ranges, self.faults)
                    check_cameras(episodes, block, self.ranges, self.faults)
                    self.checker.add(episodes, block)
                    yield block
                    first += len(block)
                    bar.update(len(block))
            if not (first or source.read_options.skipped):
                raise source.nothing_read()
        except NeedsColumns as error:
            self.faults.note(kinds.NEEDS_COLUMNS.about(reason=str(error)))
        except DataError as error:
            self.stopped.append(str(error))


@contextlib.contextmanager
def captured_warnings() -> Iterator[list[str]]:
    """Collect the warnings that loading logs, and keep them out of the log."""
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


def _declared_bounds(source: Source, metadata: Mapping[str, Any], block: Block) -> Bounds | None:
    """Return the action bounds: -1 to 1 for a D4RL task, or those of Minari's recorded space."""
    if source.task and source.task.urls:
        return -1, 1
    with contextlib.suppress(KeyError, TypeError, ValueError):
        space = json.loads(metadata["action_space"])
        if space["type"] == "Discrete":
            return int(space["start"]), int(space["start"]) + int(space["n"]) - 1
        low, high = (np.array(space[side], float).reshape(block.actions.shape[1]) for side in ("low", "high"))
        return low, high
    return None


def _recorded_limit(metadata: Mapping[str, Any]) -> int | None:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return int(json.loads(metadata["env_spec"])["max_episode_steps"])
    return None
