"""NumPy's `.npz` archives, with arrays under D4RL's names or Gymnasium's."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats import d4rl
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
    with reading(path, *_DAMAGE), zipfile.ZipFile(path) as archive:
        yield from d4rl.recordings(_members(archive, path), path, request)


def arrays_in(path: Path) -> dict[str, np.ndarray]:
    with reading(path, *_DAMAGE), zipfile.ZipFile(path) as archive:
        return {name: member[()] for name, member in _members(archive, path).items()}


def _members(archive: zipfile.ZipFile, path: Path) -> dict[str, "_Member"]:
    return {entry.filename.removesuffix(".npy"): _Member(archive, entry, path) for entry in archive.infolist()}


class _Member:
    """An array whose rows are unpacked when they are asked for. NumPy itself reads all or none."""

    def __init__(self, archive: zipfile.ZipFile, entry: zipfile.ZipInfo, path: Path) -> None:
        self.file = archive.open(entry)
        old = np.lib.format.read_magic(self.file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        self.shape, self.by_columns, self.dtype = read_header(self.file)
        self.start, self.nbytes = self.file.tell(), math.prod(self.shape) * self.dtype.itemsize
        self.whole: np.ndarray | None = None
        if self.dtype.hasobject:
            raise DataError(f"{path}: {entry.filename[:-4]!r} holds pickled objects, which are never loaded")

    def __getitem__(self, rows: Any) -> np.ndarray:
        if (self.by_columns or rows == ()) and self.whole is None:
            self.file.seek(0)
            self.whole = np.lib.format.read_array(self.file)
        if self.whole is not None:
            return self.whole[rows]
        first, stop, _ = rows.indices(self.shape[0])
        row_bytes = self.nbytes // max(1, self.shape[0])
        self.file.seek(self.start + first * row_bytes)
        data = bytearray(self.file.read((stop - first) * row_bytes))
        return np.frombuffer(data, self.dtype).reshape(stop - first, *self.shape[1:])
