"""Read HDF5 files within the limits, and without leaving the data set.

`Group` and `Array` replace h5py's classes, which follow any link, and take longer to make than a small array to read.
"""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property, partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5s, h5t

from rlpipe.errors import DataError
from rlpipe.formats.io import limits
from rlpipe.formats.io.errors import reading
from rlpipe.formats.io.frames import as_rgb, decode_image, lazy_frames
from rlpipe.formats.io.hdf5_heaps import CheckedFile, require_local_heap
from rlpipe.formats.io.paths import FOLLOW_LINKS, by_number, may_follow, require_inside
from rlpipe.schema import LazyFrames

_FILES_TO_TRY = 8
_SMALL = 2**16  # values; a smaller array is within the limits, whatever its chunks
_SAMPLED_CHUNKS = 32
_memory_type = cache(h5t.py_create)


class _File:
    """What the groups and arrays of one file share. `stack` closes it."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.path, self.stack = path, stack
        self.linked: dict[Path, Group] = {}

    def root(self, **options: Any) -> "Group":
        require_inside(self.path)
        file = self.stack.enter_context(h5py.File(self.path, "r", locking=False, **options))
        properties, handle = file.id.get_create_plist(), h5o.open(file.id, b"/")
        self._raw = self.stack.enter_context(self.path.open("rb"))
        self._base = properties.get_userblock() if properties.get_sizes() == (8, 8) else None
        self.require_group(h5g.get_objinfo(handle).objno[0])
        return Group(handle, self, "")

    def require_group(self, address: int) -> None:
        """Check a group before the library looks into it."""
        if self._base is not None:
            require_local_heap(self._raw, self._base, address)

    def checked(self, name: str) -> Any:
        """Return a handle to a group or an array through which values in a global heap can safely be read."""
        return h5o.open(self._checked.id, name.encode(errors="surrogateescape") or b"/")

    @cached_property
    def _checked(self) -> h5py.File:
        return self.stack.enter_context(h5py.File(self.stack.enter_context(CheckedFile(self.path)), "r"))


class Array:
    """An array that is not read yet. Index it with `()` or a slice of rows."""

    def __init__(self, handle: h5d.DatasetID, owner: _File, name: str) -> None:
        self.handle, self.owner, self.file, self.name = handle, owner, owner.path, name
        self.source = f"{self.file}: {name[1:]!r}"
        self._require_stored_here()  # before the shape, for which a virtual one opens its sources
        self.shape: tuple[int, ...] = (0,) if (shape := handle.shape) is None else shape
        self.dtype: np.dtype = handle.dtype
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.nbytes = limits.array_bytes(self.shape, self.dtype)
        self._loaded, self._is_written = limits.loaded_bytes(self), False

    def _require_stored_here(self) -> None:
        properties = self.handle.get_create_plist()
        layout = properties.get_layout()
        if layout == h5d.VIRTUAL or (layout != h5d.CHUNKED and properties.get_external_count()):
            kind = "is a virtual data set" if layout == h5d.VIRTUAL else "has external storage"
            raise DataError(f"{self.source} {kind}, which may lead outside the data set. Save its values in the file")

    def __len__(self) -> int:
        if not self.shape:
            raise DataError(f"{self.source} is a single value, and must have one per row")
        return self.shape[0]

    def require_written(self) -> None:
        if max(self.size, *self.shape, 0) > _SMALL and not self._is_written:
            chunks = h5py.Dataset(self.handle).chunks
            limits.require_written(self.source, self, chunks or self.shape, partial(self._written_share, chunks))
            self._is_written = True

    def _written_share(self, chunks: tuple[int, ...] | None, grid: list[int]) -> float:
        """Estimate the share of written chunks from a sample. HDF5's own count crashes on a damaged index."""
        if chunks is None:
            return float(self.handle.get_storage_size() > 0)
        found, rng = 0, np.random.default_rng(0)
        for _ in range(_SAMPLED_CHUNKS):
            with suppress(RuntimeError, OSError, ValueError, MemoryError):
                self.handle.read_direct_chunk(
                    tuple(int(rng.random() * n) * side for n, side in zip(grid, chunks, strict=True))
                )
                found += 1
        return found / _SAMPLED_CHUNKS

    def __getitem__(self, rows: Any) -> Any:
        self.require_written()
        share = 1 if rows == () else len(range(len(self))[rows]) / max(1, len(self))
        limits.require_memory(self.source, int(share * self._loaded))
        handle = self.owner.checked(self.name) if self.dtype.hasobject else self.handle
        if share < 1 or self.dtype.kind not in "biufO":
            return h5py.Dataset(handle)[rows]
        array = np.zeros(self.shape, self.dtype)  # the library may leave unwritten parts as they are
        if self.size:
            handle.read(h5s.ALL, h5s.ALL, array, None if self.dtype.hasobject else _memory_type(self.dtype))
        return array if self.shape else array[()]

    def require_frames(self) -> None:
        """Check raw frames, or rows of encoded ones, against the limits. They will be read one at a time."""
        if self.ndim > 2:
            sides = self.shape[2:] if self.ndim == 4 and self.shape[3] != 3 else self.shape[1:3]
            limits.require_frame(self.source, *sides[:2])
        self.require_written()
        limits.require_memory(self.source, self.nbytes // max(1, len(self)))

    def lazy_frames(self, rows: range) -> LazyFrames:
        self.require_frames()
        decode = partial(_frames, self.rows(), f"{self.file}, {self.name!r}")
        return lazy_frames(decode, rows, file=self.file, name=self.name)

    def rows(self) -> Callable[[range], Iterator[np.ndarray]]:
        """Return a function that yields rows as they are stored, and works after this file is closed."""
        return partial(_stored_rows, self.file, self.name, self.dtype.hasobject)


class Group:
    """A group of arrays. `name` is its path in `file` through hard links alone, so h5py can be trusted with it."""

    def __init__(self, handle: h5g.GroupID, owner: _File, name: str) -> None:
        self.handle, self.owner, self.file, self.name = handle, owner, owner.path, name

    @property
    def attrs(self) -> Mapping[str, Any]:
        return h5py.Group(self.owner.checked(self.name)).attrs if h5a.get_num_attrs(self.handle) else {}

    def has_attribute(self, name: str) -> bool:
        return bool(h5a.exists(self.handle, name.encode()))

    def __iter__(self) -> Iterator[str]:
        names: list[bytes] = []
        self.handle.links.iterate(names.append, order=h5py.h5.ITER_INC)
        return (name.decode(errors="surrogateescape") for name in names)

    def __contains__(self, name: str) -> bool:
        return bool(self.handle.links.exists(name.encode(errors="surrogateescape")))

    def get(self, path: str, hops: int = 0) -> Any:
        """Return the array or the group at a path, or None."""
        item: Any = self
        if path.startswith("/"):
            item = Group(h5o.open(self.handle, b"/"), self.owner, "")
        for name in path.split("/"):
            if name not in ("", "."):
                item = item._member(name, hops) if isinstance(item, Group) and name in item else None
        return item

    def __getitem__(self, path: str) -> Any:
        if (item := self.get(path)) is None:
            raise KeyError(f"it has no {path!r}")
        return item

    def _member(self, name: str, hops: int = 0) -> Any:
        links, stored, path = self.handle.links, name.encode(errors="surrogateescape"), f"{self.name}/{name}"
        if (link := links.get_info(stored)).type == h5l.TYPE_HARD:
            if isinstance(handle := h5o.open(self.handle, stored), h5d.DatasetID):
                return Array(handle, self.owner, path)
            self.owner.require_group(link.u)
            return Group(handle, self.owner, path) if isinstance(handle, h5g.GroupID) else None
        source = f"{self.file}: {path[1:]!r}"
        if hops >= limits.DEEPEST:
            raise limits.too_deep(source)
        if link.type == h5l.TYPE_SOFT:
            return self.get(os.fsdecode(links.get_val(stored)), hops + 1)
        file, target = map(os.fsdecode, links.get_val(stored))
        other = self.file.parent / file
        if not may_follow(other):
            raise DataError(
                f"{source} is an external link that leads outside the data set, to {file}. "
                "Save its values in the file, as h5py's Group.copy does with expand_external=True, "
                f"or give {FOLLOW_LINKS}"
            )
        if other not in self.owner.linked:
            self.owner.linked[other] = _File(other, self.owner.stack).root()
        return self.owner.linked[other].get(target, hops + 1)

    def arrays(self) -> dict[str, Array]:
        """Return all arrays beneath it by their paths, the shallowest first."""
        return dict(sorted(self._beneath("", 1, count(1), None), key=lambda pair: pair[0].count("/")))

    def distinct_arrays(self) -> dict[str, Array]:
        """Return each array once, under its first name, passing over soft links."""
        return dict(self._beneath("", 1, count(1), {(self.file, h5g.get_objinfo(self.handle).objno[0])}))

    def _beneath(
        self, prefix: str, depth: int, groups: Iterator[int], seen: set[tuple[Path, int]] | None
    ) -> Iterator[tuple[str, Array]]:
        for name in self:
            if seen is not None:
                link = self.handle.links.get_info(name.encode(errors="surrogateescape"))
                if link.type == h5l.TYPE_SOFT or (link.type == h5l.TYPE_HARD and (self.file, link.u) in seen):
                    continue
                if link.type == h5l.TYPE_HARD:
                    seen.add((self.file, link.u))
            if isinstance(item := self._member(name), Array):
                yield prefix + name, item
            elif item is not None:
                source = f"{self.file}: {item.name[1:80]!r}"
                if depth >= limits.DEEPEST:
                    raise limits.too_deep(source)
                if seen is None and next(groups) > limits.MOST_GROUPS:
                    raise DataError(f"{source} is past the limit of {limits.MOST_GROUPS:,} groups in one episode")
                yield from item._beneath(f"{prefix}{name}/", depth + 1, groups, seen)


@contextmanager
def open_hdf5(path: Path, *, small_arrays: bool = False) -> Iterator[Group]:
    """Open a file's root group. `small_arrays` shrinks the chunk cache, whose setup would take most of the time."""
    with reading(path), ExitStack() as stack:
        yield _File(path, stack).root(**{"rdcc_nslots": 1} if small_arrays else {})


def _stored_rows(path: Path, name: str, ragged: bool, rows: range) -> Iterator[np.ndarray]:
    with reading(path), ExitStack() as stack:
        checked = stack.enter_context(CheckedFile(path)) if ragged else None
        file = stack.enter_context(h5py.File(checked, "r") if checked else h5py.File(path, "r", locking=False))
        frames = file[name.encode(errors="surrogateescape")]
        for row in rows:
            yield np.asarray(frames[row])


def _frames(stored: Callable[[range], Iterator[np.ndarray]], name: str, rows: range) -> Iterator[np.ndarray]:
    for row, frame in zip(rows, stored(rows), strict=True):
        source = f"{name}, frame {row}"
        yield decode_image(frame.tobytes(), source) if frame.ndim <= 1 else as_rgb(frame, source)


def root_names(path: Path) -> set[str]:
    """Return the names at the root of an HDF5 file, and none for anything else."""
    if not h5py.is_hdf5(path):
        return set()
    with open_hdf5(path) as file:
        return set(file)


def first_whole(files: Sequence[Path], test: Callable[[Group], bool]) -> bool:
    """Apply `test` to the first HDF5 file that opens. A damaged one must not hide the folder's format."""
    faults = []
    # A link to a file that is gone counts, so that the error says so.
    for path in islice((file for file in files if h5py.is_hdf5(file) or not file.exists()), _FILES_TO_TRY):
        try:
            with open_hdf5(path) as file:
                return test(file)
        except DataError as error:
            faults.append(error)
    if faults:
        raise faults[0]
    return False


def hdf5_files(folder: Path, pattern: str = "*") -> list[Path]:
    """Return files in the order of their numbers. Hidden files are a system's own, or half written."""
    found = (file for file in folder.glob(pattern) if file.suffix.lower() in (".hdf5", ".h5") and file.name[0] != ".")
    return sorted(found, key=by_number)
