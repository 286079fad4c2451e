"""Open an HDF5 file for its texts and ragged rows. The library loops for ever over a damaged heap of those."""

import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

_SMALL = 2**19
_MARK = b"GCOL\x01"
_HEADER = struct.Struct("<H6xQ")  # an object's number, and its size. The heap's own header is as long.


@contextmanager
def open_checked(path: Path) -> Iterator[h5py.File]:
    """Every read then passes through Python, so numbers are better read otherwise."""
    with _Checked(path) as raw, h5py.File(raw, "r") as file:
        yield file


def has_whole_heaps(path: Path) -> bool:
    """Look through a small file, which is faster than opening it again. A large one is not vouched for."""
    if path.stat().st_size > _SMALL:
        return False
    data = memoryview(path.read_bytes())
    return all(_is_whole(data[mark.start() :]) for mark in re.finditer(_MARK, data))


class _Checked(io.FileIO):
    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        if count >= _HEADER.size and (header := bytes(memoryview(buffer)[: _HEADER.size])).startswith(_MARK):
            start, size = self.tell() - count, min(_HEADER.unpack(header)[1], os.fstat(self.fileno()).st_size)
            if not _is_whole(memoryview(os.pread(self.fileno(), size, start))):
                raise OSError(f"the sizes in the heap at byte {start:,} do not add up")
        return count


def _is_whole(heap: memoryview) -> bool:
    if len(heap) < _HEADER.size or (size := _HEADER.unpack_from(heap)[1]) > len(heap):
        return False
    place = _HEADER.size
    while place + _HEADER.size <= size:
        number, length = _HEADER.unpack_from(heap, place)
        step = _HEADER.size + length + -length % 8 if number else length  # number 0 is the free space
        if not 0 < step <= size - place:
            return False
        place += step
    return True
