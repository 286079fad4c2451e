"""Validate a recording, and bring its arrays to the dtypes and shapes of a row."""

from dataclasses import replace

import numpy as np

from rlpipe.errors import DataError
from rlpipe.schema import Recording


def checked(recording: Recording) -> Recording:
    """Return the recording with float32 values, int64 discrete actions, and rewards and flags of shape (N,).

    Successors are left for `require_finite`: all but each episode's last are equal to an observation checked here.
    """
    source = recording.source
    conversions = {
        "observations": _vectors,
        "actions": _actions,
        "rewards": _rewards,
        "terminals": _flags,
        "timeouts": _flags,
        "next_observations": _floats,
    }
    columns = {name: np.asarray(array) for name in conversions if (array := getattr(recording, name)) is not None}
    infos = recording.infos
    named_infos = {f"infos/{name}": infos[name] for name in infos} if isinstance(infos, dict) else {"infos": infos}
    named_infos = {name: np.asarray(array) for name, array in named_infos.items()}

    for name, array in (columns | named_infos).items():
        if array.dtype.kind not in "biuf" or array.ndim == 0:
            raise DataError(
                f"{source}: {name!r} must hold numbers per row, but is {array.dtype} of shape {array.shape}"
            )
        if len(array) != (rows := len(columns["observations"])):
            raise DataError(
                f"{source}: arrays differ in length: {name!r} has {len(array):,} rows and 'observations' has {rows:,}"
            )
    for name, array in columns.items():
        if array.size == 0:
            raise DataError(f"{source}: {name!r} is empty, with shape {array.shape}")

    columns = {name: conversions[name](array, f"{source}: {name!r}") for name, array in columns.items()}
    shape = columns["observations"].shape
    if (successors := columns.get("next_observations")) is not None and successors.shape != shape:
        raise DataError(f"{source}: 'next_observations' has shape {successors.shape} and 'observations' has {shape}")
    return replace(recording, **columns)  # type: ignore[arg-type]


def require_finite(array: np.ndarray, name: str, row_numbers: np.ndarray | None = None) -> None:
    with np.errstate(over="ignore", invalid="ignore"):
        # One fast pass: the sum of squares is finite only if every value is.
        suspect = not np.isfinite(np.vdot(array, array))
    if suspect and (rows := np.flatnonzero(~np.isfinite(array).reshape(len(array), -1).all(axis=1))).size:
        first = rows[0] if row_numbers is None else row_numbers[rows[0]]
        raise DataError(f"{name} has NaN or infinite values in {rows.size:,} of its rows, first in row {first}")


def _floats(array: np.ndarray, name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(array[:, None] if array.ndim == 1 else array, dtype=np.float32)


def _vectors(array: np.ndarray, name: str) -> np.ndarray:
    array = _floats(array, name)
    require_finite(array, name)
    return array


def _actions(array: np.ndarray, name: str) -> np.ndarray:
    if array.dtype.kind != "f" and array.size == len(array):
        return array.reshape(-1).astype(np.int64, copy=False)
    return _vectors(array, name)


def _rewards(array: np.ndarray, name: str) -> np.ndarray:
    return _vectors(_one_per_row(array, name), name)[:, 0]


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
