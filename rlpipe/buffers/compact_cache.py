"""Encode a camera's frames again, so that each can be decoded alone.

A file holds one JPEG per frame, and then each frame's position and size as little-endian 64-bit numbers.
"""

import hashlib
import io
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from rlpipe.buffers.frame_cache import CacheEntry, free_bytes
from rlpipe.errors import DataError
from rlpipe.files import atomic, file_lock
from rlpipe.formats.io.errors import reading
from rlpipe.formats.io.frames import decode_image
from rlpipe.schema import Clip

_FORMAT = 1
"""It covers the JPEG settings too, since they decide the pixels."""
_JPEG = {"quality": 90, "subsampling": "4:2:0"}
_PLACE = np.dtype(("<i8", 2))
_BETWEEN_LOOKS = 1000


def compact_digest(entry: CacheEntry) -> bytes:
    """Return what stands for the encoded frames in a fingerprint. They differ from the source's."""
    return hashlib.sha256(f"compact {_FORMAT}".encode() + entry.digest).digest()


def compact_clip(entry: CacheEntry) -> Clip:
    """Return all the entry's frames, resized already, from a file that is built if it is not there."""
    path, count = entry.path.with_name(f"{entry.digest.hex()[:32]}.v{_FORMAT}.jpegs"), entry.shape[0]
    if (places := _places(path, count)) is None:
        free_bytes([])  # makes the folder
        with file_lock(path):
            if (places := _places(path, count)) is None:  # another run may have had the lock first
                places = _build(entry, path)
    take = partial(_frames, path, places)
    decode = partial(take, np.arange(count))
    return Clip(source=str(path), count=count, decode=decode, take=take, files=[path], selection=b"")


def _places(path: Path, count: int) -> np.ndarray | None:
    """Return the index at the end of a file, unless that is absent or cut short."""
    if not path.is_file() or (end := path.stat().st_size - count * _PLACE.itemsize) < 0:
        return None
    places = np.fromfile(path, _PLACE, offset=end)
    return places if places[:, 1].sum() == places.sum(1).max() == end else None


def _build(entry: CacheEntry, path: Path) -> np.ndarray:
    places, writing = np.zeros(entry.shape[0], _PLACE), threading.Lock()

    def write(number: int, pixels: np.ndarray) -> None:
        if number % _BETWEEN_LOOKS == 0 and not free_bytes([]):  # the size is known only afterwards
            raise DataError(f"{path.parent} has no room for the compact cache. Move RLPIPE_HOME, or use frames=video")
        Image.fromarray(pixels.transpose(1, 2, 0)).save(encoded := io.BytesIO(), "JPEG", **_JPEG)
        with writing:
            places[number] = file.tell(), file.write(encoded.getbuffer())

    with atomic(path) as partial_path, partial_path.open("wb") as file:
        entry.decode_all("Encoding", write)
        file.write(places.data)
    return places


def _frames(path: Path, places: np.ndarray, numbers: np.ndarray) -> Iterator[np.ndarray]:
    with reading(path), path.open("rb") as file:
        for position, size in places[numbers].tolist():
            file.seek(position)
            yield decode_image(file.read(size), f"{path}, which you may delete to have it rebuilt")
