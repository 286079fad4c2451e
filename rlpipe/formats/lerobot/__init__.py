"""Read and write LeRobot's layouts, v1 to v3.0: rows in Arrow or Parquet tables, and frames there or in videos.

The modules that do the work are imported late, so that other formats do not wait for Arrow.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rlpipe.formats.reader import ReadOptions
from rlpipe.formats.roles import ColumnRoles
from rlpipe.formats.writer import Note
from rlpipe.schema import Episodes, Recording

TITLE = "LeRobot v1 to v3.0"
OPTIONS = ("columns",)


def matches(path: Path) -> bool:
    return (path / "meta/info.json").is_file() or (path / "meta_data/info.json").is_file()


def parts(path: Path, options: ReadOptions, columns: ColumnRoles | None = None) -> list[Any]:
    from rlpipe.formats.lerobot.files import located

    return located(path, options).episodes


def read(path: Path, options: ReadOptions, columns: ColumnRoles | None = None) -> Iterator[Recording]:
    from rlpipe.formats.lerobot import rows

    return rows.read(path, options, columns)


def export(target: Path, pieces: Iterable[Episodes], note: Note) -> None:
    from rlpipe.formats.lerobot import writing

    writing.export(target, pieces, note)
