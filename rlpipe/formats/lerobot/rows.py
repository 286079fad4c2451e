"""Assemble the whole episodes of a LeRobot data set into a recording."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa

from rlpipe.errors import DataError
from rlpipe.formats.columns import join
from rlpipe.formats.io.arrow import numbers, read_table
from rlpipe.formats.io.errors import listing, missing_keys, reading
from rlpipe.formats.io.frames import decode_image
from rlpipe.formats.io.paths import beneath
from rlpipe.formats.io.video import frames_at
from rlpipe.formats.lerobot.versions import Catalogue, Episode, is_present, read_catalogue
from rlpipe.formats.reader import ReadOptions
from rlpipe.formats.writer import is_ours
from rlpipe.images import choose_cameras
from rlpipe.schema import TEXTS, Clip, LazyFrames, Recording, Texts

log = logging.getLogger(__name__)

_OBSERVED = {"observation.state": "state", "observation.environment_state": "environment_state"}
# `next.done` is absent in some sets and doubled in others, so boundaries come from `episode_index` alone.
_LEFT_OUT = ("next.done", "frame_index", "index")


@dataclass(frozen=True)
class _Found:
    """An episode whose rows are there: `rows` of the `table` that its files make."""

    episode: Episode
    table: pa.Table
    rows: np.ndarray

    def column(self, name: str) -> pa.Array:
        return self.table[name].take(self.rows).combine_chunks()


def read(root: Path, options: ReadOptions) -> Iterator[Recording]:
    catalogue = read_catalogue(root)
    features = {_camera_name(feature): feature for feature in catalogue.cameras}
    cameras = {name: features[name] for name in choose_cameras(features, options.cameras, root)}
    with reading(root):
        episodes = _whole_episodes(root, catalogue, list(cameras.values()), options)
        for _, group in groupby(episodes, lambda each: options.streaming and each.episode.tables):
            found = list(group)
            source = f"{root}, counting from episode {found[0].episode.index}" if options.streaming else str(root)
            yield _recording(source, found, catalogue, cameras)


def _recording(root: str, found: list[_Found], catalogue: Catalogue, cameras: dict[str, str]) -> Recording:
    arrays, texts = _columns(root, found, (*_LEFT_OUT, *catalogue.cameras))
    frames = {f"images/{name}": LazyFrames(list(_clips(found, cameras[name]))) for name in cameras}
    if "action" not in arrays:
        raise missing_keys(root, ["action"], arrays)
    metadata = {name: catalogue.info.get(name) for name in ("fps", "robot_type", "codebase_version", "features")}
    ours = is_ours(catalogue.info, root)  # LeRobot has no names of its own for these flags
    return Recording(
        source=root,
        terminals=arrays.pop("next.terminated", None) if ours else None,
        timeouts=arrays.pop("next.truncated", None) if ours else None,
        terminal_resets=False,
        observations={ours: arrays.pop(theirs) for theirs, ours in _OBSERVED.items() if theirs in arrays} | frames,
        actions=arrays.pop("action"),
        rewards=arrays.pop("next.reward", None),
        successes=arrays.pop("next.success", None),
        episode_lengths=[len(each.rows) for each in found],
        infos={name.removeprefix("observation."): array for name, array in arrays.items()},
        metadata={name: value for name, value in metadata.items() if value} | {"tasks": catalogue.tasks, TEXTS: texts},
    )


def _camera_name(feature: str) -> str:
    return feature.removeprefix("observation.").removeprefix("images.")


def _whole_episodes(root: Path, catalogue: Catalogue, cameras: list[str], options: ReadOptions) -> Iterator[_Found]:
    found = []
    absent: dict[Path, None] = {}
    for files, episodes in groupby(options.parts or catalogue.episodes, lambda episode: episode.tables):
        if gone := [file for file in files if not is_present(file)]:
            absent |= dict.fromkeys(gone)
            continue
        with options.guard():
            for each in _find(root, files, list(episodes), catalogue, options):
                videos = [each.episode.videos[name][0] for name in cameras if name in each.episode.videos]
                if gone := [file for file in videos if not is_present(file)]:
                    absent |= dict.fromkeys(gone)
                else:
                    found.append(each.episode.index)
                    yield each
    files_note = f". Missing files: {listing([file.relative_to(root) for file in absent], 3)}" if absent else ""
    if not found and not options.parts:
        raise DataError(f"{root}: no episode is whole{files_note}")
    listed = {episode.index for episode in options.parts or catalogue.episodes}
    total = max(len(listed), 0 if options.parts else int(catalogue.info.get("total_episodes", 0)))
    if len(found) < total:
        missing = sorted(listed.difference(found))
        loaded = f"{len(found):,} of its {total:,} episodes"
        named = listing(missing, 8) if missing else "those not listed"
        log.warning("%s is incomplete: loading %s. Missing episodes: %s%s", root, loaded, named, files_note)


def _find(
    root: Path, files: tuple[Path, ...], episodes: list[Episode], catalogue: Catalogue, options: ReadOptions
) -> Iterator[_Found]:
    """Find the episodes in the tables that they share, and check their lengths against the metadata."""
    version_1 = catalogue.info["codebase_version"] == "v1"
    # Embedded frames are left on disk. In v1, the same columns name the videos.
    without = () if version_1 and catalogue.info.get("video") else tuple(catalogue.cameras)
    table = pa.concat_tables([read_table(file, without=without) for file in files])
    if missing := [name for name in ("episode_index", "frame_index", "timestamp") if name not in table.column_names]:
        raise missing_keys(files[0], missing, table.column_names)
    indices, steps = (numbers(table[name].combine_chunks()).reshape(-1) for name in ("episode_index", "frame_index"))
    order = np.lexsort((steps, indices))
    indices = indices[order]
    if version_1 and len(unlisted := indices[indices >= len(catalogue.episodes)]):
        raise DataError(f"{root}: episode {unlisted[0]} has rows, but the metadata does not list it")
    checked = [name for name in ("action", "next.reward", *_OBSERVED) if name in table.column_names]
    values = {name: numbers(table[name].combine_chunks()) for name in checked}
    for episode in episodes:
        rows = order[slice(*np.searchsorted(indices, [episode.index, episode.index + 1]))]
        if version_1 and (not len(rows) or (catalogue.lacks_shards and len(rows) < episode.length)):
            continue
        with options.guard():
            name = f"{files[0]}: episode {episode.index}"
            if len(rows) != episode.length or not len(rows):
                raise DataError(f"{name} has {len(rows):,} rows, but the metadata says {episode.length:,}")
            if (np.diff(steps[rows]) != 1).any():
                raise DataError(f"{name} skips or repeats a 'frame_index'")
            for column in checked:
                options.require_finite(values[column][rows], f"{name}: {column!r}")
            if version_1 and not without:
                first = {name: table[name][int(rows[0])].as_py() for name in catalogue.cameras}
                videos = {name: (beneath(root, frame["path"]), frame["timestamp"]) for name, frame in first.items()}
                episode = replace(episode, videos=videos)
            yield _Found(episode, table, rows)


def _columns(root: str, found: list[_Found], left_out: Sequence[str]) -> tuple[dict[str, np.ndarray], Texts]:
    """Return the columns of numbers, and those of text."""
    arrays = {}
    texts: Texts = {}
    for column in found[0].table.schema:
        if (name := column.name) in left_out:
            continue
        if lacking := [each.episode for each in found if name not in each.table.column_names]:
            raise DataError(f"{lacking[0].tables[0]}: episode {lacking[0].index} lacks {name!r}, unlike the first")
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            texts[(name,)] = [text for each in found for text in each.column(name).to_pylist()]
        elif numbers(found[0].column(name)).dtype.kind in "biuf" or name in ("action", *_OBSERVED):
            arrays[name] = join(
                name, {f"{root}, episode {each.episode.index}": numbers(each.column(name)) for each in found}
            )
    return arrays, texts


def _clips(found: list[_Found], feature: str) -> Iterator[Clip]:
    if feature in found[0].episode.videos:
        for each in found:
            video, start = each.episode.videos[feature]
            seconds = start + numbers(each.column("timestamp")).reshape(-1).astype(np.float64)
            source, decode = f"{video}, episode {each.episode.index}", partial(frames_at, video, seconds)
            yield Clip(source=source, count=len(seconds), decode=decode, files=[video], selection=seconds.tobytes())
        return
    for files, group in groupby(found, lambda each: each.episode.tables):
        rows = np.concatenate([each.rows for each in group])
        source, selection = f"{files[0]}, {feature!r}", feature.encode() + rows.tobytes()
        decode = partial(_embedded_frames, files, feature, rows)
        yield Clip(source=source, count=len(rows), decode=decode, files=files, selection=selection)


def _embedded_frames(files: Sequence[Path], feature: str, rows: np.ndarray) -> Iterator[np.ndarray]:
    with reading(files[0]):
        column = pa.concat_tables([read_table(file, only=feature) for file in files])[feature]
        for row in rows.tolist():
            source = f"{files[0]}, {feature!r}, row {row}"
            if not (data := (column[row].as_py() or {}).get("bytes")):
                raise DataError(f"{source}: the frame is not embedded")
            yield decode_image(data, source)
