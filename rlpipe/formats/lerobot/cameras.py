"""Choose a LeRobot data set's cameras, and give each row its frame."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rlpipe.errors import DataError
from rlpipe.formats.io.arrow import first_value, read_table, schema_of
from rlpipe.formats.io.errors import reading
from rlpipe.formats.io.frames import decode_image, is_16_bit
from rlpipe.formats.io.video import Video, open_video
from rlpipe.formats.lerobot.versions import Catalogue, Episode, camera_name, is_present, video_folders
from rlpipe.formats.reader import ReadOptions
from rlpipe.images import choose_cameras
from rlpipe.schema import Clip

_NO_FILES = "none of its frames is there"
_DEEP = "it has more than 8 bits per value"
_ON_TIME = 0.25
"""How far a row's timestamp may be from its frame's, in halves of the time between frames."""


def choose(
    root: Path, catalogue: Catalogue, table: Path, options: ReadOptions
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the feature of each camera to read, and why others are left out. `table` is any of the tables."""
    features = {camera_name(feature): feature for feature in catalogue.cameras}
    if options.reader_version == 1 and catalogue.version != "v1":
        features = {name: feature for name, feature in features.items() if "depth" not in feature.lower()}
    cameras = {name: features[name] for name in choose_cameras(features, options.cameras, root)}
    faults = {feature: why for feature in cameras.values() if (why := _fault(catalogue, feature, table))}
    if options.cameras is not None or options.reader_version == 1:
        for feature, why in faults.items():
            if why != _NO_FILES:
                options.say_of(logging.WARNING, root, f"{feature!r} is read as 8-bit RGB, although {why}")
        return cameras, {}
    usable = {name: feature for name, feature in cameras.items() if feature not in faults}
    if not usable:  # a download that lacks every video must not pass for a recording without cameras
        usable = {name: feature for name, feature in cameras.items() if faults[feature] == _NO_FILES}
    for feature in faults:
        if faults[feature] == _NO_FILES and feature not in usable.values():
            options.say_of(logging.WARNING, root, f"{feature!r} is left out, because {_NO_FILES}")
    hidden = dict.fromkeys(sorted(set(catalogue.cameras) - set(features.values())), "another camera has its name")
    if catalogue.version != "v1":
        unlisted = sorted(video_folders(root).difference(name.partition("/")[0] for name in catalogue.cameras))
        hidden |= dict.fromkeys(unlisted, "meta/info.json does not list it as a camera")
    return usable, hidden | {feature: why for feature, why in faults.items() if why != _NO_FILES}


def _fault(catalogue: Catalogue, feature: str, table: Path) -> str | None:
    """Say why a feature is no colour camera that can be read."""
    declared: dict[str, Any] = catalogue.info.get("features", {}).get(feature, {})
    notes = (declared.get("video_info") or {}) | (declared.get("info") or {})
    is_colour = len(shape := declared.get("shape") or []) == 3 and 3 in (shape[0], shape[2])
    marks = [notes[name] for name in ("is_depth_map", "video.is_depth_map") if name in notes]
    if any(marks) or ("depth" in feature.lower() and not is_colour and (shape or not marks)):
        return "it holds depth"
    if catalogue.version != "v1" and is_filmed(catalogue, feature, table):
        if (file := _first_video(catalogue, feature)) is None:
            return _NO_FILES
        formats = [notes.get("video.pix_fmt")]
        with suppress(DataError):  # the error comes when its episode is read
            formats.append(open_video(file).pixel_format)
        return _DEEP if any(re.match(r"gray(f|9|[13]\d)", str(each)) for each in formats) else None
    if (first := _first_frame(table, feature)).startswith((b"II*\0", b"MM\0*")):
        return "its frames are TIFF, as depth is stored, and not PNG or JPEG"
    return _DEEP if _has_16_bits(first) else None


def is_filmed(catalogue: Catalogue, feature: str, table: Path) -> bool:
    """Tell whether a camera's frames are in videos or in the tables. The files count for more than the metadata."""
    if catalogue.version == "v1":
        return bool(catalogue.info.get("video"))
    if feature not in schema_of(table).names:
        return True
    if catalogue.info["features"][feature]["dtype"] == "video" and _first_video(catalogue, feature):
        return True
    return not _first_frame(table, feature) and any(feature in episode.videos for episode in catalogue.episodes)


def _first_video(catalogue: Catalogue, feature: str) -> Path | None:
    files = dict.fromkeys(episode.videos[feature].file for episode in catalogue.episodes if feature in episode.videos)
    return next((file for file in files if is_present(file) and file.stat().st_size), None)


def _first_frame(table: Path, feature: str) -> bytes:
    with suppress(DataError), reading(table):  # the error comes when the frame is decoded
        return bytes(first_value(table, feature)["bytes"])
    return b""


def _has_16_bits(frame: bytes) -> bool:
    with suppress(DataError):
        return is_16_bit(frame)
    return False


class _Share(NamedTuple):
    """An episode's place among all that the metadata puts in one video."""

    first_row: int
    rows: int
    last_end: float
    overlaps: dict[int, float]
    """The seconds that it shares with the episodes beside it."""


class Videos:
    """Matches the rows of episodes to the frames of their videos."""

    def __init__(self, root: Path, episodes: Sequence[Episode], options: ReadOptions) -> None:
        self.root, self.options = root, options
        self.shared: dict[Path, dict[int, _Share]] = {}
        """By file and episode."""
        found: dict[Path, dict[int, tuple[float, float, int]]] = defaultdict(dict)
        for episode in episodes:
            for span in episode.videos.values():
                found[span.file][episode.index] = span.start, span.end, episode.length
        for file, spans in found.items():
            indices = sorted(spans, key=spans.__getitem__)
            firsts = list(accumulate((spans[index][2] for index in indices), initial=0))
            self.shared[file] = shares = {
                index: _Share(first, firsts[-1], spans[indices[-1]][1], {})
                for index, first in zip(indices, firsts, strict=False)
            }
            for one, other in pairwise(indices):
                shares[one].overlaps[other] = shares[other].overlaps[one] = spans[one][1] - spans[other][0]

    def clip(self, episode: Episode, feature: str, timestamps: np.ndarray) -> Clip:
        """Return an episode's frames. For the audit and `exclude_episodes`, a fault shows only when they are read."""
        readable: list[int] = []
        try:
            return self._clip(episode, feature, timestamps, readable)
        except DataError as error:
            if not self.options.non_finite:
                raise
            decode = partial(_until_fault, file := episode.videos[feature].file, readable, str(error))
            return Clip(source=str(file), count=len(timestamps), decode=decode, files=[file], selection=b"damaged")

    def _clip(self, episode: Episode, feature: str, timestamps: np.ndarray, readable: list[int]) -> Clip:
        """With one frame per row, row i shows frame i, whatever the clock said. Otherwise timestamps decide."""
        span = episode.videos[feature]
        video, source = open_video(span.file), f"{span.file}, episode {episode.index}"
        seconds, half = span.start + timestamps.astype(np.float64), 0.5 / video.rate
        nearest, own = video.seconds.searchsorted(seconds - half), self._frames_of(episode, feature, video)
        numbers = np.array(own)
        if len(own) != len(seconds):
            numbers = self._by_time(video, own, nearest, seconds, episode, readable)
        if np.array_equal(numbers, nearest):
            return video.clip(numbers, source=source, selection=seconds.tobytes())  # as runs and caches have named it
        self.options.corrected("some rows showed another row's frame")
        return video.clip(numbers, source=source)

    def _frames_of(self, episode: Episode, feature: str, video: Video) -> range:
        span, half = episode.videos[feature], 0.5 / video.rate
        if (share := self.shared.get(span.file, {}).get(episode.index)) is None:
            return range(len(video))  # in v1, only the rows name it
        if share.rows == len(video) and half < abs(share.last_end - video.seconds[-1] - 2 * half) < math.inf:
            return range(share.first_row, share.first_row + episode.length)  # the spans count by another clock
        for other, seconds in share.overlaps.items():
            if seconds > 3 * half and self.options.reader_version > 1:
                raise DataError(f"{span.file}: the metadata gives episodes {episode.index} and {other} the same frames")
        return range(*video.seconds.searchsorted([span.start - half, span.end - half]))

    def _by_time(
        self, video: Video, own: range, nearest: np.ndarray, seconds: np.ndarray, episode: Episode, readable: list[int]
    ) -> np.ndarray:
        """Return each row's frame. If one has none, put those of the rows before it in `readable`, and raise."""
        half = 0.5 / video.rate
        errors = abs(np.append(video.seconds, np.inf)[nearest] - seconds)
        counts = f"episode {episode.index} has {len(seconds):,} rows and {len(own):,} frames"
        outside = (nearest < own.start) | (nearest >= own.stop)
        if self.options.reader_version == 1 and own and (errors <= half).all():
            return nearest.clip(own.start, own.stop - 1)  # a run that began on this episode must be able to go on
        if len(absent := np.flatnonzero(outside | ~(errors <= half * (1 + 1e-6)))):
            shared = own.stop == len(video) and own.start > 0
            doubt = ". If the frames were lost earlier in the file, the episodes before are shifted too" * shared
            cause = f"the video may be cut short, or its encoder dropped frames: {counts}{doubt}"
            readable += nearest[: absent[0]].tolist()
            raise DataError(f"{video.path}: no frame at {seconds[absent[0]]:.3f} s; {cause}")
        if errors.max() > _ON_TIME * half:
            text = f"{counts} in {video.path.name}, at other times. Each row gets the frame nearest to its timestamp"
            self.options.say_of(logging.WARNING, self.root, text, topic=f"{self.root}: nearest frames")
        return nearest


def _until_fault(file: Path, readable: list[int], fault: str) -> Iterator[np.ndarray]:
    yield from open_video(file).frames(np.array(readable)) if readable else ()
    raise DataError(fault)


def embedded_clip(files: Sequence[Path], feature: str, rows: np.ndarray, options: ReadOptions) -> Clip:
    """Return the frames that some rows of the tables hold."""
    selection = feature.encode() + rows.tobytes()
    if _has_16_bits(_first_frame(files[0], feature)):
        options.corrected(f"the 16-bit values of {feature!r} were clipped at 255")
        selection += b" upper bits"
    decode = partial(_embedded_frames, files, feature, rows)
    return Clip(source=f"{files[0]}, {feature!r}", count=len(rows), decode=decode, files=files, selection=selection)


def _embedded_frames(files: Sequence[Path], feature: str, rows: np.ndarray) -> Iterator[np.ndarray]:
    with reading(files[0]):
        column = pa.concat_tables([read_table(file, only=feature) for file in files])[feature]
        for row in rows.tolist():
            source = f"{files[0]}, {feature!r}, row {row}"
            if not (data := (column[row].as_py() or {}).get("bytes")):
                raise DataError(f"{source}: the frame is not embedded")
            yield decode_image(data, source)
