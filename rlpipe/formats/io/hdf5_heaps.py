"""Refuse the two kinds of damage over which the HDF5 library would loop for ever, and could not be interrupted.

A local heap holds the names in a group, and a global heap holds texts and ragged rows. Neither has a checksum.
"""

import io
import os
import struct
from typing import Any, BinaryIO

_CONTINUATION, _SYMBOL_TABLE = 0x10, 0x11
_HEADER = struct.Struct("<H6xQ")  # a global heap object's number and size. The heap's own header is as long.


def require_local_heap(file: BinaryIO, base: int, group: int) -> None:
    """Refuse the group whose header is at the address `group` if its heap's list of free blocks is a circle."""

    def numbers(code: str, place: int) -> tuple[int, ...]:
        file.seek(base + place)
        return struct.unpack(code, file.read(struct.calcsize(code)))

    version, size = numbers("<B7xI", group)
    blocks = [(group + 16, size)] if version == 1 else []  # later versions have checksums
    for place, size in blocks:
        end = place + size
        while place + 24 <= end:
            kind, length, first, second = numbers("<HH4xQQ", place)
            place += 8 + length
            if kind == _CONTINUATION and (first, second) not in blocks:
                blocks.append((first, second))
            elif kind == _SYMBOL_TABLE:
                (heap_size, free, data), seen = numbers("<8xQQQ", second), set()
                while free != 1 and free < heap_size:  # 1 ends the list
                    if free in seen:
                        raise OSError(f"the heap at byte {second:,} runs in a circle")
                    seen.add(free)
                    (free,) = numbers("<Q", data + free)
                return


class CheckedFile(io.FileIO):
    """A file for h5py that checks each global heap as the library reads it. It is slow, so numbers bypass it."""

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        if count >= _HEADER.size and (header := bytes(memoryview(buffer)[: _HEADER.size])).startswith(b"GCOL\x01"):
            start, place = self.tell() - count, _HEADER.size
            self.seek(start)
            heap = self.read(min(_HEADER.unpack(header)[1], os.fstat(self.fileno()).st_size))
            self.seek(start + count)
            while place + _HEADER.size <= len(heap):
                number, length = _HEADER.unpack_from(heap, place)
                step = _HEADER.size + length + -length % 8 if number else length  # number 0 is the free space
                if not 0 < step <= len(heap) - place:
                    raise OSError(f"the sizes in the heap at byte {start:,} do not add up")
                place += step
        return count
