"""Read an array of a zarr v2 store within the limits."""

import bz2
import gzip
import io
import lzma
import math
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.errors import DataError, import_extra
from rlpipe.formats._limits import Allowance, array_bytes, loaded_bytes
from rlpipe.formats._shared import parse_metadata, read_text, reading

_ABSENT_CHUNK_BYTES = 2**14  # zarr still keeps a task for each


def _zstd_size(data: bytes, most: int) -> int:
    import pyarrow as pa

    return len(pa.input_stream(pa.py_buffer(data), compression="zstd").read(most))


# The codecs that are admitted, since others can unpickle. Each tells a chunk's true size, counting up to `most`.
_SIZES: dict[str, Callable[[bytes, int], int]] = {
    "blosc": lambda data, most: int.from_bytes(data[4:8], "little"),
    "lz4": lambda data, most: int.from_bytes(data[:4], "little"),
    "zstd": _zstd_size,
    "zlib": lambda data, most: len(zlib.decompressobj().decompress(data, most)),
    "gzip": lambda data, most: len(gzip.GzipFile(fileobj=io.BytesIO(data)).read(most)),
    "bz2": lambda data, most: len(bz2.BZ2File(io.BytesIO(data)).read(most)),
    "lzma": lambda data, most: len(lzma.LZMAFile(io.BytesIO(data)).read(most)),  # noqa: SIM115
}


class Array:
    """Declare it once all of the store's arrays are made, and then index it with slices of rows."""

    def __init__(self, folder: Path, allowance: Allowance) -> None:
        self.folder, self.allowance = folder, allowance
        with reading(folder):
            header = parse_metadata(read_text(folder / ".zarray", allowance), folder / ".zarray")
            self.codecs = [codec["id"] for codec in (*(header.get("filters") or ()), header["compressor"]) if codec]
            self.dtype = np.dtype(header["dtype"])
            if len(self.codecs) > 1 or set(self.codecs) - set(_SIZES) or self.dtype.kind not in "biuf":
                raise DataError(f"{folder}: refused to load {self.dtype} with the codecs {self.codecs}")
            self.shape, self.chunks = (tuple(map(int, header[name])) for name in ("shape", "chunks"))
            self.ndim, self.nbytes = len(self.shape), array_bytes(self.shape, self.dtype)
            self._grid = [-(-side // chunk) for side, chunk in zip(self.shape, self.chunks, strict=True)]
            self._header = header
            self._bands: dict[int, list[Path]] = {}
            """The chunks' files, by their place along the rows."""
            for path, place in self._chunk_files(folder, ()):
                self._bands.setdefault(place[0], []).append(path)
            self.files = sorted(path for band in self._bands.values() for path in band)

    def _chunk_files(self, folder: Path, outer: tuple[int, ...]) -> Iterator[tuple[Path, tuple[int, ...]]]:
        """Yield each with its place in the grid. A name is all of that place, or one level of it."""
        for path in folder.iterdir():
            if re.fullmatch(r"[0-9]+(\.[0-9]+)*", path.name):
                self.allowance.admit(path)
                if len(place := (*outer, *map(int, path.name.split(".")))) < self.ndim and path.is_dir():
                    yield from self._chunk_files(path, place)
                elif len(place) == self.ndim and all(map(int.__lt__, place, self._grid)):
                    yield path, place

    def declare(self, *, whole: bool) -> None:
        """zarr reads an absent chunk as zeros, which would pass for data where all must be there."""
        count, chunk = math.prod(self._grid), array_bytes(self.chunks, self.dtype)
        absent = _ABSENT_CHUNK_BYTES * (count - len(self.files))
        self.allowance.declare(self.folder, max(self.nbytes, chunk, absent), loaded_bytes(self))
        if whole and len(self.files) < count:
            raise DataError(f"{self.folder}: only {len(self.files)} of its {count} chunks are there")
        zarr = import_extra("zarr", "pusht")
        with reading(self.folder):
            # From the header that was checked, so that zarr opens nothing but chunks.
            store = zarr.storage.StorePath(zarr.storage.LocalStore(self.folder, read_only=True))
            self._array: Any = zarr.Array.from_dict(store, self._header)

    def __getitem__(self, rows: slice) -> np.ndarray:
        with reading(self.folder):
            span, size = range(self.shape[0])[rows], math.prod(self.chunks) * self.dtype.itemsize
            self.allowance.hold(self.folder, 2 * size + loaded_bytes(self) * len(span) // max(1, self.shape[0]))
            for band in range(span.start // self.chunks[0], -(-span.stop // self.chunks[0])):
                for path in self._bands.get(band, ()):
                    data = path.read_bytes()
                    if (_SIZES[self.codecs[0]](data, size + 1) if self.codecs else len(data)) != size:
                        raise DataError(f"{path} is damaged: it does not unpack to its chunk's limit of {size:,} bytes")
                    # Blosc trusts its header, and would read past the end.
                    if self.codecs == ["blosc"] and int.from_bytes(data[12:16], "little") != len(data):
                        raise DataError(f"{path} is cut short or damaged")
            return self._array[rows]
