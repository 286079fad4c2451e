"""NumPy's `.npz` archives, with arrays under D4RL's names or Gymnasium's."""

import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats._named import parse
from rlpipe.formats._request import Request
from rlpipe.formats._shared import reading
from rlpipe.schema import Recording

NAME = "NumPy .npz"

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, tokenize.TokenError)


def matches(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return {Path(name).suffix for name in archive.namelist()} == {".npy"}


def read(path: Path, request: Request) -> Iterator[Recording]:
    yield parse(arrays_in(path), str(path))


def arrays_in(path: Path) -> dict[str, np.ndarray]:
    arrays = {}
    with reading(path, *_DAMAGE), np.load(path, allow_pickle=False) as archive:
        for name in archive.files:
            try:
                arrays[name] = archive[name]
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                raise DataError(f"{path}: {name!r} holds pickled objects, which are never loaded") from None
    return arrays
