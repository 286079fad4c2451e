"""Name, group and join the columns that a reader has found."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats.io import limits
from rlpipe.schema import LazyFrames


def flatten(tree: Mapping[Any, Any], source: object, prefix: str = "") -> dict[str, Any]:
    """Return the leaves of nested dicts by their paths, such as `obs/position`."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if (path := f"{prefix}{name}").count("/") >= limits.DEEPEST:
            raise limits.too_deep(source)
        flat |= flatten(value, source, f"{path}/") if isinstance(value, Mapping) else {path: value}
    return flat


def take_group(flat: dict[str, Any], group: str) -> dict[str, Any]:
    """Remove a group's members, and return them by their paths in it. A lone array of that name has the path ""."""
    names = [name for name in flat if name == group or name.startswith(f"{group}/")]
    return {name[len(group) + 1 :]: flat.pop(name) for name in names}


def as_array(value: Any, name: str, source: object) -> np.ndarray:
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"{source}: {name!r} is not an array ({error})") from error


def as_observations(parts: Mapping[str, Any]) -> Any:
    """Return a group's members as a recording's observations. Frames go under `images/`, as an environment's do."""
    named = {}
    for name, part in parts.items():
        if (isinstance(part, LazyFrames) or holds_frames(part)) and not name.startswith("images/"):
            name = f"images/{name.replace('/', '_') or 'image'}"
        named[name] = part
    return named.get("", named)


def holds_frames(array: Any) -> bool:
    return array.dtype == np.uint8 and array.ndim == 4 and 3 in (array.shape[1], array.shape[3])


def plain(value: Any) -> Any:
    """Turn NumPy scalars and byte strings into Python's numbers and text."""
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def join(name: str, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Lay the arrays of several files or episodes end to end."""
    (first, model), *others = arrays.items()
    for source, array in others:
        if array.shape[1:] != model.shape[1:]:
            raise DataError(f"{source}: {name!r} has rows of shape {array.shape[1:]}, but {model.shape[1:]} in {first}")
    return np.concatenate(list(arrays.values()))
