"""LeRobot's layouts, v1 to v3.0: rows in Arrow or Parquet tables, and frames in videos or in those tables.

The work is imported late, so that other formats do not wait for Arrow.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rlpipe.formats._request import ReadOptions
from rlpipe.formats._written import Note
from rlpipe.schema import Episodes, Recording

NAME = "LeRobot v1 to v3.0"


def matches(path: Path) -> bool:
    return (path / "meta/info.json").is_file() or (path / "meta_data/info.json").is_file()


def parts(path: Path, request: ReadOptions) -> list[Any]:
    from rlpipe.formats._lerobot_versions import read_catalogue

    return read_catalogue(path, request.allowance).episodes


def read(path: Path, request: ReadOptions) -> Iterator[Recording]:
    from rlpipe.formats import _lerobot_rows

    return _lerobot_rows.read(path, request)


def export(target: Path, pieces: Iterable[Episodes], note: Note) -> None:
    from rlpipe.formats import _lerobot_writer

    _lerobot_writer.export(target, pieces, note)
