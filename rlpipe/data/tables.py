"""Find the sources that are tables: data frames, globs of parts, and several tables that must share one coding."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.data.globs import expanded, is_glob
from rlpipe.data.options import LoadOptions
from rlpipe.errors import DataError
from rlpipe.formats import Dataset, ReadOptions, table
from rlpipe.formats.io.errors import reading
from rlpipe.formats.roles import ColumnRoles
from rlpipe.schema import Recording


class TableSource(Dataset):
    """One of the tables in a `_Group`, in place of a file with its reader."""

    def __init__(self, group: "_Group", number: int, name: str) -> None:
        self.group, self.number, self.name = group, number, name
        self.reader, self.path = table, Path(name)

    def read(self, options: ReadOptions) -> Iterator[Recording]:
        with reading(self.name):
            yield self.group.recording(self.number, options)


def with_tables(sources: Sequence[Any], options: LoadOptions) -> list[Any]:
    """Return the sources, with a `TableSource` for each table. A glob's files are the parts of one table."""
    sources = [sources] if _are_rows(sources, options) else sources
    found = {place: parts for place, source in enumerate(sources) if (parts := _parts(source, options))}
    group, listed = _Group(options), list(sources)
    for place, parts in found.items():
        given = "the given table" + f" {place}" * (len(sources) > 1)
        name = os.fspath(sources[place]) if isinstance(parts[0], Path) else given
        listed[place] = TableSource(group, len(group.tables), name)
        group.tables.append((name, parts))
    return listed


class _Group:
    def __init__(self, options: LoadOptions) -> None:
        self.options = options
        self.tables: list[tuple[str, list[Any]]] = []
        self.coding = options.coding
        self.is_shared = False

    def recording(self, number: int, options: ReadOptions) -> Recording:
        from rlpipe.formats.table.rows import recording_of, shared_coding

        if len(self.tables) > 1 and not self.is_shared:
            sheets = [self._sheet(each, options) for each in range(len(self.tables))]
            self.coding, self.is_shared = shared_coding(sheets, self.coding, options), True
        return recording_of(self._sheet(number, options), self.coding, options)

    def _sheet(self, number: int, options: ReadOptions) -> Any:
        from rlpipe.formats.table.containers import read_sheet

        return read_sheet(*self.tables[number], ColumnRoles.of(self.options.columns), options)


def _parts(source: Any, options: LoadOptions) -> list[Any]:
    """Return a table's files or its data frame, and nothing for any other source."""
    if hasattr(source, "__arrow_c_stream__") or type(source).__name__ in ("DataFrame", "LazyFrame"):
        return [source]
    if options.columns is None or options.format not in (None, "table"):
        return []
    if isinstance(source, Mapping | np.ndarray) or _are_rows(source, options):
        return [source]
    if not isinstance(source, str | os.PathLike):
        return []
    paths = expanded(source) if is_glob(source) else [Path(source).expanduser()]
    return paths if all(path.exists() and _is_table(path, options) for path in paths) else []


def _are_rows(source: Any, options: LoadOptions) -> bool:
    """Tell a list of dicts that are rows from a list of tables, whose dicts hold columns alone."""
    if options.columns is None or not isinstance(source, list | tuple) or not source:
        return False
    return all(isinstance(each, Mapping) for each in source) and any(map(np.isscalar, source[0].values()))


def _is_table(path: Path, options: LoadOptions) -> bool:
    """With `columns`, a table is read as one, even if it has the column names of a format that takes none."""
    try:
        reader = Dataset(path, options.format, follow_links=options.follow_links).reader
    except DataError:
        return False
    return reader is table or ("columns" not in getattr(reader, "OPTIONS", ()) and table.matches(path))
