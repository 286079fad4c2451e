"""openpi's messages: msgpack maps, in which an array is a map with binary keys. Nothing is unpickled."""

import re
from typing import Any

import msgpack
import numpy as np

from rlpipe.errors import DataError

_DTYPE = re.compile(r"[<>|=]?([biuf][1248]|[SU]\d{1,5})", re.ASCII)
_MOST_KEYS, _MOST_ITEMS, _MOST_CONTAINERS, _DEEPEST = 1000, 100_000, 10_000, 8


def pack(message: dict[str, Any]) -> bytes:
    return msgpack.packb(message, default=_packed_array)


def unpack(data: bytes | str) -> dict[str, Any]:
    """Return a request. Its arrays are read-only views of the message's bytes."""
    if isinstance(data, str):
        raise DataError("a request must be a binary message, and this is a text")
    containers = items = 0

    def counted(container: Any) -> Any:
        # One byte can stand for a Python object, so the request's size alone would not limit its memory.
        nonlocal containers, items
        containers, items = containers + 1, items + len(container)
        if containers > _MOST_CONTAINERS or items > _MOST_ITEMS:
            raise ValueError(f"it has over {_MOST_ITEMS:,} values, or {_MOST_CONTAINERS:,} lists and maps. Send arrays")
        return _unpacked_array(container) if isinstance(container, dict) else container

    limits = {"max_map_len": _MOST_KEYS, "max_array_len": _MOST_ITEMS, "max_ext_len": 0}
    try:
        request = msgpack.unpackb(data, object_hook=counted, list_hook=counted, **limits)
    except (ArithmeticError, LookupError, TypeError, ValueError, msgpack.UnpackException) as error:
        raise DataError(f"the request is not in openpi's format: {str(error) or type(error).__name__:.200}") from error
    if not isinstance(request, dict):
        raise DataError(f"a request must be a map from names to values, not a {type(request).__name__}")
    return _flat(request, ())


def _flat(tree: dict[Any, Any], path: tuple[str, ...]) -> dict[str, Any]:
    """Join nested names with slashes, as openpi's clients do with some."""
    if len(path) > _DEEPEST:
        raise DataError(f"a request's maps may be nested {_DEEPEST} deep")
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if not isinstance(name, str):
            raise DataError(f"the request has the binary key {name!r:.40}. Pack arrays as openpi_client does")
        flat |= _flat(value, (*path, name)) if isinstance(value, dict) else {"/".join((*path, name)): value}
    return flat


def _packed_array(array: np.ndarray) -> dict[bytes, Any]:
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def _unpacked_array(found: dict[Any, Any]) -> Any:
    if b"__ndarray__" not in found and b"__npgeneric__" not in found:
        return found
    if not _DTYPE.fullmatch(dtype := found[b"dtype"]):
        raise ValueError(f"arrays must hold numbers or text, not {dtype!r:.40}")
    if b"__npgeneric__" in found:
        return found[b"data"]
    if any(side < 0 for side in found[b"shape"]):
        raise ValueError(f"an array has the shape {found[b'shape']}")
    return np.frombuffer(found[b"data"], dtype).reshape(found[b"shape"])
