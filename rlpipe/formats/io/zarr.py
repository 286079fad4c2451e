"""Read an array of a zarr v2 store within the limits."""

import math
import multiprocessing
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.errors import DataError, import_extra
from rlpipe.formats.io.errors import reading
from rlpipe.formats.io.limits import array_bytes, loaded_bytes, require_memory, require_written
from rlpipe.formats.io.paths import require_inside
from rlpipe.formats.io.text import parse_metadata, read_text

_CODECS = {"blosc", "lz4", "zstd", "zlib", "gzip", "bz2", "lzma"}  # others can unpickle


class Array:
    """An array that is not read yet. Index it with a slice of rows."""

    def __init__(self, folder: Path, *, whole: bool) -> None:
        """If it must be `whole`, refuse absent chunks, which zarr would read as zeros."""
        zarr, self.folder = import_extra("zarr", "pusht"), folder
        with reading(folder):
            header = parse_metadata(read_text(folder / ".zarray"), folder / ".zarray")
            self.codecs = [codec["id"] for codec in (*(header.get("filters") or ()), header["compressor"]) if codec]
            self.dtype = np.dtype(header["dtype"])
            if len(self.codecs) > 1 or set(self.codecs) - _CODECS or self.dtype.kind not in "biuf":
                raise DataError(f"{folder}: refused to load {self.dtype} with the codecs {self.codecs}")
            self.shape, self.chunks = (tuple(map(int, header[name])) for name in ("shape", "chunks"))
            self.ndim, self.nbytes = len(self.shape), array_bytes(self.shape, self.dtype)
            self._grid = [-(-side // chunk) for side, chunk in zip(self.shape, self.chunks, strict=True)]
            self._bands: dict[int, list[Path]] = {}
            """The chunks' files, by their place along the rows."""
            for path, place in self._chunk_files(folder, ()):
                self._bands.setdefault(place[0], []).append(path)
            self.files = sorted(path for band in self._bands.values() for path in band)
            require_written(folder, self, self.chunks, lambda grid: len(self.files) / max(1, math.prod(grid)))
            if whole and len(self.files) < (count := math.prod(self._grid)):
                raise DataError(f"{folder}: only {len(self.files)} of its {count} chunks are there")
            # From the header that was checked, so that zarr opens nothing but chunks.
            store = zarr.storage.StorePath(zarr.storage.LocalStore(folder, read_only=True))
            self._array: Any = zarr.Array.from_dict(store, header)

    def _chunk_files(self, folder: Path, outer: tuple[int, ...]) -> Iterator[tuple[Path, tuple[int, ...]]]:
        """Yield each chunk's file with its place in the grid. A name holds all of that place, or one level."""
        for path in folder.iterdir():
            if re.fullmatch(r"[0-9]+(\.[0-9]+)*", path.name):
                require_inside(path)
                if len(place := (*outer, *map(int, path.name.split(".")))) < self.ndim and path.is_dir():
                    yield from self._chunk_files(path, place)
                elif len(place) == self.ndim and all(map(int.__lt__, place, self._grid)):
                    yield path, place

    def __getitem__(self, rows: slice) -> np.ndarray:
        with reading(self.folder):
            span, size = range(self.shape[0])[rows], math.prod(self.chunks) * self.dtype.itemsize
            require_memory(self.folder, 2 * size + loaded_bytes(self) * len(span) // max(1, self.shape[0]))
            for band in range(span.start // self.chunks[0], -(-span.stop // self.chunks[0])):
                for path in self._bands.get(band, ()) if self.codecs == ["blosc"] else ():
                    with path.open("rb") as file:  # Blosc trusts its header, and would crash past the end
                        header = file.read(16)
                    if [int.from_bytes(header[at : at + 4], "little") for at in (4, 12)] != [size, path.stat().st_size]:
                        raise DataError(f"{path} is cut short or damaged")
            unset = multiprocessing.get_start_method(allow_none=True) is None
            try:
                return self._array[rows]
            finally:
                if unset:  # Blosc's lock fixes the start method, which is the caller's to choose
                    multiprocessing.set_start_method(None, force=True)
