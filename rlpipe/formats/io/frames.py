"""Decode single frames, and defer the decoding of many."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import JpegImagePlugin, PngImagePlugin

from rlpipe.errors import DataError
from rlpipe.formats.io.errors import reading
from rlpipe.formats.io.limits import require_frame
from rlpipe.schema import Clip, LazyFrames


def lazy_frames(decode: Callable[[range], Iterator[np.ndarray]], rows: range, *, file: Path, name: str) -> LazyFrames:
    """Return the frames `name` of a file from which `decode` can read any range of them."""

    def take(places: np.ndarray) -> Iterator[np.ndarray]:
        for run in np.split(places, np.flatnonzero(np.diff(places) != 1) + 1):
            yield from decode(rows[run[0] : run[-1] + 1])

    clip = Clip(
        source=f"{file}, {name!r}",
        count=len(rows),
        decode=partial(decode, rows),
        take=take,
        files=[file],
        selection=f"{name} {rows.start} {rows.stop}".encode(),
    )
    return LazyFrames([clip])


def as_rgb(frame: np.ndarray, source: str) -> np.ndarray:
    """Return a grey or a channels-first frame with shape (H, W, 3)."""
    if frame.shape[2:] in ((), (1,)) and frame.ndim > 1:
        return np.repeat(np.atleast_3d(frame), 3, axis=2)
    if frame.ndim != 3 or 3 not in (frame.shape[0], frame.shape[2]):
        raise DataError(f"{source} has the shape {frame.shape}, and is neither grey nor RGB")
    return frame if frame.shape[2] == 3 else frame.transpose(1, 2, 0)


def decode_image(data: bytes, source: str) -> np.ndarray:
    """Return a JPEG's or a PNG's pixels, with shape (H, W, 3). Of 16-bit values, the upper 8 bits are kept."""
    with reading(source):
        # `Image.open` would apply a size limit of its own first, with a warning.
        kind = PngImagePlugin.PngImageFile if data.startswith(b"\x89PNG") else JpegImagePlugin.JpegImageFile
        image = kind(io.BytesIO(data))
        require_frame(source, image.height, image.width)
        if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip at 255
            return as_rgb((np.asarray(image) >> 8).astype(np.uint8), source)
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def is_16_bit(data: bytes) -> bool:
    """Tell whether an encoded image is a PNG with 16 bits per value, in grey or in colour."""
    if not data.startswith(b"\x89PNG"):
        return False
    with reading("a PNG"):
        return ";16" in str(PngImagePlugin.PngImageFile(io.BytesIO(data)).tile)
