"""Open an HDF5 file for its texts and ragged rows. The library loops for ever over a damaged heap of those."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

_MARK = b"GCOL\x01"
_HEADER = struct.Struct("<H6xQ")  # an object's number, and its size. The heap's own header is as long.


@contextmanager
def open_checked(path: Path) -> Iterator[h5py.File]:
    """Every read then passes through Python, so numbers are better read otherwise."""
    with _Checked(path) as raw, h5py.File(raw, "r") as file:
        yield file


class _Checked(io.FileIO):
    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        if count >= _HEADER.size and (start := bytes(memoryview(buffer)[: _HEADER.size])).startswith(_MARK):
            self._require_whole(self.tell() - count, _HEADER.unpack(start)[1])
        return count

    def _require_whole(self, start: int, size: int) -> None:
        if size > os.fstat(self.fileno()).st_size:
            raise OSError(f"the heap at byte {start:,} is larger than the file")
        heap, place = os.pread(self.fileno(), size, start), _HEADER.size
        while place + _HEADER.size <= size:
            number, length = _HEADER.unpack_from(heap, place)
            step = _HEADER.size + length + -length % 8 if number else length  # number 0 is the free space
            if not 0 < step <= size - place:
                raise OSError(f"the sizes in the heap at byte {start:,} do not add up")
            place += step
