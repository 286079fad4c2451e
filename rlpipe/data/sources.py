"""Read what a user names into checked episodes: all at once, as a stream, or some files at a time."""

import copy
import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe import schema
from rlpipe.data.episodes import DonesRule, marks_time_limits, settle
from rlpipe.data.joining import Layout, join
from rlpipe.data.repairs import Repairs
from rlpipe.data.validation import require_finite
from rlpipe.errors import DataError, unknown_name
from rlpipe.formats import Dataset, ReadOptions
from rlpipe.formats.flat import parse
from rlpipe.formats.io.errors import listing
from rlpipe.images import ImageSize
from rlpipe.schema import Episodes, Recording
from rlpipe.tasks import TASKS, Task, locate, locate_source, task_of_file

SourceLike = str | os.PathLike[str] | Mapping[str, Any] | Recording
Part = tuple[int, Any]
"""A file or an episode that can be read alone, after the number of its source."""

FORMAT_OPTIONS = ("policy",)
"""The `LoadOptions` that only some formats take. A reader lists its own in `OPTIONS`."""


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Repairs):
    """The options of `rlpipe.load` that decide which rows are read."""

    use_timeout_as_done: bool = True
    time_limit: int | None = None
    cameras: Sequence[str] | None = None
    image_size: ImageSize = None
    fps: float | None = None
    policy: str | None = None
    skip_damaged: bool = False
    non_finite: bool = False
    """Let NaN and infinite values through, for the audit."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.cameras, str):
            raise ValueError(f"cameras must be a list of names, such as [{self.cameras!r}]")
        if (size := self.image_size) is not None:
            sides = size if isinstance(size, Sequence) else (size, size)
            if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
                raise ValueError(f"image_size must be a positive whole number or two, not {size!r}")
        if self.fps is not None and not 0 < self.fps < math.inf:
            raise ValueError(f"fps must be positive, not {self.fps}")
        if self.time_limit is not None and self.time_limit < 1:
            raise ValueError(f"time_limit must be at least 1, not {self.time_limit}")


class Source:
    """One source. Its task is the given one, or the one that its name or its file's name tells."""

    def __init__(self, source: SourceLike, options: LoadOptions, task: Task | None = None) -> None:
        self.options = options
        self.request = ReadOptions(
            cameras=options.cameras,
            format_options={name: value for name in FORMAT_OPTIONS if (value := getattr(options, name)) is not None},
            skip_damaged=options.skip_damaged,
            non_finite=options.non_finite or options.by_number,  # the repairs count them, and then refuse what is left
        )
        self.content: Recording | Dataset
        # Copies, because the table would otherwise share the caller's arrays.
        if isinstance(source, Recording | Mapping):
            self.content = copy.deepcopy(source if isinstance(source, Recording) else parse(source, "the given arrays"))
            self.name, self.path, self.task = self.content.source, None, task
        else:
            named = TASKS.get(source) if isinstance(source, str) else None
            self.path = locate(named) if named else _path_of(source)
            self.content = Dataset(self.path)
            self.name, self.task = str(self.path), task or named or task_of_file(self.path.name)
        by_task = self.task.step_limit if self.task and self.task.recorded_with_limit else None
        self.time_limit = options.time_limit or by_task
        self.rule: DonesRule | None = None

    def parts(self) -> list[Any]:
        return self.content.parts(self.request) if isinstance(self.content, Dataset) else [None]

    def recordings(self, **changes: Any) -> Iterator[Recording]:
        """Yield the recordings as the reader gives them. `changes` replace some of its `ReadOptions`."""
        if isinstance(self.content, Recording):
            return iter([self.content])
        if self.task and not self.task.terminal_resets:
            changes["streaming"] = False  # a reader would cut the rows at terminals
        return self.content.read(replace(self.request, **changes))

    def episodes(self, parts: Sequence[Any] | None = None) -> list[Episodes]:
        pieces = list(self._settled(self.recordings(parts=parts)))
        return list(self._decided(pieces, whole=None if parts else pieces))

    def stream(self) -> Iterator[Episodes]:
        pieces = self._decided(self._settled(self.recordings(streaming=True)), whole=None)
        return self.options.repaired(pieces, self.name)

    def warn(self, message: str) -> None:
        self.request.say(logging.WARNING, message)

    def report_skipped(self) -> None:
        if count := len(self.request.skipped):
            self.warn(f"{self.name}: skipped {count:,} damaged or empty {'part' if count == 1 else 'parts'}")

    def nothing_read(self) -> DataError:
        skipped = f" that is whole. Skipped: {listing(list(self.request.skipped), 3)}" * bool(self.request.skipped)
        return DataError(f"{self.name} holds no episode{skipped}")

    def _settled(self, recordings: Iterable[Recording]) -> Iterator[Episodes]:
        layout = None
        for recording in recordings:
            recording = replace(
                recording,
                terminal_resets=recording.terminal_resets and (self.task is None or self.task.terminal_resets),
                metadata=recording.metadata | {"fps": self.options.fps} if self.options.fps else recording.metadata,
            )
            with self.request.guard():
                piece = settle(recording, time_limit=self.time_limit, cameras=self.options.cameras)
                if not self.request.non_finite:
                    require_finite(piece)
                (layout := layout or Layout(piece)).require(piece)
                if not marks_time_limits(recording):
                    self._tell_of_time_limits(recording)
                yield piece

    def _tell_of_time_limits(self, recording: Recording) -> None:
        if self.time_limit is not None:
            cut = f"its episodes are cut at the time limit of {self.time_limit} steps"
            self.request.say(logging.INFO, f"{self.name} has no timeouts, so {cut}")
        elif recording.dones is None and (self.task is None or not self.task.terminal_resets):
            self.warn(
                f"{self.name} has neither timeouts nor successors, so no episode ends at a time limit. If there was "
                "one, give it as time_limit (data.time_limit in training)."
            )

    def _decided(self, pieces: Iterable[Episodes], whole: Iterable[Episodes] | None) -> Iterator[Episodes]:
        """Split `dones` into terminals and timeouts. That needs all lengths, so without `whole` it reads again."""
        for piece in pieces:
            if piece.undecided is not None:
                if self.rule is None:
                    self.rule = DonesRule.of(whole or self._settled(self.recordings(streaming=True)), self.time_limit)
                    if self.rule.explanation:
                        message = f"{self.name} has 'dones' alone, which may be terminals or timeouts. "
                        level = logging.INFO if self.time_limit else logging.WARNING
                        self.request.say(level, message + self.rule.explanation)
                self.rule.apply(piece)
            yield piece


class Sources:
    """A source, or a list of them to join."""

    def __init__(
        self, sources: SourceLike | Sequence[SourceLike], options: LoadOptions, task: Task | None = None
    ) -> None:
        listed: Sequence[Any] = sources if isinstance(sources, list | tuple) else [sources]
        if not listed:
            raise DataError("the list of sources is empty")
        self.each = [Source(source, options, task) for source in listed]
        self.options = options
        self.name = listing([source.name for source in self.each], 3)

    def parts(self) -> list[Part]:
        return [(number, part) for number, source in enumerate(self.each) for part in source.parts()]

    def episodes(self) -> Episodes:
        """Read, join and repair all sources."""
        found = {number: source.episodes() for number, source in enumerate(self.each)}
        for number, source in enumerate(self.each):
            if not found[number]:
                raise source.nothing_read()
            source.report_skipped()
        return self._joined(found)

    def episodes_of(self, parts: Sequence[Part]) -> Episodes | None:
        """Read some of `parts()`, in its order. None if they hold no row."""
        found = {
            number: pieces
            for number, group in groupby(parts, lambda part: part[0])
            if (pieces := self.each[number].episodes([part for _, part in group]))
        }
        return self._joined(found) if found else None

    def _joined(self, found: dict[int, list[Episodes]]) -> Episodes:
        warn = self.each[0].warn
        joined = {number: join(found.pop(number), self.each[number].name, warn) for number in list(found)}
        pieces = list(joined.values())
        if len(self.each) > 1:
            for number, piece in joined.items():
                Layout(pieces[0]).require(piece)
                piece.columns[schema.INFO, "source"] = np.full(len(piece), number)
                if schema.INFO in piece.columns:
                    piece.columns[schema.INFO, "infos"] = piece.columns.pop(schema.INFO)
            if len(rates := {piece.metadata["fps"] for piece in pieces if piece.metadata.get("fps")}) > 1:
                warn(f"{self.name} differ in their frame rates: {sorted(rates)}")
        episodes = join(pieces, self.name, warn)
        if len(self.each) > 1:
            episodes.metadata = _shared_scalars([piece.metadata for piece in pieces])
            episodes.metadata["sources"] = [piece.metadata for piece in pieces]
        (episodes,) = self.options.repaired([episodes], self.name)
        if skipped := [reason for source in self.each for reason in source.request.skipped]:
            episodes.metadata = episodes.metadata | {"skipped": skipped}
        return episodes


def _path_of(source: str | os.PathLike[str]) -> Path:
    path = locate_source(source)
    if isinstance(source, str) and source == path.stem and not path.exists():
        raise DataError(f"no such file, and {unknown_name('task', source, TASKS)}")
    return path


def _shared_scalars(metadata: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    def agree(name: str, value: Any) -> bool:
        return all(isinstance(each.get(name), str | int | float) and each[name] == value for each in metadata)

    return {name: value for name, value in metadata[0].items() if agree(name, value)}
