"""Look through all of a LeRobot data set's tables, for what one of them cannot tell about a column."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import pyarrow as pa

from rlpipe.errors import DataError
from rlpipe.formats.io.arrow import arrays_of, read_table, schema_of
from rlpipe.formats.io.errors import reading
from rlpipe.formats.lerobot.versions import Catalogue, is_present


def is_numeric(array: Any) -> TypeGuard[np.ndarray]:
    return isinstance(array, np.ndarray) and array.dtype.kind in "biuf"


def whole_tables(catalogue: Catalogue, wanted: Callable[[str], bool]) -> Iterator[tuple[Path, pa.Table]]:
    """Yield some columns of each table that is whole. The others are reported when their episodes are read."""
    for file in dict.fromkeys(file for episode in catalogue.episodes for file in episode.tables):
        with suppress(DataError), reading(file):
            if is_present(file):
                table = read_table(file, without=[name for name in schema_of(file).names if not wanted(name)])
                if len(table):
                    yield file, table


def _columns(names: Sequence[str], catalogue: Catalogue) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the length of each table, and its arrays of these names. A name may be that of a struct's field."""

    def wanted(column: str) -> bool:
        return column in ("episode_index", *names) or any(name.startswith(f"{column}.") for name in names)

    for _, table in whole_tables(catalogue, wanted) if names else ():
        yield len(table), arrays_of(table)


def mostly_missing(names: Sequence[str], catalogue: Catalogue) -> list[str]:
    """Return the columns that are absent or not finite in most rows, such as that of a sensor that was unplugged."""
    missing, total = dict.fromkeys(names, 0), 0
    for rows, arrays in _columns(names, catalogue):
        total += rows
        for name in names:
            if name not in arrays:
                missing[name] += rows
            elif is_numeric(arrays[name]):
                missing[name] += int((~np.isfinite(arrays[name].reshape(rows, -1))).any(1).sum())
    return [name for name in names if 2 * missing[name] > total]


def inside(main: str, parts: Sequence[str], catalogue: Catalogue) -> list[str]:
    """Return the parts each of whose values equals one of the main column's, in every row of the data set."""
    places: dict[str, list[list[int]]] = {}  # for each value of a part, where in the main column it may still be
    held = list(parts)
    for rows, arrays in _columns([main, *parts], catalogue):
        # A recorder may store the same values as float32 in one column and as float64 in another.
        with np.errstate(over="ignore"):
            wanted = [name for name in (main, *held) if is_numeric(arrays.get(name))]
            series = {name: arrays[name].reshape(rows, -1).T.astype(np.float32, "C") for name in wanted}
        if main not in series:
            continue
        for part in series.keys() - {main}:
            before = places.get(part) or [list(range(len(series[main])))] * len(series[part])
            places[part] = [
                [place for place in found if _equal(values, series[main][place : place + 1].reshape(-1))]
                for values, found in zip(series[part], before, strict=False)
            ]
        if not (held := [part for part in held if all(places.get(part, ()))]):
            break
    return [part for part in held if part in places]


def _equal(one: np.ndarray, other: np.ndarray) -> bool:
    return all(np.array_equal(one[:rows], other[:rows], equal_nan=True) for rows in (8, None))  # most differ at once
