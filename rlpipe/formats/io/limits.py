"""All limits on what a data set may ask for. They apply to the sizes that the libraries report, before reading."""

import contextlib
import math
import re
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.errors import DataError

LARGEST_RECORD = 2 * 10**9
"""Bytes in a JSON file or line, or in one of RLlib's packed cells."""
MOST_UNWRITTEN = 10**9
"""Bytes of an HDF5 or zarr array that were never written, and that its library would fill in."""
MOST_PIXELS = 2**25
MOST_EPISODES = 10**7
MOST_GROUPS = 10**4
"""HDF5 groups beneath one episode."""
DEEPEST = 32

# Memory that a file's sizes do not show: a row's number and flags, and a library's record of a chunk.
ROW_BYTES = 16
CHUNK_BYTES = 2**12

_JSON_GROWTH = 10  # from text to Python's objects
_BETWEEN_LOOKS = 2**26
_since_look = 0


class NoMemory(DataError):
    """The data needs more memory than there is. It is never skipped as damage, as a larger machine would read it."""


def require_memory(source: object, size: int) -> None:
    """Refuse `size` bytes that this process cannot get. Measuring is slow, so many small sizes are checked together."""
    global _since_look
    _since_look += size
    if _since_look > _BETWEEN_LOOKS:
        _since_look = 0
        if size + _BETWEEN_LOOKS > (left := memory_left()):
            raise NoMemory(
                f"{source} needs {_amount(size)} more memory, past the limit of this process, which has "
                f"{_amount(max(0, left - _BETWEEN_LOOKS))} left. Load fewer files at a time (data.window)"
            )


def require_written(
    source: object, array: Any, chunks: Sequence[int], written_share: Callable[[list[int]], float]
) -> None:
    """Refuse an array of which too much was never written, as when its shape is damaged.

    `written_share` gets the number of chunks along each axis. It is called only for an array that is large enough.
    """
    grid = [-(-side // max(1, chunk)) for side, chunk in zip(array.shape, chunks, strict=True)]
    size = max(loaded_bytes(array), CHUNK_BYTES * math.prod(grid))
    if size > MOST_UNWRITTEN and (unwritten := size * (1 - written_share(grid))) > MOST_UNWRITTEN:
        raise DataError(
            f"{source} has the shape {array.shape}, of which about {_amount(unwritten)} were never written. "
            f"The limit is {_amount(MOST_UNWRITTEN)}. If the shape is right, write all of its values"
        )


def require_text(source: object, size: int) -> None:
    if size > LARGEST_RECORD:
        raise too_long(source)
    require_memory(source, _JSON_GROWTH * size)


def require_deflated(archive: object, entry: zipfile.ZipInfo) -> None:
    """Refuse a zip member that is neither stored nor deflated, since Python would not stop at its declared size."""
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise DataError(
            f"{archive}: {entry.filename!r} is packed by a method whose size has no limit. Zip it again, with deflate"
        )


def array_bytes(shape: Sequence[int], dtype: np.dtype) -> int:
    """Return an array's size. Its rows count even if they are empty."""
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
