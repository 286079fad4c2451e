"""What readers share: opening files, and the wording of their errors."""

import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from PIL import Image

from rlpipe.errors import DataError
from rlpipe.schema import Clip, Footage

HDF5_DAMAGE = (RuntimeError, KeyError, ValueError, TypeError, IndexError, AttributeError)

_DEEPEST = 12
_FILES_TO_TRY = 8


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
def open_hdf5(path: Path, *, small_arrays: bool = False) -> Iterator[h5py.File]:
    """`small_arrays` shrinks the chunk cache's table, which takes longer to set up than such an array to read."""
    cache = {"rdcc_nslots": 1} if small_arrays else {}
    with reading(path, *HDF5_DAMAGE), h5py.File(path, "r", locking=False, **cache) as file:
        yield file


def root_names(path: Path) -> set[str]:
    """Return the names at the root of an HDF5 file, and none for anything else."""
    if not h5py.is_hdf5(path):
        return set()
    with open_hdf5(path) as file:
        return set(file)


def first_whole(files: Sequence[Path], test: Callable[[h5py.File], bool]) -> bool:
    """Tell a folder's format by its first HDF5 file that opens, since a damaged one may be skipped later."""
    faults = []
    for path in islice(filter(h5py.is_hdf5, files), _FILES_TO_TRY):
        try:
            with open_hdf5(path) as file:
                return test(file)
        except DataError as error:
            faults.append(error)
    if faults:
        raise faults[0]
    return False


def read_arrays(group: h5py.Group, unread: Callable[[str], bool] = lambda _: False) -> dict[str, Any]:
    """Return all arrays beneath a group by their paths, or their data sets where `unread` says so.

    For small arrays, h5py's own objects take several times as long as the reading.
    """
    arrays: dict[str, Any] = {}
    waiting = [("", group.id)]
    for prefix, parent in waiting:
        if prefix.count("/") > _DEEPEST:
            raise ValueError(f"its groups nest more than {_DEEPEST} deep")
        members: list[bytes] = []
        parent.links.iterate(members.append)
        for stored in members:
            name, item = prefix + stored.decode(), h5py.h5o.open(parent, stored)
            if isinstance(item, h5py.h5g.GroupID):
                waiting.append((f"{name}/", item))
            elif unread(name):
                arrays[name] = h5py.Dataset(item)
            else:
                arrays[name] = array = np.empty(item.shape, item.dtype)
                item.read(h5py.h5s.ALL, h5py.h5s.ALL, array)
    return arrays


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten(value, f"{prefix}{name}/") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return flat


def take_group(flat: dict[str, Any], group: str) -> dict[str, Any]:
    """Remove a group's members, and return them by their paths in it. A lone array of that name has the path ""."""
    names = [name for name in flat if name == group or name.startswith(f"{group}/")]
    return {name[len(group) + 1 :]: flat.pop(name) for name in names}


def as_observations(parts: Mapping[str, Any]) -> Any:
    """Return a group's members as a recording's observations, with frames as cameras, named as for environments."""
    named = {}
    for name, part in parts.items():
        if (isinstance(part, Footage) or holds_frames(part)) and not name.startswith("images/"):
            name = f"images/{name.replace('/', '_') or 'image'}"
        named[name] = part
    return named.get("", named)


def holds_frames(array: Any) -> bool:
    return array.dtype == np.uint8 and array.ndim == 4 and 3 in (array.shape[1], array.shape[3])


def footage(decode: Callable[[range], Iterator[np.ndarray]], rows: range, *, file: Path, name: str) -> Footage:
    """Return the frames `name` of a file from which `decode` can read any range of them."""

    def clip(rows: range) -> Clip:
        return Clip(
            source=f"{file}, {name!r}",
            count=len(rows),
            decode=partial(decode, rows),
            files=[file],
            selection=f"{name} {rows.start} {rows.stop}".encode(),
            pick=lambda row: clip(rows[row : row + 1]),
        )

    return Footage([clip(rows)])


def hdf5_frames(path: Path, name: str, rows: range) -> Iterator[np.ndarray]:
    """Yield raw frames, or those that are stored as rows of bytes."""
    with open_hdf5(path) as file:
        frames = file[name]
        for row in rows:
            frame = frames[row]
            yield decode_image(frame.tobytes(), f"{path}, {name!r}, frame {row}") if frame.ndim == 1 else as_rgb(frame)


def as_rgb(frame: np.ndarray) -> np.ndarray:
    """Return a grey or a channels-first frame with shape (H, W, 3)."""
    if frame.ndim == 2:
        return np.repeat(frame[..., None], 3, axis=2)
    return frame if frame.shape[2] == 3 else frame.transpose(1, 2, 0)


def by_number(name: object) -> tuple[str, str]:
    """Sort names so that 2 comes before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name)), str(name)


def hdf5_files(folder: Path, pattern: str = "*") -> list[Path]:
    """Return files in the order of their numbers. Hidden files are a system's own, or half written."""
    found = (file for file in folder.glob(pattern) if file.suffix.lower() in (".hdf5", ".h5") and file.name[0] != ".")
    return sorted(found, key=by_number)


def plain(value: Any) -> Any:
    """Turn NumPy scalars and byte strings into Python's numbers and text."""
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    return value.decode(errors="replace") if isinstance(value, bytes) else value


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
