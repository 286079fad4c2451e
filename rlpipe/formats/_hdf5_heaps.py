"""Check an HDF5 file's heaps, since the library loops for ever over a damaged one.

Global heaps hold texts and ragged rows. A local heap holds the names in a group.
"""

import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import h5py

_SMALL = 2**19
_MARK = b"GCOL\x01"
_HEADER = struct.Struct("<H6xQ")  # an object's number, and its size. The heap's own header is as long.
_CONTINUATION, _SYMBOL_TABLE = 0x10, 0x11
_END_OF_LIST = 1


def require_local_heap(file: BinaryIO, base: int, address: int) -> None:
    """Check the object whose header is at `address`. The newer kind of header goes with groups that have none."""

    def numbers(code: str, place: int) -> tuple[int, ...]:
        file.seek(base + place)
        return struct.unpack(code, file.read(struct.calcsize(code)))

    version, size = numbers("<B7xI", address)
    blocks = [(address + 16, size)] if version == 1 else []
    for place, size in blocks:
        end = place + size
        while place + 24 <= end:
            kind, length, first, second = numbers("<HH4xQQ", place)
            place += 8 + length
            if kind == _CONTINUATION and (first, second) not in blocks:
                blocks.append((first, second))
            elif kind == _SYMBOL_TABLE:
                heap_size, free, data = numbers("<8xQQQ", second)
                seen = set()
                while free != _END_OF_LIST and free < heap_size:
                    if free in seen:
                        raise OSError(f"the heap at byte {second:,} runs in a circle")
                    seen.add(free)
                    (free,) = numbers("<Q", data + free)
                return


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
            self.seek(start)
            heap = self.read(size)
            self.seek(start + count)
            if not _is_whole(memoryview(heap)):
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
