"""Validate a recording, and bring its arrays to the dtypes and shapes of a row."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rlpipe import schema
from rlpipe.data import float32
from rlpipe.errors import DataError
from rlpipe.formats.columns import holds_frames
from rlpipe.schema import Episodes, Key, LazyFrames, Recording

Warn = Callable[[str, str], None]
"""Takes a topic and a message. A source logs only the first message of each topic."""
ROUNDING = "rounding"

_COLUMNS_NAMED = 5
_TOO_LARGE = f"too large for float32, which ends at {float32.LARGEST:.2g}"


def with_cameras(recording: Recording, cameras: Sequence[str] | None, warn: Warn) -> Recording:
    """Make cameras of the arrays of frames outside `images/` that `cameras` names, and warn of the others."""
    parts = _named("observations", recording.observations)
    names = {
        name: name.partition("/")[2].replace("/", "_") or "image"
        for name, part in parts.items()
        if not name.startswith("observations/images/") and isinstance(part, np.ndarray) and holds_frames(part)
    }
    names = {name: camera for name, camera in names.items() if f"observations/images/{camera}" not in parts}
    if others := {name: camera for name, camera in names.items() if camera not in (cameras or ())}:
        wanted = [*(cameras or ()), *others.values()]
        warn(
            "frames",
            f"the RGB frames in {', '.join(map(repr, others))} are read as plain numbers, not as a camera. For a "
            f"camera, give cameras={wanted} (data.cameras=[{','.join(wanted)}] in training, --cameras elsewhere)",
        )
    moves = {name.partition("/")[2]: f"images/{camera}" for name, camera in names.items() if name not in others}

    def moved(value: Any) -> Any:
        if value is None or not moves:
            return value
        own = value if isinstance(value, Mapping) else {"": value}
        return {moves.get(name, name): own[name] for name in own}

    return replace(
        recording, observations=moved(recording.observations), next_observations=moved(recording.next_observations)
    )


class NoState(DataError):
    """The data has no state, and no camera among those that were chosen."""


def checked(recording: Recording, warn: Warn = lambda *_: None) -> Recording:
    """Validate a recording, and return it with the types and shapes of a row.

    Values are float32, discrete actions int64, rewards and flags of shape (N,), and frames of shape (N, 3, H, W).
    Non-finite values are left for `require_finite`.
    """
    source = recording.source
    conversions: dict[str, Callable[[np.ndarray, str], np.ndarray]] = {
        "observations": _floats,
        "actions": _actions,
        "rewards": _rewards,
        "terminals": _flags,
        "timeouts": _flags,
        "successes": _flags,
        "dones": _flags,
        "next_observations": _floats,
    }
    columns = {field: _named(field, value) for field in conversions if (value := getattr(recording, field)) is not None}
    if not columns["observations"]:
        raise NoState(f"{source}: there is neither a state nor a camera to observe")
    rounded = []
    first, rows = next(iter(columns["observations"].items()))
    for field, named in (*columns.items(), ("infos", _named("infos", recording.infos))):
        _require_tree(named, source)
        for name, array in named.items():
            if isinstance(array, np.ndarray) and (array.dtype.kind not in "biuf" or array.ndim == 0):
                raise DataError(
                    f"{source}: {name!r} must hold numbers per row, but is {array.dtype} of shape {array.shape}"
                )
            if len(array) != len(rows):
                counts = f"{name!r} has {len(array):,} rows and {first!r} has {len(rows):,}"
                raise DataError(f"{source}: arrays differ in length: {counts}")
            if isinstance(array, np.ndarray) and field != "infos":
                if array.size == 0:
                    raise DataError(f"{source}: {name!r} is empty, with shape {array.shape}")
                convert = _frames if name.startswith(f"{field}/images/") else conversions[field]
                with np.errstate(over="call", call=partial(_warn_of_overflow, warn, name)):
                    named[name] = convert(array, f"{source}: {name!r}")
                if field != "next_observations" and named[name].dtype == np.float32:
                    rounded += _rounded(name, array)
    if rounded:
        warn(
            ROUNDING,
            f"the values of {' and '.join(rounded)} lose detail in float32, which keeps about 7 digits. Subtract an "
            "offset first, such as a timestamp's first value, or keep exact values such as ids under 'infos'",
        )

    if "next_observations" in columns:
        now = {name: getattr(part, "shape", None) for name, part in columns["observations"].items()}
        after = {
            name[len("next_") :]: getattr(part, "shape", None) for name, part in columns["next_observations"].items()
        }
        for name in now | after:
            if now.get(name, 0) != after.get(name, 0):
                raise DataError(f"{source}: 'next_{name}' has shape {after.get(name)} and {name!r} has {now.get(name)}")
    if "dones" in columns and columns.keys() & {"terminals", "timeouts"}:
        raise DataError(f"{source}: 'dones' stands in place of 'terminals' and 'timeouts', not beside them")
    if recording.steps is not None and np.shape(recording.steps) != (len(rows),):
        raise DataError(f"{source}: 'steps' must hold one number for each of the {len(rows):,} rows")
    lengths = recording.episode_lengths
    if lengths is not None and (sum(lengths) != len(rows) or min(lengths) < 1):
        raise DataError(f"{source}: the episodes' lengths must be positive and add up to the {len(rows):,} rows")
    return replace(recording, **{field: _unnamed(field, named) for field, named in columns.items()})


def _warn_of_overflow(warn: Warn, name: str, *_: object) -> None:
    warn("overflow", f"{name!r} has values that are {_TOO_LARGE}, so they become infinite. Scale them down")


def _rounded(name: str, array: np.ndarray) -> list[str]:
    """Name the array and its columns that lose detail in float32, if there are any."""
    if not (columns := float32.lossy_columns(array)):
        return []
    numbers = ", ".join(map(str, columns[:_COLUMNS_NAMED])) + ", ..." * (len(columns) > _COLUMNS_NAMED)
    return [repr(name) + f" (column{'s' * (len(columns) > 1)} {numbers})" * (array.ndim > 1)]


def _named(field: str, value: Any) -> dict[str, Any]:
    """Return a field's arrays under the names that messages use."""
    named = {f"{field}/{name}": value[name] for name in value} if isinstance(value, Mapping) else {field: value}
    return {name: part if isinstance(part, LazyFrames) else np.asarray(part) for name, part in named.items()}


def _require_tree(named: Mapping[str, Any], source: str) -> None:
    for name in named:
        group = name
        while group := group.rpartition("/")[0]:
            if group in named:
                raise DataError(f"{source}: {group!r} names both an array and the group that holds {name!r}")


def _unnamed(field: str, named: dict[str, Any]) -> Any:
    return named[field] if field in named else {name.removeprefix(f"{field}/"): part for name, part in named.items()}


def non_finite(episodes: Episodes) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and the rows of each array that holds NaN or infinite values."""
    for name, array in _float_arrays(episodes).items():
        with np.errstate(over="ignore", invalid="ignore"):
            # One fast pass: the sum of squares is finite only if every value is.
            suspect = not np.isfinite(np.vdot(array, array))
        if suspect and (rows := np.flatnonzero(~np.isfinite(array).reshape(len(array), -1).all(axis=1))).size:
            yield name, episodes.ends[rows] if name.startswith("next_") else rows


def require_finite(episodes: Episodes, row_numbers: np.ndarray | None = None, source: str | None = None) -> None:
    """Refuse NaN and infinite values. `row_numbers` are the rows' numbers in the source, for the message."""
    for name, rows in non_finite(episodes):
        first = rows[0] if row_numbers is None else row_numbers[rows[0]]
        overflow = (
            f" Values that are {_TOO_LARGE}, count as infinite." * np.isinf(_float_arrays(episodes)[name]).any().item()
        )
        raise DataError(
            f"{source or episodes.source}: {name!r} has NaN or infinite values in {rows.size:,} of its rows, first in "
            f"row {first}.{overflow} `rlpipe audit` lists the episodes to leave out"
        )


def _float_arrays(episodes: Episodes) -> dict[str, np.ndarray]:
    """Return the arrays by their names in a recording. Successors inside an episode equal an observation."""

    def named(field: str, parts: Mapping[Key, Any]) -> dict[str, Any]:
        return {"/".join([field, *schema.parts(key)[1:]]): part for key, part in parts.items()}

    arrays = named("observations", episodes.observations)
    arrays |= {"actions": episodes.columns[schema.ACTION], "rewards": episodes.columns.get(schema.REWARD)}
    arrays |= named("next_observations", episodes.final_observations)
    return {name: each for name, each in arrays.items() if isinstance(each, np.ndarray) and each.dtype.kind == "f"}


def _floats(array: np.ndarray, name: str) -> np.ndarray:
    return np.ascontiguousarray(array[:, None] if array.ndim == 1 else array, dtype=np.float32)


def _frames(array: np.ndarray, name: str) -> np.ndarray:
    if not holds_frames(array):
        raise DataError(f"{name} must hold RGB frames as uint8, but is {array.dtype} of shape {array.shape}")
    return np.ascontiguousarray(array if array.shape[1] == 3 else array.transpose(0, 3, 1, 2))


def _actions(array: np.ndarray, name: str) -> np.ndarray:
    if array.dtype.kind != "f" and array.size == len(array):
        return array.reshape(-1).astype(np.int64, copy=False)
    return _floats(array, name)


def _rewards(array: np.ndarray, name: str) -> np.ndarray:
    return _floats(_one_per_row(array, name), name)[:, 0]


def _flags(array: np.ndarray, name: str) -> np.ndarray:
    array = _one_per_row(array, name)
    flags = array.astype(bool)
    if array.dtype != bool and (rows := np.flatnonzero(flags != array)).size:
        raise DataError(f"{name} must be 0 or 1, but row {rows[0]} holds {array[rows[0]]}")
    return flags


def _one_per_row(array: np.ndarray, name: str) -> np.ndarray:
    if array.size != len(array):
        raise DataError(f"{name} must hold one value per row, but has shape {array.shape}")
    return array.reshape(-1)
