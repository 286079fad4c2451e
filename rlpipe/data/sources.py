"""Read what a user names into checked episodes: all at once, as a stream, or some files at a time."""

import copy
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe import hub, schema
from rlpipe.data import mixing, texts
from rlpipe.data.episodes import DonesRule, marks_time_limits, split_episodes
from rlpipe.data.globs import expanded, is_glob
from rlpipe.data.joining import Layout, join
from rlpipe.data.options import LoadOptions
from rlpipe.data.tables import TableSource, with_tables
from rlpipe.data.validation import require_finite
from rlpipe.errors import DataError, unknown_name
from rlpipe.formats import Dataset, ReadOptions
from rlpipe.formats.flat import parse
from rlpipe.formats.io.errors import listing
from rlpipe.images import AnyOf, choose_cameras
from rlpipe.schema import Episodes, Recording, Share
from rlpipe.tasks import TASKS, Task, locate_source, named_task, task_of_file

SourceLike = str | os.PathLike[str] | Mapping[str, Any] | Recording
Part = tuple[int, Any]
"""The number of a source, and a file or an episode in it that can be read alone."""


class Source:
    """Reads one source. Unless a `task` is given, it is looked up by the source's name or its file's name.

    A glob's `members` are the sources that it matches. They can only be streamed, and `Sources` loads them.
    """

    def __init__(
        self, source: SourceLike, options: LoadOptions, task: Task | None = None, *, in_glob: bool = False
    ) -> None:
        self.options = options
        self.read_options = ReadOptions(
            cameras=options.cameras,
            format_options=options.format_options,
            fps=options.fps,
            reader_version=options.reader_version,
            follow_links=options.follow_links,
            in_glob=in_glob or is_glob(source),
            skip_damaged=options.skip_damaged,
            non_finite=options.non_finite or options.by_number,  # the repairs count them, and then refuse what is left
        )
        self.content: Recording | Dataset
        self.members: list[Source] = []
        self.path: Path | None = None
        self.pin: tuple[str, str] | None = None
        """For data from the hub: its name as it was given, and the revision that was read."""
        self.task: Task | None = task
        (source,) = with_tables([source], options)
        if isinstance(source, TableSource):
            self.content, self.name = source, source.name
        elif isinstance(source, Recording | Mapping):
            given = source if isinstance(source, Recording) else parse(source, "the given arrays", self.read_options)
            self.content, self.name = copy.deepcopy(given), given.source  # the table must not share the caller's arrays
        elif is_glob(source):
            self.members = [Source(path, options, task) for path in expanded(source)]
            self.content, self.name, self.task = self.members[0].content, os.fspath(source), self.members[0].task
            for member in self.members:
                member.read_options = self.read_options
        else:
            self.path, self.pin = _located(source, options)
            self.content = Dataset(self.path, options.format, follow_links=options.follow_links)
            self.name, self.task = str(self.path), task or named_task(source) or task_of_file(self.path.name)
        by_task = self.task.step_limit if self.task and self.task.recorded_with_limit else None
        self.time_limit = options.time_limit or by_task
        self.rule: DonesRule | None = None
        self.task_ids = mixing.TaskIds()
        self.uses_time_limit = isinstance(source, Recording)  # it may have been cut by it already
        self.warnings: dict[str, str] = {}
        """The warnings about its values so far, by topic."""

    def parts(self) -> list[Any]:
        if isinstance(self.content, Dataset) and not self.members:
            return self.content.parts(self.read_options)
        return [None]

    def recordings(self, **changes: Any) -> Iterator[Recording]:
        """Yield the recordings as the reader gives them. `changes` replace some of its `ReadOptions`."""
        if self.members:
            return chain.from_iterable(member.recordings(**changes) for member in self.members)
        if isinstance(self.content, Recording):
            return iter([self.content])
        if self.task and not self.task.terminal_resets:
            changes["streaming"] = False  # a reader would cut the rows at terminals
        return self.content.read(replace(self.read_options, **changes))

    def episodes(self, parts: Sequence[Any] | None = None) -> list[Episodes]:
        pieces = list(self._split(self.recordings(parts=parts)))
        return list(self._with_dones_rule(pieces, whole=None if parts else pieces))

    def stream(self) -> Iterator[Episodes]:
        """Yield the repaired episodes, a few at a time."""
        _warn_of_ignored_options(self.members or [self])
        return texts.streamed(self.options.repaired(self._unrepaired(), self.name))

    def warn(self, message: str) -> None:
        self.read_options.say(logging.WARNING, message)

    def _warn_once(self, topic: str, message: str) -> None:
        self.warn(f"{self.name}: {self.warnings.setdefault(topic, message)}")

    def report_skipped(self) -> None:
        if count := len(self.read_options.skipped):
            self.warn(f"{self.name}: skipped {count:,} damaged or empty {'part' if count == 1 else 'parts'}")

    def nothing_read(self) -> DataError:
        reasons = list(self.read_options.skipped)
        skipped = f" that is whole. Skipped: {listing(reasons, 3)}" if reasons else ""
        return DataError(f"{self.name} holds no episode{skipped}")

    def _unrepaired(self) -> Iterator[Episodes]:
        layout = None
        for source in self.members or [self]:
            for piece in source._with_dones_rule(source._split(source.recordings(streaming=True)), whole=None):
                (layout := layout or Layout(piece)).require(piece)
                yield piece

    def _split(self, recordings: Iterable[Recording]) -> Iterator[Episodes]:
        layout, given = None, {"fps": self.options.fps, "revision": self.path and hub.commit_of(self.path)}
        for recording in recordings:
            if self.task and self.task.relabel:
                recording = self.task.relabel(self.task, recording)
            recording = replace(
                recording,
                terminal_resets=recording.terminal_resets and (self.task is None or self.task.terminal_resets),
                metadata=recording.metadata | {name: value for name, value in given.items() if value},
            )
            with self.read_options.guard():
                piece = split_episodes(
                    recording, time_limit=self.time_limit, cameras=self.options.cameras, warn=self._warn_once
                )
                if not self.read_options.non_finite:
                    require_finite(piece)
                (layout := layout or Layout(piece)).require(piece)
                texts.take_texts(piece)
                self.uses_time_limit |= recording.dones is not None or not marks_time_limits(recording)
                if not marks_time_limits(recording):
                    self._tell_of_time_limits(recording)
                yield piece

    def _tell_of_time_limits(self, recording: Recording) -> None:
        if self.time_limit is not None:
            cut = f"its episodes are cut at the time limit of {self.time_limit} steps"
            self.read_options.say(logging.INFO, f"{self.name} has no timeouts, so {cut}")
        elif (
            recording.dones is None
            and not np.all(recording.terminals)
            and not (self.task and self.task.terminal_resets)
        ):
            self.warn(
                f"{self.name} has neither timeouts nor successors, so no episode ends at a time limit. If there was "
                "one, give it as time_limit (data.time_limit in training)."
            )

    def _with_dones_rule(self, pieces: Iterable[Episodes], whole: Iterable[Episodes] | None) -> Iterator[Episodes]:
        """Split `dones` into terminals and timeouts. That needs all lengths, so without `whole` it reads again."""
        for piece in pieces:
            if piece.undecided is not None:
                if self.rule is None:
                    self.rule = DonesRule.of(whole or self._split(self.recordings(streaming=True)), self.time_limit)
                    if self.rule.explanation:
                        message = f"{self.name} has 'dones' alone, which may be terminals or timeouts. "
                        level = logging.INFO if self.time_limit else logging.WARNING
                        self.read_options.say(level, message + self.rule.explanation)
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
        listed = with_tables(listed, options)
        if options.weights is not None and len(options.weights) != len(listed):
            raise DataError(
                f"weights (data.weights) needs one number for each source in the list, but has {len(options.weights)} "
                f"for {len(listed)}. A glob counts as one source"
            )
        matches = list(map(expanded, listed))
        several = sum(map(len, matches)) > 1
        own = replace(options, cameras=AnyOf(options.cameras)) if several and options.cameras else options
        self.groups = [
            [Source(each, own, task, in_glob=is_glob(source)) for each in found]
            for source, found in zip(listed, matches, strict=True)
        ]
        """What each entry of the list stands for: one source, or a glob's matches."""
        self.each = list(chain.from_iterable(self.groups))
        self.layout: Layout | None = None
        self.task_ids = mixing.TaskIds()
        self.renumbers = options.reader_version > 1  # an older run resumes with the task ids that it had
        self.options = options
        self.name = listing([source.name for source in self.each], 3)
        said, self.corrections = self.each[0].read_options.said, self.each[0].read_options.corrections
        for source in self.each:
            source.read_options = replace(source.read_options, said=said, corrections=self.corrections)
        _warn_of_ignored_options(self.each)

    def parts(self) -> list[Part]:
        return [(number, part) for number, source in enumerate(self.each) for part in source.parts()]

    def episodes(self) -> Episodes:
        """Read, join and repair all sources."""
        found = {number: source.episodes() for number, source in enumerate(self.each)}
        for number, source in enumerate(self.each):
            if not found[number]:
                raise source.nothing_read()
            source.report_skipped()
        episodes = self._joined(found, whole=True)
        if pyarrow := sys.modules.get("pyarrow"):  # its allocator would keep what the readers have freed
            pyarrow.default_memory_pool().release_unused()
        if self.options.time_limit and not any(source.uses_time_limit for source in self.each):
            self.each[0].warn(f"time_limit is ignored, because {self.name} marks its own episode ends")
        has_frames = any(schema.within(key, schema.IMAGES) for key in episodes.observations)
        if self.options.image_size is not None and self.options.cameras is None and not has_frames:
            self.each[0].warn(f"image_size is ignored, because {self.name} has no cameras")
        return episodes

    def episodes_of(self, parts: Sequence[Part]) -> Episodes | None:
        """Read some of `parts()`, in its order. None if they hold no row."""
        found = {
            number: pieces
            for number, group in groupby(parts, lambda part: part[0])
            if (pieces := self.each[number].episodes([part for _, part in group]))
        }
        return self._joined(found, whole=False) if found else None

    def _joined(self, found: dict[int, list[Episodes]], *, whole: bool) -> Episodes:
        warn, several = self.each[0].warn, len(self.each) > 1
        joined = {number: self._source_joined(number, found.pop(number)) for number in list(found)}
        pieces = list(joined.values())
        for piece in pieces if whole else ():
            texts.take_written_texts(piece)
        tasks = self._reconcile(joined, whole=whole) if several else {}
        (episodes,) = self.options.repaired([join(pieces, self.name, warn)], self.name, whole=whole)
        if several:
            each = [_metadata_of(episodes, number, piece) for number, piece in joined.items()]
            episodes.metadata = mixing.joined_metadata(each) | tasks
            episodes.shares = self._shares(episodes.columns[schema.SOURCE])
        episodes.metadata = texts.with_texts(episodes.metadata, episodes.texts)
        if skipped := [reason for source in self.each for reason in source.read_options.skipped]:
            episodes.metadata = episodes.metadata | {"skipped": skipped}
        return episodes

    def _source_joined(self, number: int, pieces: list[Episodes]) -> Episodes:
        source = self.each[number]
        tasks = source.task_ids.renumber(pieces, [number] * len(pieces)) if self.renumbers else {}
        episodes = join(pieces, source.name, self.each[0].warn)
        return replace(episodes, metadata=episodes.metadata | tasks)

    def _reconcile(self, sources: dict[int, Episodes], *, whole: bool) -> dict[str, Any]:
        """Bring the sources' rows to one layout and one numbering of tasks. Return the metadata of those tasks."""
        pieces, warn = list(sources.values()), self.each[0].warn
        if whole:  # a shard cannot know what the others have
            mixing.fill_in_cameras(pieces, warn)
        if self.options.weights or mixing.rewards_are_guessed(pieces):  # otherwise the sources must agree
            mixing.drop_partial_rewards(pieces, warn)
        cameras = [key[-1] for key in pieces[0].observations if schema.within(key, schema.IMAGES)]
        choose_cameras(cameras, self.options.cameras, self.name)
        self.layout = self.layout or Layout(pieces[0])
        for number, piece in sources.items():
            mixing.require_same_cameras(piece, self.layout)
            self.layout.require(piece)
            piece.columns[schema.SOURCE] = np.full(len(piece), number)
            if schema.INFO in piece.columns:
                piece.columns[schema.INFO, "infos"] = piece.columns.pop(schema.INFO)
        mixing.warn_of_differences(pieces, self.name, warn)
        return self.task_ids.renumber(pieces, list(sources)) if self.renumbers else {}

    def _shares(self, numbers: np.ndarray) -> list[Share]:
        """Return the listed sources' weights and rows, given each row's place in `each`."""
        if self.options.weights is None:
            return []
        ends = numbers.searchsorted(np.cumsum([len(group) for group in self.groups])).tolist()
        names = [listing([source.name for source in group], 3) for group in self.groups]
        return list(map(Share, names, map(float, self.options.weights), ends))


def _warn_of_ignored_options(sources: Sequence[Source]) -> None:
    first, readers = sources[0], [source.content.reader for source in sources if isinstance(source.content, Dataset)]
    taken = {name for reader in readers for name in getattr(reader, "OPTIONS", ())}
    for name in first.options.format_options.keys() - taken:
        first.warn(f"{name} (data.{name} in training) is ignored, because {first.name} has no {name} to choose")
    if first.options.format and not readers and not os.path.lexists(first.name):  # rows from a file keep its name
        first.warn("format is ignored, because the data is given in memory")


def _metadata_of(joined: Episodes, number: int, source: Episodes) -> dict[str, Any]:
    """Return one source's metadata, with the rows of its text columns that are left in the `joined` episodes."""
    if not source.texts:
        return source.metadata
    own = {path: joined.texts[path] for path in source.texts}
    return texts.with_texts(source.metadata, texts.selected(own, joined.columns[schema.SOURCE] == number))


def _located(source: str | os.PathLike[str], options: LoadOptions) -> tuple[Path, tuple[str, str] | None]:
    unrecorded = hub.LOCAL if options.reader_version == 1 else None  # that release read any local copy first
    pinned = dict(options.revisions or ()).get(os.fspath(source), unrecorded)
    path, revision = locate_source(source, options.cameras, pinned)
    if isinstance(source, str) and source == path.stem and not path.exists():
        raise DataError(f"no such file, and {unknown_name('task', source, TASKS)}")
    return path, (os.fspath(source), revision) if revision else None
