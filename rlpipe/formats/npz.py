"""Read NumPy's `.npz` archives, or a folder of them, with arrays under D4RL's names or Gymnasium's."""

import io
import math
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats import flat
from rlpipe.formats.io.errors import reading
from rlpipe.formats.io.limits import array_bytes, loaded_bytes, require_deflated, require_memory
from rlpipe.formats.io.paths import by_number, require_inside
from rlpipe.formats.reader import NoSteps, Rank, ReadOptions
from rlpipe.schema import Recording

TITLE = "NumPy .npz"
RANK = Rank.FALLBACK  # a folder in another format may hold some too

_LONGEST_HEADER = 2**16


def matches(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return path.is_dir() and bool(parts(path, ReadOptions()))
    with zipfile.ZipFile(path) as archive:
        return {Path(entry.filename).suffix for entry in _entries(archive)} == {".npy"}


def parts(path: Path, options: ReadOptions) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(
        (file for file in path.iterdir() if file.suffix.lower() == ".npz" and file.name[0] != "."), key=by_number
    )


def read(path: Path, options: ReadOptions) -> Iterator[Recording]:
    if path.is_dir() or options.in_glob:
        yield from options.each(options.parts or parts(path, options), partial(_file_of_folder, options=options))
        return
    with zipfile.ZipFile(path) as archive:
        yield from flat.recordings(_members(archive, path), path, options)


def _file_of_folder(file: Path, options: ReadOptions) -> Recording:
    """Read it whole, so that it is skipped whole if it is damaged. Without flags or ids, it is one episode."""
    arrays = arrays_in(file)
    if all(not array.size for array in arrays.values() if array.ndim):
        raise NoSteps(file)
    return flat.parse(arrays, str(file), options, needs_ends=False)


def arrays_in(path: Path) -> dict[str, np.ndarray]:
    """Read all arrays of a file, and never a pickled object."""
    with reading(path):
        require_inside(path)
        with zipfile.ZipFile(path) as archive:
            return {name: np.asarray(member[()]) for name, member in _members(archive, path).items()}


def _entries(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    return [entry for entry in archive.infolist() if not entry.filename.startswith((".DS_Store", "__MACOSX/"))]


def _members(archive: zipfile.ZipFile, path: Path) -> dict[str, "_Member"]:
    entries = _entries(archive)
    return {entry.filename.removesuffix(".npy"): _Member(archive, entry, path) for entry in entries}


class _Member:
    """An array whose rows are unpacked when they are asked for. NumPy itself reads all or none."""

    def __init__(self, archive: zipfile.ZipFile, entry: zipfile.ZipInfo, path: Path) -> None:
        require_deflated(path, entry)
        self.file, self.source = archive.open(entry), f"{path}: {entry.filename[:-4]!r}"
        header = io.BytesIO(self.file.read(_LONGEST_HEADER))
        old = np.lib.format.read_magic(header) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        self.shape, self.by_columns, self.dtype = read_header(header)
        self.start, self.nbytes = header.tell(), array_bytes(self.shape, self.dtype)
        self.whole: np.ndarray | None = None
        if self.dtype.hasobject:
            raise DataError(f"{self.source} holds pickled objects, which are never loaded")
        if self.start + math.prod(self.shape) * self.dtype.itemsize > entry.file_size:
            raise DataError(f"{self.source} is cut short: {entry.file_size:,} bytes for the shape {self.shape}")

    def __getitem__(self, rows: Any) -> np.ndarray:
        if (self.by_columns or rows == ()) and self.whole is None:
            require_memory(self.source, loaded_bytes(self))
            self.file.seek(0)
            self.whole = np.lib.format.read_array(self.file)
        if self.whole is not None:
            return self.whole[rows]
        first, stop, _ = rows.indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        require_memory(self.source, 2 * (stop - first) * loaded_bytes(self) // max(1, self.shape[0]))
        self.file.seek(self.start + first * row_bytes)
        data = bytearray(self.file.read((stop - first) * row_bytes))
        return np.frombuffer(data, self.dtype).reshape(stop - first, *self.shape[1:])
