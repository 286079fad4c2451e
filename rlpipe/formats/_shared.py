"""What readers share: opening files, and the wording of their errors."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import JpegImagePlugin, PngImagePlugin

from rlpipe.errors import DataError, RlpipeError
from rlpipe.formats import _limits
from rlpipe.formats._limits import Allowance
from rlpipe.schema import Clip, LazyFrames

_JSON_GROWTH = 10  # from text to Python's objects


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Name `source` in any error. Over damaged input, a parser can raise nearly anything."""
    try:
        yield
    except (RlpipeError, ImportError):
        raise
    except RecursionError:
        raise _limits.too_deep(source) from None
    except MemoryError as error:
        raise DataError(f"{source} asks for memory past the limit of this process; it may be damaged") from error
    except PermissionError as error:
        raise DataError(f"{source}: cannot be read ({error})") from error
    except Exception as error:
        raise DataError(f"{source}: cannot be read; it may be cut short or damaged ({_cause(error)})") from error


def _cause(error: Exception) -> str:
    text = str(error)[:300] or type(error).__name__
    if isinstance(error, json.JSONDecodeError):
        return f"not JSON: {text}"
    return f"it lacks {text}" if type(error) is KeyError and " " not in text else text


def read_text(path: Path, allowance: Allowance) -> bytes:
    """Return a file of JSON."""
    with reading(path):
        allowance.admit(path)
        require_text(path, path.stat().st_size, allowance)
        return path.read_bytes()


def require_text(source: object, size: int, allowance: Allowance) -> None:
    if size > _limits.LARGEST_RECORD:
        raise _limits.too_long(source)
    allowance.hold(source, _JSON_GROWTH * size)


def parse_metadata(text: str | bytes, source: object) -> Any:
    with reading(source):
        _limits.expanded_bytes(value := json.loads(text), source)
    return value


def flatten(tree: Mapping[Any, Any], source: object, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if (path := f"{prefix}{name}").count("/") >= _limits.DEEPEST:
            raise _limits.too_deep(source)
        flat |= flatten(value, source, f"{path}/") if isinstance(value, Mapping) else {path: value}
    return flat


def take_group(flat: dict[str, Any], group: str) -> dict[str, Any]:
    """Remove a group's members, and return them by their paths in it. A lone array of that name has the path ""."""
    names = [name for name in flat if name == group or name.startswith(f"{group}/")]
    return {name[len(group) + 1 :]: flat.pop(name) for name in names}


def as_observations(parts: Mapping[str, Any]) -> Any:
    """Return a group's members as a recording's observations, with frames as cameras, named as for environments."""
    named = {}
    for name, part in parts.items():
        if (isinstance(part, LazyFrames) or holds_frames(part)) and not name.startswith("images/"):
            name = f"images/{name.replace('/', '_') or 'image'}"
        named[name] = part
    return named.get("", named)


def holds_frames(array: Any) -> bool:
    return array.dtype == np.uint8 and array.ndim == 4 and 3 in (array.shape[1], array.shape[3])


def footage(decode: Callable[[range], Iterator[np.ndarray]], rows: range, *, file: Path, name: str) -> LazyFrames:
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

    return LazyFrames([clip(rows)])


def as_rgb(frame: np.ndarray, source: str) -> np.ndarray:
    """Return a grey or a channels-first frame with shape (H, W, 3)."""
    if frame.ndim == 2:
        return np.repeat(frame[..., None], 3, axis=2)
    if frame.ndim != 3 or 3 not in (frame.shape[0], frame.shape[2]):
        raise DataError(f"{source} has the shape {frame.shape}, and is neither grey nor RGB")
    return frame if frame.shape[2] == 3 else frame.transpose(1, 2, 0)


def by_number(name: object) -> tuple[str, str]:
    """Sort names so that 2 comes before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name)), str(name)


def plain(value: Any) -> Any:
    """Turn NumPy scalars and byte strings into Python's numbers and text."""
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def decode_image(data: bytes, source: str) -> np.ndarray:
    """Return a JPEG's or a PNG's pixels, with shape (H, W, 3)."""
    with reading(source):
        # `Image.open` would apply a size limit of its own first, with a warning.
        kind = PngImagePlugin.PngImageFile if data.startswith(b"\x89PNG") else JpegImagePlugin.JpegImageFile
        image = kind(io.BytesIO(data))
        _limits.require_frame(source, image.height, image.width)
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
