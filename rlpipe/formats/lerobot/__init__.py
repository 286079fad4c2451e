"""Read and write LeRobot's layouts, v1 to v3.0: rows in Arrow or Parquet tables, and frames there or in videos.

The modules that do the work are imported late, so that other formats do not wait for Arrow.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rlpipe.formats.reader import ReadOptions
from rlpipe.formats.writer import Note
from rlpipe.schema import Episodes, Recording

TITLE = "LeRobot v1 to v3.0"


def matches(path: Path) -> bool:
    return (path / "meta/info.json").is_file() or (path / "meta_data/info.json").is_file()


def parts(path: Path, options: ReadOptions) -> list[Any]:
    from rlpipe.formats.lerobot.versions import read_catalogue

    return read_catalogue(path).episodes


def read(path: Path, options: ReadOptions) -> Iterator[Recording]:
    from rlpipe.formats.lerobot import rows

    return rows.read(path, options)


def export(target: Path, pieces: Iterable[Episodes], note: Note) -> None:
    from rlpipe.formats.lerobot import writing

    writing.export(target, pieces, note)
