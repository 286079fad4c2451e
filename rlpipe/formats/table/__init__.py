"""Read a table of logs, with one decision in each row. `columns` says which column plays which role.

The modules that do the work are imported late, so that other formats do not wait for Arrow.
"""

from collections.abc import Iterator
from pathlib import Path

from rlpipe.formats.reader import Rank, ReadOptions
from rlpipe.formats.roles import ColumnRoles
from rlpipe.formats.table.files import has_tables
from rlpipe.schema import Recording

TITLE = "tables (CSV, TSV, Parquet, JSON lines and Arrow: a file, a folder or a zip)"
RANK = Rank.FALLBACK
OPTIONS = ("columns",)


def matches(path: Path) -> bool:
    return has_tables(path)


def read(path: Path, options: ReadOptions, *, columns: ColumnRoles | None = None) -> Iterator[Recording]:
    from rlpipe.formats.table.containers import read_sheet
    from rlpipe.formats.table.rows import recording_of

    yield recording_of(read_sheet(str(path), [path], columns, options), None, options)
