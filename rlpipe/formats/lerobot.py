"""LeRobot's layouts, v1 to v3.0: rows in Arrow or Parquet tables, and frames in videos or in those tables."""

from collections.abc import Sequence
from pathlib import Path

from rlpipe.schema import Recording

NAME = "LeRobot v1 to v3.0"


def matches(path: Path) -> bool:
    return (path / "meta/info.json").is_file() or (path / "meta_data/info.json").is_file()


def read(path: Path, cameras: Sequence[str] | None) -> Recording:
    from rlpipe.formats import _lerobot_rows  # other formats should not wait for Arrow's import

    return _lerobot_rows.read(path, cameras)
