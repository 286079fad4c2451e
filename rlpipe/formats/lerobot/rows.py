"""Assemble the whole episodes of a LeRobot data set into a recording."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rlpipe.errors import DataError
from rlpipe.formats.columns import join
from rlpipe.formats.io.arrow import arrays_of, numbers, read_table
from rlpipe.formats.io.errors import listing, missing_keys, reading
from rlpipe.formats.io.paths import beneath
from rlpipe.formats.lerobot import features
from rlpipe.formats.lerobot.cameras import Videos, embedded_clip
from rlpipe.formats.lerobot.files import located
from rlpipe.formats.lerobot.survey import is_numeric
from rlpipe.formats.lerobot.versions import SKIP_DAMAGED, Catalogue, Episode, Span, is_present
from rlpipe.formats.reader import ReadOptions
from rlpipe.formats.roles import ColumnRoles
from rlpipe.formats.writer import is_ours
from rlpipe.schema import TEXTS, Clip, LazyFrames, Recording

# `next.done` is absent in some sets and doubled in others, so boundaries come from `episode_index` alone.
_NO_INFOS = ("next.done", "next.success", "frame_index", "index")
_OWN_NAMES = (
    "observation.state",
    "observation.environment_state",
    "action",
    "next.reward",
    "next.terminated",
    "next.truncated",
)
_METADATA = ("fps", "features", "tasks", "names", "columns", "parts")
_RATE_TOLERANCE = 0.05
_LONGEST_STEP = 10
"""In periods. A recorder's loop stalls for a few now and then."""


@dataclass(frozen=True)
class _Found:
    """An episode whose rows are there."""

    episode: Episode
    rows: np.ndarray
    """Where they stand in its tables."""
    arrays: dict[str, Any]
    clips: dict[str, Clip] = field(default_factory=dict)
    """By feature, for the cameras that are videos."""


def read(root: Path, options: ReadOptions, columns: ColumnRoles | None) -> Iterator[Recording]:
    with reading(root):
        if (key := ("reader", root)) not in options.known:
            options.known[key] = _Reader(root, options, columns)
        reader: _Reader = options.known[key]
        for _, group in groupby(reader.whole_episodes(options), lambda each: options.streaming and each.episode.tables):
            found = list(group)
            source = f"{root}, counting from episode {found[0].episode.index}" if options.streaming else str(root)
            yield reader.recording(source, found, options)


class _Reader:
    """Holds what is decided once for a data set, so that all parts of it are read alike."""

    def __init__(self, root: Path, options: ReadOptions, columns: ColumnRoles | None) -> None:
        self.root, self.columns = root, columns
        self.catalogue: Catalogue = located(root, options)
        self.videos = Videos(root, self.catalogue.episodes, options)
        self.selection, self.cameras, self.filmed = features.select(root, self.catalogue, columns, options)
        self.tasks = self.catalogue.tasks
        self.names_videos = self.catalogue.version == "v1" and bool(self.catalogue.info.get("video"))
        """In v1, the cameras' columns name the videos."""

    def whole_episodes(self, options: ReadOptions) -> Iterator[_Found]:
        root, listed = self.root, options.parts or self.catalogue.episodes
        found = []
        absent: dict[object, None] = {}
        for files, episodes in groupby(listed, lambda episode: episode.tables):
            if gone := [file.relative_to(root) for file in files if not is_present(file)]:
                absent |= dict.fromkeys(gone)
                continue
            with options.guard():
                for each in self._find(files, list(episodes), options):
                    if lacking := self._lacking_videos(each.episode):
                        absent |= dict.fromkeys(lacking)
                        continue
                    with options.guard():
                        times = self._timestamps(each)
                        each.clips.update({name: self.videos.clip(each.episode, name, times) for name in self.filmed})
                        found.append(each.episode.index)
                        yield each
        files_note = f". Missing files: {listing(list(absent), 3)}" if absent else ""
        if not found and not options.parts:
            no_videos = any(".parquet" not in str(file) for file in absent)
            hint = ". To read the rows without their videos, give cameras=[]" * no_videos
            cause = files_note + hint if listed else ", since its metadata lists none"
            raise DataError(f"{root}: no episode is whole{cause}")
        total = max(len(listed), 0 if options.parts else int(self.catalogue.info.get("total_episodes", 0)))
        if len(found) < total:
            missing = sorted({episode.index for episode in listed}.difference(found))
            loaded = f"{len(found):,} of its {total:,} episodes"
            named = listing(missing, 8) if missing else "those not listed"
            options.say(
                logging.WARNING, f"{root} is incomplete: loading {loaded}. Missing episodes: {named}{files_note}"
            )

    def recording(self, source: str, found: list[_Found], options: ReadOptions) -> Recording:
        info, arrays = self.catalogue.info, self._joined(source, found, options)
        texts = {
            (f"text.{name}" if name in _METADATA else name,): column
            for name, column in arrays.items()
            if isinstance(column, list)
        }
        metadata = {
            name: info[name] for name in ("fps", "robot_type", "codebase_version", "features") if info.get(name)
        }
        self._check_clock(found, options)
        asked = self.columns.named() if self.columns else {}
        recording = self.selection.recording(
            source,
            arrays,
            frames={name: LazyFrames(self._clips(found, feature, options)) for name, feature in self.cameras.items()},
            metadata=metadata | {"tasks": self._tasks(found), TEXTS: texts},
            # rlpipe's own files keep the terminals inside an episode that a maze has.
            terminal_resets=not is_ours(info, source) or bool(asked.keys() & {"terminal", "not_terminal"}),
            successes=arrays.get("next.success"),
            episode_lengths=[len(each.rows) for each in found],
        )
        infos = dict(recording.infos)
        if "action" in arrays and not asked:  # programs may read a part or a reward there, where they used to be
            infos |= {name: arrays[name] for name in self.selection.numeric if name not in _OWN_NAMES}
        short = {name: name.removeprefix("observation.") for name in infos if name not in _NO_INFOS}
        return replace(recording, infos={name if short[name] in infos else short[name]: infos[name] for name in short})

    def _tasks(self, found: list[_Found]) -> dict[int, str]:
        """Return the instructions by index. Where the list of them lacks one, that of the episodes may have it."""
        for each in found:
            indices = np.unique(stored) if is_numeric(stored := each.arrays.get("task_index")) else np.empty(0)
            if each.episode.task and indices.dtype.kind in "iu" and len(indices) == 1 and indices[0] not in self.tasks:
                self.tasks = self.tasks | {int(indices[0]): each.episode.task}  # earlier recordings keep theirs
        return self.tasks

    def _find(self, files: tuple[Path, ...], episodes: list[Episode], options: ReadOptions) -> Iterator[_Found]:
        """Find the episodes in the tables that they share, and check their lengths against the metadata."""
        catalogue = self.catalogue
        without = () if self.names_videos else catalogue.cameras  # embedded frames are left on disk
        with reading(files[0]):
            table = pa.concat_tables([read_table(file, without=without) for file in files])
            indices, order = self._order(table, files[0], episodes[0])
        if catalogue.version == "v2" and len(indices) and indices[0] == indices[-1] != episodes[0].index:
            indices = self._renumbered(indices, episodes[0], options)
        if catalogue.version == "v1" and len(unlisted := indices[indices >= len(catalogue.episodes)]):
            raise DataError(f"{self.root}: episode {unlisted[0]} has rows, but the metadata does not list it")
        for episode in episodes:
            rows = order[slice(*np.searchsorted(indices, [episode.index, episode.index + 1]))]
            if catalogue.version == "v1" and (not len(rows) or (catalogue.lacks_shards and len(rows) < episode.length)):
                continue
            with options.guard():
                name = f"{files[0]}: episode {episode.index}"
                if len(rows) != episode.length or not len(rows):
                    raise DataError(f"{name} has {len(rows):,} rows, but the metadata says {episode.length:,}")
                own = table.slice(rows[0], len(rows)) if (np.diff(rows) == 1).all() else table.take(rows)
                if self.names_videos:
                    first = {feature: own[feature][0].as_py() for feature in self.filmed}
                    spans = {
                        key: Span(beneath(self.root, first[key]["path"]), first[key]["timestamp"]) for key in first
                    }
                    episode, own = replace(episode, videos=spans), own.drop_columns(catalogue.cameras)
                self._check(arrays := arrays_of(own), name, options)
                if catalogue.version == "v2" and is_numeric(arrays.get("episode_index")):
                    arrays["episode_index"] = np.full_like(arrays["episode_index"], episode.index)
                if self.selection.roles.get("instruction") == [features.LISTED_TASK]:
                    arrays.setdefault(features.LISTED_TASK, [episode.task] * len(rows))
                yield _Found(episode, rows, arrays)

    def _renumbered(self, indices: np.ndarray, episode: Episode, options: ReadOptions) -> np.ndarray:
        """Go by a file's name, since people rename the files when they remove episodes or merge data sets."""
        text = (
            f"the rows in {episode.tables[0].name} say episode {indices[0]}. Here and elsewhere, the file's name counts"
        )
        options.say_of(logging.WARNING, self.root, text, topic=f"{self.root}: renamed")
        options.corrected("it skipped the episodes whose files were renamed")
        return np.full_like(indices, episode.index)

    def _order(self, table: pa.Table, file: Path, first: Episode) -> tuple[np.ndarray, np.ndarray]:
        """Sort the rows by episode and step. Return each one's episode, and where it stands in the table."""

        def column(name: str) -> np.ndarray:
            return numbers(table[name].combine_chunks()).reshape(-1)

        if "episode_index" not in (names := table.column_names) and self.catalogue.version != "v2":
            raise missing_keys(file, ["episode_index"], names)
        indices = column("episode_index") if "episode_index" in names else np.full(len(table), first.index)
        steps = [column(name) for name in ("frame_index", "index", "timestamp") if name in names][:1]
        order = np.lexsort((*steps, indices))
        return indices[order], order

    def _check(self, arrays: dict[str, Any], episode: str, options: ReadOptions) -> None:
        if "frame_index" in arrays and (np.diff(arrays["frame_index"].reshape(-1)) != 1).any():
            raise DataError(f"{episode} skips or repeats a 'frame_index'")
        for name in self.selection.numeric:
            try:
                if name not in arrays:
                    raise DataError(f"{episode} lacks {name!r}, unlike the first")
                if not is_numeric(arrays[name]):
                    raise DataError(f"{episode}: {name!r} must hold numbers per row, and as many in each")
                options.require_finite(arrays[name], f"{episode}: {name!r}")
            except DataError as error:
                if options.skip_damaged:
                    raise
                other = ", and columns (data.columns, --column) chooses other columns" * (name not in _OWN_NAMES)
                raise DataError(f"{error}. {SKIP_DAMAGED} leaves such episodes out{other}") from error

    def _lacking_videos(self, episode: Episode) -> list[object]:
        spans = [episode.videos[name] for name in self.filmed if name in episode.videos]
        unlisted = [f"the video of {name!r}" for name in self.filmed if name not in episode.videos]
        return [*unlisted, *(span.file.relative_to(self.root) for span in spans if not is_present(span.file))]

    def _timestamps(self, found: _Found) -> np.ndarray:
        if is_numeric(stored := found.arrays.get("timestamp")):
            return np.reshape(stored, -1)
        return np.arange(len(found.rows)) / (self.catalogue.info.get("fps") or 1)

    def _joined(self, source: str, found: list[_Found], options: ReadOptions) -> dict[str, Any]:
        """Lay the episodes' columns end to end. Texts become lists."""
        arrays: dict[str, Any] = {}
        for name in dict.fromkeys(name for each in found for name in each.arrays):
            columns: dict[str, Any] = {f"{source}, episode {one.episode.index}": one.arrays.get(name) for one in found}
            shapes = {np.shape(column)[1:] if is_numeric(column) else None for column in columns.values()}
            if name in self.selection.numeric or (len(shapes) == 1 and None not in shapes):
                arrays[name] = join(name, columns)
            elif any(isinstance(column, list) for column in columns.values()):
                arrays[name] = [text for each in found for text in each.arrays.get(name, [None] * len(each.rows))]
            else:
                why = "some episodes lack it" if any(each is None for each in columns.values()) else features.UNEVEN
                options.say_of(logging.WARNING, self.root, f"{name!r} is left out, because {why}")
        return arrays

    def _clips(self, found: list[_Found], feature: str, options: ReadOptions) -> Sequence[Clip]:
        if feature in self.filmed:
            return [each.clips[feature] for each in found]
        return [
            embedded_clip(files, feature, np.concatenate([each.rows for each in group]), options)
            for files, group in groupby(found, lambda each: each.episode.tables)
        ]

    def _check_clock(self, found: list[_Found], options: ReadOptions) -> None:
        """Warn if the rows are not evenly spaced at the stated rate, since a policy is run at that rate."""
        steps = [np.diff(self._timestamps(each).astype(np.float64)) for each in found]
        every, fps = np.concatenate(steps), self.catalogue.info.get("fps")
        if not (fps and len(every) and np.isfinite(every).all() and (period := np.median(every)) > 0):
            return
        # A stall moves the mean, and catching up after it moves the median. A wrong rate moves both.
        if not options.fps and min(abs(period * fps - 1), abs(every.mean() * fps - 1)) > _RATE_TOLERANCE:
            text = (
                f"its timestamps give a rate of {1 / period:.3g} rows per second, but its metadata says {fps:g}. A "
                "policy is run at the stated rate. If that is wrong, give fps (data.fps in training)"
            )
            options.say_of(logging.WARNING, self.root, text, topic=f"{self.root}: rate")
        for each, own in zip(found, steps, strict=True):
            for step in np.flatnonzero(abs(own) > _LONGEST_STEP * period)[:1]:
                text = f"in episode {each.episode.index}, the timestamp jumps by {own[step]:.3g} s at step {step + 1}"
                options.say_of(logging.WARNING, self.root, text, topic=f"{self.root}: jump")
