"""Read the arrays of a zarr store within the limits. It may be a folder or a zip, in zarr's format 2 or 3."""

import hashlib
import math
import multiprocessing
import os
import re
import zipfile
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.errors import DataError, import_extra
from rlpipe.formats.io import limits
from rlpipe.formats.io.errors import reading
from rlpipe.formats.io.frames import as_rgb
from rlpipe.formats.io.paths import require_inside
from rlpipe.formats.io.text import parse_metadata, read_text
from rlpipe.schema import Clip

_CODECS = {"blosc", "lz4", "zstd", "zlib", "gzip", "bz2", "lzma"}  # others can unpickle
_IMAGE_CODECS = {f"imagecodecs_{name.lower()}": name for name in ("Jpegxl", "Jpeg2k", "Jpeg", "Png")}
_ENCODINGS = {"bytes", "vlen-utf8"}  # these turn values into bytes, ahead of any compression
_GROUPS = (".zgroup", "zarr.json")
_DEEPEST_STORE = 2  # the published PushT archive holds pusht/NAME.zarr
_MOST_FRAMES_PER_TAKE = 8


class Store:
    """The files of a store. In a zip, their names start with `prefix`."""

    def __init__(self, path: Path, prefix: str | None = None) -> None:
        self.path, self.prefix = path, prefix

    @classmethod
    def find(cls, path: Path) -> "Store | None":
        """Return the store that `path` is, or the only one in it."""
        if path.is_dir():
            names = {f"{file.parent.name}/" for name in _GROUPS for file in path.glob(f"[!.]*/{name}")}
            names = {""} if any((path / name).is_file() for name in _GROUPS) else names
            return cls(path / names.pop()) if len(names) == 1 else None
        if not zipfile.is_zipfile(path):
            return None
        with zipfile.ZipFile(path) as archive:
            groups = [name[: name.rfind("/") + 1] for name in archive.namelist() if name.rpartition("/")[2] in _GROUPS]
        outermost = min(groups, key=len, default="/" * (_DEEPEST_STORE + 1))
        is_alone = outermost.count("/") <= _DEEPEST_STORE and all(name.startswith(outermost) for name in groups)
        return cls(path, outermost) if is_alone else None

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "prefix": self.prefix}

    @cached_property
    def _zip(self) -> zipfile.ZipFile:
        return zipfile.ZipFile(self.path)

    def read(self, key: str) -> bytes:
        if self.prefix is None:
            return (self.path / key).read_bytes()
        limits.require_deflated(self.path, entry := self._zip.getinfo(self.prefix + key))
        limits.require_memory(self.path / key, entry.file_size)
        return self._zip.read(entry)

    def metadata(self, key: str) -> Any:
        if self.prefix is not None:
            limits.require_text(self.path / key, self._zip.getinfo(self.prefix + key).file_size)
        return parse_metadata(read_text(self.path / key) if self.prefix is None else self.read(key), self.path / key)

    def contents(self) -> tuple[dict[str, "Array"], dict[str, Any]]:
        """Return the arrays by their paths, and the store's own attributes."""
        require_inside(self.path)
        keys = sorted(self._keys())
        headers = {key: self.metadata(key) for key in keys if key.rpartition("/")[2] in (".zarray", "zarr.json")}
        attributes = self.metadata(".zattrs") if ".zattrs" in keys else headers.get("zarr.json", {}).get("attributes")
        arrays = {}
        for key, header in headers.items():
            with reading(self.path / (name := key.rpartition("/")[0])):
                if header.get("node_type") != "group":
                    own = keys[bisect_left(keys, f"{name}/") : bisect_left(keys, f"{name}0")]  # "0" follows "/"
                    arrays[name] = Array(self, name, header, [each[len(name) + 1 :] for each in own])
        return arrays, attributes if isinstance(attributes, dict) else {}

    def _keys(self, folder: str = "") -> Iterator[str]:
        """Yield the name of each file, except in hidden folders."""
        if self.prefix is not None:
            names = (name[len(self.prefix) :] for name in self._zip.NameToInfo if name.startswith(self.prefix))
            yield from (name for name in names if not re.search(r"(^|/)\.[^/]*/|/$", name))
            return
        if folder.count("/") > limits.DEEPEST:
            raise limits.too_deep(self.path)
        for entry in list(os.scandir(self.path / folder)):
            if not entry.is_dir():
                yield folder + entry.name
            elif not entry.name.startswith("."):
                require_inside(entry.path)
                yield from self._keys(f"{folder}{entry.name}/")


class Array:
    """An array that is not read yet. Index it with `()` or a slice of rows."""

    def __init__(self, store: Store, name: str, header: dict[str, Any], keys: list[str]) -> None:
        """`keys` are the names of the files beneath it."""
        self.store, self.name, self.folder, self.header = store, name, store.path / name, header
        if header["zarr_format"] == 2:
            codecs = [codec["id"] for codec in (*(header.get("filters") or ()), header["compressor"]) if codec]
            kind, chunks = header["dtype"], header["chunks"]
        else:
            codecs = [codec["name"] for codec in header["codecs"]]
            kind, chunks = header["data_type"], header["chunk_grid"]["configuration"]["chunk_shape"]
            if codecs == ["sharding_indexed"]:  # a file holds several chunks, so Blosc's headers could not be checked
                inner = [codec["name"] for codec in header["codecs"][0]["configuration"]["codecs"]]
                codecs = inner if "blosc" not in inner else codecs + inner
        is_text = "vlen-utf8" in codecs or (isinstance(kind, dict) and kind["name"] == "fixed_length_utf32")
        self.dtype = np.dtype(object if is_text else kind if isinstance(kind, str) else "V1")
        self.codecs = codecs[1:] if codecs and codecs[0] in _ENCODINGS else codecs
        self.fault: str | None = None
        """Why it cannot be read."""
        if (
            len(self.codecs) > 1
            or set(self.codecs) - _CODECS - set(_IMAGE_CODECS)
            or not (is_text or self.dtype.kind in "biufSU")
        ):
            self.fault = f"rlpipe refuses to load {self.dtype} with the codecs {codecs}"
        self.shape, self.chunks = tuple(map(int, header["shape"])), tuple(map(int, chunks))
        self.ndim, self.nbytes = len(self.shape), limits.array_bytes(self.shape, self.dtype)
        self._grid = [-(-side // chunk) for side, chunk in zip(self.shape, self.chunks, strict=True)] or [1]
        self._keys = keys

    @cached_property
    def _places(self) -> dict[str, int]:
        """Each chunk's place along the rows, by its key."""
        places = {}
        for key in filter(re.compile(r"c|(c[./])?[0-9]+([./][0-9]+)*").fullmatch, self._keys):
            if self.store.prefix is None:
                require_inside(self.folder / key)
            place = list(map(int, re.findall("[0-9]+", key))) or [0]
            if len(place) == len(self._grid) and all(map(int.__lt__, place, self._grid)):
                places[key] = place[0]
        limits.require_written(self.folder, self, self.chunks, lambda grid: len(places) / max(1, math.prod(grid)))
        return places

    @property
    def absent(self) -> int:
        """The number of chunks that have no file. zarr reads them as its fill value."""
        return math.prod(self._grid) - len(self._places)

    def require_readable(self, *, whole: bool = False) -> None:
        if self.fault:
            raise DataError(f"{self.folder}: {self.fault}")
        there = len(self._places)
        if whole and self.absent:
            raise DataError(f"{self.folder}: only {there} of its {there + self.absent} chunks are there")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_array"}

    @cached_property
    def _array(self) -> Any:
        """Open it from the header that was checked, so that zarr asks for nothing but chunks."""
        zarr, header = import_extra("zarr", "zarr"), self.header
        for codec in set(self.codecs).intersection(_IMAGE_CODECS):
            # The header's settings are those of the encoder, and each release of imagecodecs has other ones.
            decoder = getattr(import_extra("imagecodecs.numcodecs", "umi"), _IMAGE_CODECS[codec])()
            header = header | {"compressor": decoder}
        buffer = import_extra("zarr.buffer", "zarr").default_buffer_prototype().buffer
        store = zarr.storage.MemoryStore(_Chunks(self, buffer), read_only=True)
        return zarr.Array.from_dict(zarr.storage.StorePath(store), header)

    def chunk(self, key: str) -> bytes:
        """Return a chunk as it is stored. The error for an absent one is a `KeyError`, as zarr expects."""
        if key not in self._places:
            raise KeyError(key)
        data = self.store.read(f"{self.name}/{key}")
        if self.codecs == ["blosc"]:  # Blosc trusts its header, and would crash past the end
            unpacked, packed = (int.from_bytes(data[at : at + 4], "little") for at in (4, 12))
            size = unpacked if self.dtype == object else math.prod(self.chunks) * self.dtype.itemsize
            if len(data) < 16 or (unpacked, packed) != (size, len(data)):
                raise DataError(f"{self.folder / key} is cut short or damaged")
        return data

    def __getitem__(self, rows: Any) -> np.ndarray:
        self.require_readable()
        with reading(self.folder):
            share = 1 if rows == () else len(range(self.shape[0])[rows]) / max(1, self.shape[0])
            chunk_bytes = math.prod(self.chunks) * self.dtype.itemsize
            limits.require_memory(self.folder, 2 * chunk_bytes + int(share * limits.loaded_bytes(self)))
            unset = multiprocessing.get_start_method(allow_none=True) is None
            try:
                return np.asarray(self._array[rows])
            finally:
                if unset:  # Blosc's lock fixes the start method, which is the caller's to choose
                    multiprocessing.set_start_method(None, force=True)

    def clips(self, rows: range, *, length: int | None = None, scale: int = 1) -> list[Clip]:
        """Return rows as frames, in clips of about `length` or in one. Stored values times `scale` are the pixels."""
        self.require_readable()
        limits.require_frame(self.folder, *sorted(self.shape[1:])[-2:])
        height = self.chunks[0]
        step = height * -(-(length or self.shape[0]) // height)
        files: dict[int, list[Path]] = {}
        is_folder = self.store.prefix is None
        for key, place in self._places.items() if is_folder else ():
            files.setdefault(place * height // step, []).append(self.folder / key)
        # Without its black chunks, a clip's files no longer say where each frame belongs.
        stored = hashlib.sha256(str((self.shape, sorted(self._places))).encode()).digest() if self.absent else b""
        clips = []
        for number in range(rows.start // step, -(-rows.stop // step)):
            own = range(max(rows.start, number * step), min(rows.stop, (number + 1) * step))
            selection = b"" if len(own) == self.shape[0] else str(own).encode()
            clips.append(
                Clip(
                    source=str(self.folder),
                    count=len(own),
                    decode=partial(self._frames, own, scale),
                    take=partial(self._take, own, scale) if height <= _MOST_FRAMES_PER_TAKE else None,
                    files=sorted(files.get(number, ())) if is_folder else [self.store.path],
                    selection=selection + (stored if is_folder else self.name.encode()),
                )
            )
        return clips

    def _take(self, rows: range, scale: int, places: np.ndarray) -> Iterator[np.ndarray]:
        for place in places.tolist():
            yield from self._frames(rows[place : place + 1], scale)

    def _frames(self, rows: range, scale: int) -> Iterator[np.ndarray]:
        for first in rows[:: self.chunks[0]]:
            chunk = self[first : min(first + self.chunks[0], rows.stop)]
            if (pixels := as_pixels(chunk, scale)) is None:
                rule = f"pixels must be whole numbers from 0 to 255{', divided by 255' * (scale > 1)}"
                raise DataError(f"{self.folder}: {rule}, unlike some from row {first} on")
            yield from (as_rgb(frame, str(self.folder)) for frame in pixels)


def as_pixels(values: np.ndarray, scale: int) -> np.ndarray | None:
    """Return `values` times `scale` as uint8, or None if that would change them."""
    if values.dtype == np.uint8:
        return values
    with np.errstate(invalid="ignore", over="ignore"):
        scaled = values if scale == 1 else values.astype(np.float32) * scale
        pixels = np.rint(scaled).astype(np.uint8)
        return pixels if (pixels == scaled if scale == 1 else abs(pixels - scaled) < 0.1).all() else None


class _Chunks(dict[str, Any]):
    """Stands for the dict of zarr's `MemoryStore`, and reads a chunk when it is asked for."""

    def __init__(self, array: Array, buffer: Any) -> None:
        self.array, self.buffer = array, buffer

    def __missing__(self, key: str) -> Any:
        return self.buffer.from_bytes(self.array.chunk(key))
