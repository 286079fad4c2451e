"""The interface of a reader. A reader is a module in `rlpipe.formats`, and is found without being registered.

It must have:
    TITLE: The format, as messages name it.
    matches(path): Tell from the content whether a file or folder is in this format.
    read(path, options): Yield a `Recording` of whole episodes, or several.

It may have:
    RANK: A `Rank`. Of the readers that match, the highest wins.
    OPTIONS: The names of the `LoadOptions` that only this format takes. `read` and `parts` get them as keywords.
    parts(path, options): List the files or episodes that can be read alone.
    root_of(path): Return the data set's folder, if `read` opens files beside the file that the user named.
    export(target, pieces, note): Write `Episodes` in this format.

Files that a reader opens through `rlpipe.formats.io` are checked against the limits, and must lie in the data set.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats.io.limits import NoMemory

log = logging.getLogger(__name__)

Part = TypeVar("Part")
Result = TypeVar("Result")

_MOST_WARNINGS = 20

READER_VERSION = 2
"""Goes up with each correction that changes a source's rows. A run records it, and resumes with the same rows.

Version 1 ignores a column of episode ids, takes RLlib's `1.0` for a continuous action, and chooses a robot's columns
and cameras by fewer names. Where its rows were plainly wrong, a reader gives the right ones, and calls `corrected`.
"""


class Rank(IntEnum):
    FALLBACK = 0
    """Takes any file of a container, such as HDF5, that the others leave."""
    NORMAL = 1
    VARIANT = 2
    """Takes a special case of what a normal reader would take."""


class NoSteps(DataError):
    """An episode is empty. It is skipped when a source is read in parts."""

    def __init__(self, source: object) -> None:
        super().__init__(f"{source}: the episode has no steps")

    def __reduce__(self) -> tuple[Any, ...]:
        return DataError, self.args


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What a reader is asked for, with helpers that skip damaged parts if the user allows it."""

    cameras: Sequence[str] | None = None
    """The cameras that will be kept, or None for all. A reader may pass over the others."""
    format_options: Mapping[str, Any] = field(default_factory=dict)
    """The options that the user gave and only some formats take."""
    parts: Sequence[Any] | None = None
    """Some of what the reader's `parts` lists, in its order. None for all."""
    streaming: bool = False
    """Yield many small recordings, so that little is in memory at a time."""
    in_glob: bool = False
    """The file is one of a glob's matches, so it may be a single episode, like a file in a folder."""
    non_finite: bool = False
    """Hand over NaN and infinite values, for the audit to find. Otherwise a reader may refuse the part that has one."""
    fps: float | None = None
    """The frame rate that the user gave in place of the source's."""
    reader_version: int = READER_VERSION
    follow_links: bool = False
    skip_damaged: bool = False
    skipped: dict[str, None] = field(default_factory=dict)
    """Why each part was skipped. Copies of the options share it, so reading twice reports once."""
    said: set[str] = field(default_factory=set)
    corrections: set[str] = field(default_factory=set)
    """How the rows differ from those that the release with this `reader_version` gave."""
    known: dict[Any, Any] = field(default_factory=dict)
    """What a reader has worked out about a whole source, so that it reads all parts of it alike."""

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
        """Read the parts one by one, each inside `guard`."""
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
        """Refuse NaN and infinite values in a part now: once joined, it could be neither named nor skipped."""
        if not self.non_finite and values.dtype.kind == "f" and not np.isfinite(values).all():
            raise DataError(f"{name} has NaN or infinite values")

    def say(self, level: int, message: str) -> None:
        """Log a message once, however many episodes give cause for it."""
        if message not in self.said:
            self.said.add(message)
            log.log(level, "%s", message)

    def say_of(self, level: int, source: object, text: str, *, topic: str | None = None) -> None:
        """Log a text, or any on its `topic`, for the first source alone. A glob may match a file for each episode."""
        if (topic or text) not in self.said:
            self.said.add(topic or text)
            self.say(level, f"{source}: {text}")

    def corrected(self, change: str) -> None:
        """Note that version 1 gave other rows, so that a run from then resumes with a warning instead of an error."""
        if self.reader_version == 1:
            self.corrections.add(change)
