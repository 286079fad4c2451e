"""Find an episode's files where the metadata misplaces them, and name the files and rows that it does not list."""

import glob
import logging
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats.io.arrow import numbers, read_table
from rlpipe.formats.io.errors import listing, reading
from rlpipe.formats.io.paths import beneath
from rlpipe.formats.io.video import open_video
from rlpipe.formats.lerobot.versions import Catalogue, Episode, Span, episode_of_version_2, is_present, read_catalogue
from rlpipe.formats.reader import ReadOptions

_FIELD = re.compile(r"(?:\{[^}]*\})+")


def located(root: Path, options: ReadOptions) -> Catalogue:
    """Return the catalogue, with each episode's files as they lie on disk."""
    if (key := ("catalogue", root)) not in options.known:
        catalogue = read_catalogue(root, options)
        if catalogue.version != "v1":
            catalogue = replace(catalogue, episodes=catalogue.episodes or _recovered(root, catalogue, options))
            locate = _locate_in_version_2 if catalogue.version == "v2" else _locate_in_version_3
            episodes, unlisted = locate(root, catalogue)
            if moved := [new.index for new, old in zip(episodes, catalogue.episodes, strict=True) if _moved(new, old)]:
                text = f"these episodes were found in other files than the metadata names: {listing(moved, 8)}"
                options.say(logging.INFO, f"{root}: {text}")
                options.corrected(text)
            if unlisted:
                text = f"the metadata does not list these, so they are left out: {listing(unlisted, 8)}"
                options.say(logging.WARNING, f"{root}: {text}")
            catalogue = replace(catalogue, episodes=episodes)
        options.known[key] = catalogue
    return options.known[key]


def _moved(new: Episode, old: Episode) -> bool:
    return new.tables != old.tables or any(span.file != old.videos[name].file for name, span in new.videos.items())


def _on_disk(root: Path, template: str, video_key: str = "") -> list[Path]:
    """Return the files whose paths a template could give, in order."""
    texts = _FIELD.split(template.replace("{video_key}", video_key))
    beneath(root, "0".join(texts))
    pattern = re.compile(r"\d+".join(re.escape(text) for text in texts) + "$")
    found = root.glob("*".join(map(glob.escape, texts)))
    return sorted(file for file in found if pattern.search(file.as_posix()) and not file.name.startswith("."))


def _rows_on_disk(root: Path, catalogue: Catalogue) -> tuple[dict[int, dict[Path, int]], list[Path]]:
    """Return how many rows each table has of each episode, and the tables that cannot be read."""
    counts: dict[int, dict[Path, int]] = defaultdict(dict)
    unread = []
    for file in _on_disk(root, catalogue.info["data_path"]):
        unread.append(file)
        with suppress(DataError), reading(file):  # the error comes when an episode needs the file
            column = numbers(read_table(file, only="episode_index")["episode_index"].combine_chunks())
            for index, count in zip(*np.unique(column, return_counts=True), strict=True):
                counts[int(index)][file] = int(count)
            unread.pop()
    return counts, unread


def _recovered(root: Path, catalogue: Catalogue, options: ReadOptions) -> list[Episode]:
    """Return the episodes in the tables, for a data set whose recorder never wrote its list of them."""
    info, (counts, _) = catalogue.info, _rows_on_disk(root, catalogue)
    episodes = [Episode(index, sum(counts[index].values()), tuple(counts[index])) for index in sorted(counts)]
    if not episodes:
        return []
    options.say(logging.WARNING, f"{root}: its metadata lists no episodes, so they are taken from its tables")
    videos = catalogue.cameras if info.get("video_path") else []
    if catalogue.version == "v2":
        # Files are matched by the number in their names, which may not be that of their rows.
        named = [episode_of_version_2(root, info, videos, each.index, each.length) for each in episodes]
        return [one for one, each in zip(named, episodes, strict=True) if [one.tables[0].name] == _names(each.tables)]
    for name in videos:
        for episode, span in zip(episodes, _spans(episodes, _on_disk(root, info["video_path"], name)), strict=False):
            episode.videos[name] = span
    return episodes


def _names(files: Sequence[Path]) -> list[str]:
    return [file.name for file in files]


def _spans(episodes: Sequence[Episode], files: Sequence[Path]) -> list[Span]:
    """Lay the episodes end to end in one camera's videos. Unless they fill all exactly, none is known to be right."""
    spans: list[Span] = []
    for file in files:
        try:
            seconds, first = np.append(open_video(file).seconds if is_present(file) else [], math.inf), 0
        except DataError:  # it was never finished, and neither was its table
            continue
        while first < len(seconds) - 1:
            if len(spans) == len(episodes) or (end := first + episodes[len(spans)].length) >= len(seconds):
                return []
            spans.append(Span(file, seconds[first], seconds[end]))
            first = end
    return spans if [episode.index for episode in episodes] == list(range(len(spans))) else []


def _locate_in_version_2(root: Path, catalogue: Catalogue) -> tuple[list[Episode], list[object]]:
    """A file's name has its episode's number, so it is the right one in whichever chunk it lies."""

    def without_chunk(file: Path) -> str:
        return re.sub(r"chunk-\d+", "", file.relative_to(root).as_posix())

    def found(file: Path) -> Path:
        return file if file in present or len(others := elsewhere[without_chunk(file)]) != 1 else others[0]

    tables = _on_disk(root, catalogue.info["data_path"])
    cameras = {name for episode in catalogue.episodes for name in episode.videos}
    present = {*tables, *(file for name in cameras for file in _on_disk(root, catalogue.info["video_path"], name))}
    elsewhere = defaultdict(list)
    for file in present:
        elsewhere[without_chunk(file)].append(file)
    episodes = [
        replace(
            episode,
            tables=(found(episode.tables[0]),),
            videos={name: Span(found(span.file)) for name, span in episode.videos.items()},
        )
        for episode in catalogue.episodes
    ]
    listed = {episode.tables[0] for episode in episodes}
    return episodes, [file.relative_to(root) for file in tables if file not in listed]


def _locate_in_version_3(root: Path, catalogue: Catalogue) -> tuple[list[Episode], list[object]]:
    """Each row has its episode's number, which tells more than the metadata's `file_index`."""
    counts, unread = _rows_on_disk(root, catalogue)

    def tables(episode: Episode) -> tuple[Path, ...]:
        rows = counts.pop(episode.index, {})
        whole = [file for file in rows if rows[file] == episode.length]
        if not rows or episode.tables[0] in whole:
            return episode.tables
        return (whole[0],) if len(whole) == 1 else tuple(rows)

    episodes = [replace(episode, tables=tables(episode), videos=dict(episode.videos)) for episode in catalogue.episodes]
    for name in {name for episode in episodes for name in episode.videos}:
        files = _on_disk(root, catalogue.info["video_path"], name)
        _locate_videos([episode.videos for episode in episodes if name in episode.videos], name, files)
    listed = {file for episode in episodes for file in episode.tables}
    damaged = [file.relative_to(root) for file in unread if file not in listed and is_present(file)]
    return episodes, [*(f"episode {index}" for index in sorted(counts)), *damaged]


def _locate_videos(episodes: list[dict[str, Span]], name: str, files: list[Path]) -> None:
    """Correct one camera's spans in place."""
    following = dict(pairwise(files))
    begun = {spans[name].file for spans in episodes if spans[name].start == 0}
    for before, spans in pairwise(episodes):
        last, span = before[name], spans[name]
        if span.file != last.file:
            continue
        if span.start == 0 and span.file in following and following[span.file] not in begun:
            spans[name] = span._replace(file=following[span.file])  # it opens the next file, which nothing else does
        elif last.end == math.inf and span.start > last.start:
            before[name] = last._replace(end=span.start)
