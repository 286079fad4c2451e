"""Sort the stored arrays of a robot recording into cameras, numbers and texts, by their shapes and types.

A stored array has `shape` and `dtype`, and is read only when it is indexed.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats.columns import holds_frames, plain
from rlpipe.formats.io.frames import is_16_bit
from rlpipe.formats.reader import ReadOptions
from rlpipe.formats.roles import ColumnRoles
from rlpipe.formats.selection import Selection
from rlpipe.images import choose_cameras
from rlpipe.schema import Texts

_INSTRUCTIONS = (
    *("language_instruction", "natural_language_instruction", "instruction", "language_raw", "language", "lang"),
    *("task_description", "prompt", "task"),
)
_SHORTEST_SIDE = 16  # a smaller matrix is a pose, a Jacobian or a few points


def is_image(item: Any) -> bool:
    """Tell whether each row of an array is an image of any kind, such as a depth map."""
    sides = item.shape[1:]
    if item.dtype.kind not in "biuf" or len(sides) not in (2, 3):
        return False
    if holds_frames(item) or (item.dtype.kind in "iu" and item.dtype.itemsize == 2):
        return True
    return sorted(sides)[-2] >= (2 if sides[2:] == (1,) else _SHORTEST_SIDE)


def is_camera(item: Any) -> bool:
    """Tell whether an array holds RGB or grey frames of 8 bits."""
    is_grey = item.dtype == np.uint8 and is_image(item) and item.shape[3:] in ((), (1,))
    return is_grey or holds_frames(item)


def first_encoded(item: Any) -> bytes:
    """Return the first row of an HDF5 array that holds a JPEG or a PNG in each row, and no bytes for any other."""
    is_bytes = item.dtype.kind in "OS" if item.ndim == 1 else item.ndim == 2 and item.dtype == np.uint8
    if not is_bytes or not len(item):
        return b""
    item.require_frames()
    first = np.asarray(item[:1][0]).tobytes()
    return first if first.startswith((b"\xff\xd8\xff", b"\x89PNG")) else b""


def is_encoded_camera(item: Any) -> bool:
    """Tell whether an HDF5 array holds encoded frames of 8 bits. Depth may be encoded too, as 16-bit PNG."""
    return bool(first := first_encoded(item)) and not is_16_bit(first)


def is_vector(item: Any) -> bool:
    return item.dtype.kind in "biuf" and len(item.shape) > 0 and 0 not in item.shape[1:] and not is_image(item)


@dataclass(frozen=True)
class Images:
    """The columns of a recording that hold images."""

    cameras: dict[str, str]
    """The column of each camera that is read, by the camera's name."""
    left_out: dict[str, str]
    """Why a column cannot be a camera. It is empty if the user has chosen the cameras."""
    every: Collection[str]

    @classmethod
    def of(
        cls,
        source: object,
        items: Mapping[str, Any],
        names: Mapping[str, str],
        cameras: Collection[str],
        columns: ColumnRoles | None,
        options: ReadOptions,
    ) -> "Images":
        """`names` gives each column of images its name as a camera. Only those among `cameras` can be one."""
        left_out = {}
        for column in (column for column in names if column not in cameras):
            item = items[column]
            held = f"{item.dtype} of shape {item.shape[1:]}" if len(item.shape) > 2 else "no 8-bit JPEG or PNG"
            why = f"it holds {held}, and cameras are 8-bit RGB or grey"
            if names[column] in (options.cameras or ()):
                raise DataError(f"{source}: {column!r} cannot be a camera, because {why}")
            if options.cameras is None and column not in named_in(columns):
                left_out[column] = why
        found = {names[column]: column for column in cameras}
        if clashes := [column for column in cameras if found[names[column]] != column]:
            name = names[clashes[0]]
            raise DataError(f"{source}: {clashes[0]!r} and {found[name]!r} would both be the camera {name!r}")
        return cls({name: found[name] for name in choose_cameras(found, options.cameras, source)}, left_out, [*names])

    def others(self, items: Mapping[str, Any]) -> dict[str, Any]:
        """Return all columns but the cameras that are read."""
        return {name: item for name, item in items.items() if name not in self.cameras.values()}


def camera_name(column: str) -> str:
    """Return a camera's name: its path within the group of observations."""
    return column.partition("/")[2].removeprefix("images/").replace("/", "_") or "image"


def named_in(columns: ColumnRoles | None) -> set[str]:
    """Return the columns that the user has given a role."""
    return {name for names in (columns.named() if columns else {}).values() for name in names}


def within(items: Iterable[str], group: str) -> list[str]:
    """Return the columns in a group, or the one that has its name."""
    return [name for name in items if name.partition("/")[0] == group]


def first_of(names: Iterable[str], items: Collection[str]) -> str | None:
    return next((name for name in names if name in items), None)


def instructions_in(items: Mapping[str, Any]) -> list[str]:
    """List the columns of text that are named like an instruction, in any group. The most usual name is first."""
    texts = sorted(name for name, item in items.items() if is_text(item))
    return [name for usual in _INSTRUCTIONS for name in texts if name.rpartition("/")[2] == usual]


def instruction_in(items: Mapping[str, Any]) -> str | None:
    return next(iter(instructions_in(items)), None)


def is_text(item: Any) -> bool:
    """Tell whether an array holds one text per row, or one in all. HDF5's ragged rows of numbers are objects too."""
    is_ragged = (item.dtype.metadata or {}).get("vlen", str) not in (str, bytes)
    return item.dtype.kind in "OSTU" and not is_ragged and set(item.shape[1:]) <= {1}


def text_attributes(attributes: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return the attributes that may be an instruction, as arrays."""
    found = {name: plain(attributes[name]) for name in _INSTRUCTIONS if name in attributes}
    return {name: np.array(text, object) for name, text in found.items() if isinstance(text, str)}


def rate_in(attributes: Mapping[str, Any]) -> float | None:
    """Return the steps per second, if an attribute gives them."""
    rates = (plain(attributes.get(name)) for name in ("fps", "frame_rate", "control_freq", "frequency"))
    return next((rate for rate in rates if type(rate) in (int, float) and 0 < rate < 2**31), None)


def names_in(attributes: Mapping[str, Any], *, state: Sequence[str], action: Sequence[str]) -> dict[str, list[str]]:
    """Return the names that attributes give to the values of the first column of the state and of the action."""
    names = {}
    for role, columns in (("state", state), ("action", action)):
        if columns and (key := first_of((f"{role}_names", "joint_names"), attributes)):
            listed = attributes[key] if isinstance(attributes[key], list | np.ndarray) else []
            names[columns[0]] = [name for name in map(plain, listed) if isinstance(name, str)]
    return names


def read_columns(items: Mapping[str, Any], selection: Selection, lengths: Collection[int]) -> dict[str, np.ndarray]:
    """Read the chosen columns, and the other vectors and texts that have one of the `lengths`.

    A single text is repeated to the first of the lengths.
    """
    arrays, chosen = {}, selection.numeric
    for name, item in items.items():
        rows = item.shape[0] if item.shape else 1
        if is_text(item) and rows in (1, *lengths):
            texts = np.array([plain(text) for text in np.asarray(item[()]).reshape(-1).tolist()], object)
            arrays[name] = texts if rows in lengths else np.repeat(texts, next(iter(lengths)))
        elif name in chosen or (is_vector(item) and rows in lengths):
            array = np.asarray(item[()])
            arrays[name] = array.astype(float) if array.dtype == np.longdouble else array  # PyTorch has no such type
    return arrays


def text_columns(arrays: Mapping[str, np.ndarray], selection: Selection) -> Texts:
    """Return the columns of text other than the instruction, for the metadata."""
    instruction = selection.roles.get("instruction", ())
    texts = {name: array for name, array in arrays.items() if array.dtype == object and name not in instruction}
    return {tuple(name.split("/")): array.tolist() for name, array in texts.items()}


def keep_last_flags(arrays: dict[str, np.ndarray], selection: Selection, columns: ColumnRoles | None) -> dict[str, Any]:
    """Clear the reader's own flags on all rows of an episode but the last, and return them as they were stored.

    A recorder that goes on after a success or a time limit sets its flags on every later step.
    """
    guessed = [role for role in ("terminal", "timeout") if not getattr(columns, role, None)]
    stored = {name: arrays[name] for role in guessed for name in selection.roles.get(role, ()) if name in arrays}
    for name, flags in stored.items():
        arrays[name] = np.concatenate([np.zeros_like(flags[:-1]), flags[-1:]])
    return stored
