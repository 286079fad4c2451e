"""What readers share: opening files, and the wording of their errors."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

from rlpipe.errors import DataError


@contextmanager
def reading(source: object, *damage: type[Exception]) -> Iterator[None]:
    """Name `source` in an error of the system's, or in one of those by which a library reports `damage`."""
    causes: tuple[type[Exception], ...] = (OSError, *damage)
    try:
        yield
    except DataError:
        raise
    except causes as error:
        raise DataError(f"{source}: cannot be read; it may be cut short or damaged ({error})") from error


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    with reading(path, RuntimeError, KeyError, ValueError), h5py.File(path, "r", locking=False) as file:
        yield file


def decode_image(data: bytes, source: str) -> np.ndarray:
    """Return a JPEG's or a PNG's pixels, with shape (H, W, 3)."""
    with reading(source, SyntaxError, Image.DecompressionBombError):
        image = Image.open(io.BytesIO(data), formats=["JPEG", "PNG"])
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def join(name: str, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Lay the arrays of several files or episodes end to end."""
    (first, model), *others = arrays.items()
    for source, array in others:
        if array.shape[1:] != model.shape[1:]:
            raise DataError(f"{source}: {name!r} has rows of shape {array.shape[1:]}, but {model.shape[1:]} in {first}")
    return np.concatenate(list(arrays.values()))


def listing(items: Sequence[object], most: int = 12) -> str:
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return (", ".join(map(str, items[:most])) or "nothing") + rest


def missing_keys(source: object, missing: Iterable[str], found: Iterable[object]) -> DataError:
    return DataError(
        f"{source}: missing key {', '.join(map(repr, missing))}. Found: {listing(sorted(map(str, found)))}"
    )
