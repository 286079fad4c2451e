"""How much a data set may ask for. Sizes are held against these limits before anything is unpacked."""

import contextlib
import math
import os
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats._paths import inside

FREELY_UNPACKED = 256 * 10**6
"""Bytes that any data set may unpack to."""
HIGHEST_RATIO = 800
"""Beyond those, how many times its files' size. Zeros deflate to a thousandth."""
LARGEST_RECORD = 2 * 10**9
"""Bytes in a JSON file or line, or in one of RLlib's packed cells."""
MOST_PIXELS = 2**25
MOST_EPISODES = 10**7
DEEPEST = 32

# What a file's own bytes do not show: the memory that a row's number and flags take, and a few Python objects.
ROW_BYTES = 16
RECORD_BYTES = 512

_BETWEEN_LOOKS = 2**26


class NoMemory(DataError):
    """Never skipped as damage: the part is whole, and a larger machine would read it."""


class Allowance:
    """The account of one reading: the files that it opened, and what they unpack to."""

    def __init__(self, source: Path, root: Path | None = None) -> None:
        """The data set is the `source` that the user named, and all that lies in `root`."""
        self.source, self.root = os.fspath(source), root or source
        self._files: set[str] = set()
        self._stored = self._unpacked = self._loaded = self._since_look = 0

    def admit(self, path: Path | str) -> None:
        """Call before opening a file. It must belong to the data set, and its size adds to what may be unpacked."""
        if (name := os.fspath(path)) not in self._files:
            self._stored += inside(Path(name) if name == self.source else self.root, name).st_size
            self._files.add(name)

    def declare(self, source: object, size: int, loaded: int = 0) -> None:
        """Count bytes that will be unpacked, at once or bit by bit. `loaded` is what they then grow to, if anything."""
        total = self._loaded + max(size, loaded)
        if total > FREELY_UNPACKED and self._unpacked + size > HIGHEST_RATIO * self._stored:
            raise DataError(
                f"{source} would unpack {_amount(self._stored)} of files to {_amount(total)} or more. The limit is "
                f"{HIGHEST_RATIO} times their size, or {_amount(FREELY_UNPACKED)} if that is more. "
                "If the data is real, save it without compression"
            )
        self._unpacked, self._loaded = self._unpacked + size, total

    def hold(self, source: object, size: int) -> None:
        """Call before bytes are read into memory."""
        self._since_look += size
        if self._since_look > _BETWEEN_LOOKS:
            self._since_look = 0
            if size + _BETWEEN_LOOKS > (left := memory_left()):
                raise NoMemory(
                    f"{source} needs {_amount(size)} more memory, past the limit of this process, which has "
                    f"{_amount(max(0, left - _BETWEEN_LOOKS))} left. Load fewer files at a time (data.window)"
                )

    def spend(self, source: object, size: int) -> None:
        self.declare(source, size)
        self.hold(source, size)

    def declare_zipped(self, archive: object, entry: zipfile.ZipInfo) -> None:
        """Python stops a deflated member at its declared size, but not one that is packed otherwise."""
        self.declare(source := f"{archive}: {entry.filename!r}", entry.file_size)
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DataError(f"{source} is packed by a method whose size has no limit. Zip it again, with deflate")


def array_bytes(shape: Sequence[int], dtype: np.dtype) -> int:
    """Rows count even if they are empty."""
    if min(shape, default=0) < 0:
        raise ValueError(f"an array has the shape {tuple(shape)}")
    return max(math.prod(shape) * dtype.itemsize, ROW_BYTES * (shape[0] if shape else 1))


def loaded_bytes(array: Any) -> int:
    """Return the memory that an unread array will take. Narrow numbers become float32, unless they are frames."""
    narrow = array.dtype.itemsize < 4 and len(array.shape) < 4
    return array.nbytes + 4 * math.prod(array.shape) * narrow


def require_frame(source: object, height: int, width: int) -> None:
    if not 0 < height * width <= MOST_PIXELS:
        raise DataError(f"{source}: frames of {width:,} by {height:,} pixels. The limit is 1 to {MOST_PIXELS:,} in all")


def require_episodes(source: object, count: int) -> int:
    if count > MOST_EPISODES:
        raise DataError(f"{source} declares {count:,} episodes. The limit is {MOST_EPISODES:,}")
    return count


def too_long(source: object) -> DataError:
    return DataError(f"{source} is longer than the limit of {_amount(LARGEST_RECORD)}")


def too_deep(source: object) -> DataError:
    return DataError(f"{source} nests deeper than the limit of {DEEPEST} levels, or holds itself")


def expanded_bytes(value: object, source: object) -> int:
    """Return about what a value takes if parts that it shares are written out. Refuse one that nests too deep."""
    seen: dict[tuple[int, int], int] = {}

    def measure(value: object, depth: int) -> int:
        if isinstance(value, np.ndarray):
            return array_bytes(value.shape, value.dtype)
        if not isinstance(value, dict | list | tuple | set | frozenset):
            return 8 + (len(value) if isinstance(value, str | bytes | bytearray) else 0)
        if depth >= DEEPEST:
            raise too_deep(source)
        if (key := (id(value), depth)) not in seen:
            members = (*value, *value.values()) if isinstance(value, dict) else value
            seen[key] = 64 + sum(8 if type(each) is float else measure(each, depth + 1) for each in members)
        return seen[key]

    return measure(value, 0)


def memory_left() -> float:
    """Return the most that this process could still get, whatever others use. It is known on Linux alone."""
    try:
        text = Path("/proc/meminfo").read_bytes() + Path("/proc/self/status").read_bytes()
        caps = dict(re.findall(rb"Max (data size|address space) +(\d+)", Path("/proc/self/limits").read_bytes()))
    except OSError:
        return math.inf
    sizes = {name: 1024 * int(size) for name, size in re.findall(rb"(\w+):\s+(\d+) kB", text)}
    machine = sizes[b"MemTotal"]
    with contextlib.suppress(OSError, ValueError):  # a container's share
        machine = min(machine, int(Path("/sys/fs/cgroup/memory.max").read_bytes()))
    return min(
        machine + sizes.get(b"SwapTotal", 0) - sizes.get(b"RssAnon", 0) - sizes.get(b"VmSwap", 0),
        float(caps.get(b"data size", math.inf)) - sizes.get(b"VmData", 0),
        float(caps.get(b"address space", math.inf)) - sizes.get(b"VmSize", 0),
    )


def _amount(size: float) -> str:
    size = min(size, 10**30)
    unit, name = next(pair for pair in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (0, "kB")) if size >= pair[0])
    return f"{size / (unit or 1e3):,.1f}".removesuffix(".0") + f" {name}"
