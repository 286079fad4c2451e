"""What a reader is asked for, and what it does about damage."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats._limits import Allowance, NoMemory

log = logging.getLogger(__name__)

Part = TypeVar("Part")
Result = TypeVar("Result")

_MOST_WARNINGS = 20


class NoSteps(DataError):
    def __init__(self, source: object) -> None:
        super().__init__(f"{source}: the episode has no steps")

    def __reduce__(self) -> tuple[Any, ...]:
        return DataError, self.args


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    cameras: Sequence[str] | None = None
    """Those that will be kept, or None for all. A reader may pass over the others."""
    policy: str | None = None
    """In a log of several policies, the one to keep."""
    parts: Sequence[Any] | None = None
    """Some of what the reader's `parts` lists, in its order. None for all."""
    streaming: bool = False
    """Small recordings are better than few."""
    non_finite: bool = False
    """Hand over NaN and infinite values, for the audit to find. Otherwise a reader may refuse the part that has one."""
    skip_damaged: bool = False
    skipped: dict[str, None] = field(default_factory=dict)
    """Why each part was skipped. Copies of a request share it, so reading twice reports once."""
    said: set[str] = field(default_factory=set)
    allowance: Allowance = field(default_factory=lambda: Allowance(Path()))
    """Admits each file and each size. `OpenedPath` opens a new one for every reading."""

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Enclose the reading of one line, episode or file, which may be skipped if it is damaged."""
        try:
            yield
        except DataError as error:
            if isinstance(error, NoMemory) or not (self.skip_damaged or (self.parts and isinstance(error, NoSteps))):
                raise
            self.skipped[str(error)] = None
            if len(self.skipped) <= _MOST_WARNINGS:
                self.say(logging.WARNING, f"Skipping {error}")

    def each(self, parts: Iterable[Part], read: Callable[[Part], Result]) -> Iterator[Result]:
        for part in parts:
            with self.guard():
                yield read(part)

    def in_groups(self, parts: Iterable[Part], size: int, read: Callable[[list[Part]], Result]) -> Iterator[Result]:
        """Read many small parts together, and one by one where that fails, so that the damaged one is named."""
        remaining = iter(parts)
        while group := list(islice(remaining, size)):
            try:
                together = read(group)
            except DataError:
                yield from self.each(([part] for part in group), read)
            else:
                yield together

    def require_finite(self, values: np.ndarray, name: str) -> None:
        """For a part that will be joined with others, after which it could be neither named nor skipped."""
        if not self.non_finite and values.dtype.kind == "f" and not np.isfinite(values).all():
            raise DataError(f"{name} has NaN or infinite values")

    def say(self, level: int, message: str) -> None:
        """Log a message once, however many episodes give cause for it."""
        if message not in self.said:
            self.said.add(message)
            log.log(level, "%s", message)
