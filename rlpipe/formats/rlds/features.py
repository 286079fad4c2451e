"""Read the columns that TFDS's `features.json` declares, and decode their values."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats.io import limits
from rlpipe.formats.io.errors import listing, reading
from rlpipe.formats.io.frames import as_rgb, decode_image, lazy_frames
from rlpipe.formats.io.text import parse_metadata, read_text
from rlpipe.formats.io.tfrecord import Record
from rlpipe.schema import LazyFrames

_STEPS = "steps/"
_TYPES = {"string": "O", "object": "O", "str": "O", "half": "float16", "double": "float64"}
_SHORTEST_TEXT = 32
_UNKNOWN_SIDE = 2**10  # stands for an image's side where only the image itself gives it


@dataclass(frozen=True)
class Feature:
    """A column. Its shape starts with 0, for the steps."""

    key: str
    """Its key in a record."""
    shape: tuple[int, ...]
    dtype: np.dtype
    encoding: str
    """`none` for a flat list of values. Otherwise each step has one item: `bytes`, `zlib` or `image`."""
    text_width: int = 0
    """For a text that is stored as numbers, one for each byte: how many a step has, with the zeros that pad it."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def per_step(self) -> bool:
        """Whether it belongs to a step, and not to the whole episode."""
        return self.key.startswith(_STEPS)

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    def count(self, values: Sequence[Any]) -> float:
        """Return the number of steps that its stored values make."""
        return len(values) / (self.text_width or self.width) if self.encoding == "none" else len(values)

    def array(self, values: Sequence[Any]) -> np.ndarray:
        if self.text_width:
            rows = np.array(values, np.int64).astype(np.uint8).reshape(-1, self.text_width)
            return np.array([row.tobytes().rstrip(b"\0").decode(errors="replace") for row in rows], object)
        if self.dtype == object:
            return np.array([text.decode(errors="replace") for text in values], object)
        if self.encoding == "none":  # TFDS stores all floats as float32, and all else as int64
            array = np.array(values, np.float32 if self.dtype.kind == "f" else np.int64)
            return (array if self.dtype.kind == "f" else array.astype(self.dtype)).reshape(-1, *self.shape[1:])
        limits.require_memory(self.key, 2 * len(values) * self.width * self.dtype.itemsize)
        return np.array([self._tensor(data) for data in values], self.dtype).reshape(-1, *self.shape[1:])

    def _tensor(self, data: bytes) -> np.ndarray:
        if self.encoding == "zlib":
            data = zlib.decompressobj().decompress(data, (self.width + 1) * self.dtype.itemsize)
        return np.frombuffer(data, self.dtype).reshape(self.shape[1:])

    def frames(self, record: Record, payload: bytes, values: Sequence[Any], rows: range) -> LazyFrames:
        """Return some steps' frames. Only their places in the file are kept."""
        source, name = f"{record}, {self.key!r}", f"{self.key} of record {record.number}"
        if self.encoding != "image":
            limits.require_frame(source, *sorted(self.shape[1:])[-2:])
        if self.encoding == "none":
            return lazy_frames(partial(self._listed_frames, record), rows, file=record.file, name=name)
        spans, place = np.empty((len(values), 2), np.int64), max(0, payload.find(self.key.encode()))
        for step, data in enumerate(values):
            # protobuf does not say where a value lay, but any place that has the same bytes will do.
            if (place := payload.find(data, place)) < 0:
                place = payload.index(data)
            spans[step], place = (record.start + place, len(data)), place + len(data)
        return lazy_frames(partial(self._stored_frames, record, spans), rows, file=record.file, name=name)

    def _stored_frames(self, record: Record, spans: np.ndarray, rows: range) -> Iterator[np.ndarray]:
        with reading(record), record.file.open("rb") as file:
            for row in rows:
                file.seek(spans[row, 0])
                data, source = file.read(spans[row, 1]), f"{record}, {self.key!r}, step {row}"
                yield decode_image(data, source) if self.encoding == "image" else as_rgb(self._tensor(data), source)

    def _listed_frames(self, record: Record, rows: range) -> Iterator[np.ndarray]:
        values = record.read()[1](self.key)[rows.start * self.width : rows.stop * self.width]
        for frame in self.array(values):
            yield as_rgb(frame, f"{record}, {self.key!r}")


def read_features(file: Path) -> tuple[dict[str, Feature], dict[str, str]]:
    """Return the columns by their names, and why the others cannot be read. A step's names lack `steps/`."""
    features, unread = {}, {}
    with reading(file):
        tree = parse_metadata(read_text(file), file)
        if "featuresDict" not in tree:
            raise DataError(f"{file} is in a layout older than TFDS 4.5. Save it again with a later TFDS")
        members = dict(tree["featuresDict"]["features"])
        if "sequence" not in (steps := members.pop("steps", {})):
            raise DataError(
                f"{file} declares no sequence of 'steps', so this is not RLDS. It has {listing([*members])}"
            )
        leaves = {key.removeprefix(_STEPS): (key, leaf) for key, leaf in _leaves("steps", steps["sequence"]["feature"])}
        for key, leaf in (pair for name in members for pair in _leaves(name, members[name])):
            leaves[f"episode/{key}" if key in leaves else key] = key, leaf
        for name, (key, leaf) in sorted(leaves.items()):
            if feature := _feature(key, leaf):
                features[name] = feature
            else:
                unread[name] = "it is not an image, a text or the same count of numbers in every step"
    return features, unread


def _leaves(key: str, node: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if "featuresDict" not in node:
        yield key, node
    for name, member in node.get("featuresDict", {}).get("features", {}).items():
        yield from _leaves(f"{key}/{name}", member)


def _feature(key: str, node: Mapping[str, Any]) -> Feature | None:
    if "text" in node or "classLabel" in node:
        return Feature(key, (0,), np.dtype(object if "text" in node else np.int64), "none")
    if (spec := node.get("image") or node.get("tensor")) is None or spec["dtype"] == "bfloat16":
        return None
    sides = [int(side) for side in spec.get("shape", {}).get("dimensions", ())]
    dtype = np.dtype(_TYPES.get(spec["dtype"], spec["dtype"]))
    if "image" in node:
        height, width, channels = (_UNKNOWN_SIDE if side < 0 else side for side in sides)
        return Feature(key, (0, height, width, 3 if channels == _UNKNOWN_SIDE else channels), dtype, "image")
    if min(sides, default=1) < 1 or dtype.kind not in "biufO" or (dtype.kind == "O" and math.prod(sides) > 1):
        return None
    encoding = (spec.get("encoding") or "none").lower()
    is_bytes = encoding == "none" and dtype in (np.int32, np.uint8) and len(sides) == 1 and sides[0] >= _SHORTEST_TEXT
    if is_bytes and key.endswith("/observation/instruction"):  # as in Language Table
        return Feature(key, (0,), np.dtype(object), encoding, text_width=sides[0])
    return Feature(key, (0, *sides), dtype, encoding)
