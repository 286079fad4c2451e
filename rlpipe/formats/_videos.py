"""Pick frames out of a video by their times."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats._limits import MOST_PIXELS, require_frame
from rlpipe.formats._shared import reading

_CONTAINERS = (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"moof", b"traf")
_COUNTS = {b"stsz": 8, b"stz2": 8, b"trun": 4}  # where in these boxes the number of frames stands


def frames_at(path: Path, seconds: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the frame within half a period of each of the rising times, so that rounding cannot shift a row."""
    with reading(path), path.open("rb") as file:
        if (count := _declared_frames(file, 0, size := path.stat().st_size)) > size:
            raise DataError(f"{path} declares {count:,} frames, past the limit of one for each of its {size:,} bytes")
    # Naming the container keeps a playlist in disguise from opening other files or addresses.
    # A relative path with a colon would pass for an address, too.
    limit = {"max_pixels": str(MOST_PIXELS)}
    with reading(path), av.open(path.absolute(), format="mp4", options=limit, metadata_errors="replace") as container:
        stream = container.streams.video[0]
        if stream.height and stream.width:
            require_frame(path, stream.height, stream.width)
        stream.codec_context.options = limit
        half = 0.5 / float(stream.guessed_rate or stream.average_rate or 1)
        container.seek(int(max(seconds[0] - half, 0) / (stream.time_base or 1)), stream=stream)
        decoded = container.decode(stream)
        frame = next(decoded, None)
        for second in seconds.tolist():
            while frame is not None and frame.time < second - half:
                frame = next(decoded, None)
            if frame is None or not frame.time <= second + half:
                raise DataError(f"{path}: no frame at {second:.3f} s; the video may be cut short")
            yield frame.to_ndarray(format="rgb24")


def _declared_frames(file: BinaryIO, start: int, end: int) -> int:
    """Add up the counts in an MP4 file's boxes. FFmpeg builds an index of that length before it reads any frame."""
    count = 0
    while start + 8 <= end:
        file.seek(start)
        head = file.read(28).ljust(28, b"\0")
        size, kind, long_size = struct.unpack_from(">I4sQ", head)
        size, header = (long_size, 16) if size == 1 else (size or end - start, 8)
        if kind in _CONTAINERS:
            count += _declared_frames(file, start + header, min(end, start + size))
        elif kind in _COUNTS:
            count += struct.unpack_from(">I", head, header + _COUNTS[kind])[0]
        if size < header:
            break
        start += size
    return count
