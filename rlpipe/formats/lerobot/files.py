"""Find an episode's files where the metadata misplaces them, and name the files and rows that it does not list."""

import glob
import logging
import math
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats.io.arrow import numbers, read_table
from rlpipe.formats.io.errors import listing, reading
from rlpipe.formats.io.paths import beneath
from rlpipe.formats.lerobot.versions import Catalogue, Episode, Span, is_present, read_catalogue
from rlpipe.formats.reader import ReadOptions

_FIELD = re.compile(r"(?:\{[^}]*\})+")


def located(root: Path, options: ReadOptions) -> Catalogue:
    """Return the catalogue, with each episode's files as they lie on disk."""
    if (key := ("catalogue", root)) not in options.known:
        catalogue = read_catalogue(root, options)
        if catalogue.version != "v1":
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
    counts: dict[int, dict[Path, int]] = defaultdict(dict)
    unread = []
    for file in _on_disk(root, catalogue.info["data_path"]):
        unread.append(file)
        with suppress(DataError), reading(file):  # the error comes when an episode needs the file
            column = numbers(read_table(file, only="episode_index")["episode_index"].combine_chunks())
            for index, count in zip(*np.unique(column, return_counts=True), strict=True):
                counts[int(index)][file] = int(count)
            unread.pop()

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
