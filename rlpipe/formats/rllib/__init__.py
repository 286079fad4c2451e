"""Read RLlib's offline logs: JSON lines and Parquet, in files, folders and zips.

The modules that do the work are imported late, so that other formats do not wait for Arrow.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlpipe.formats.reader import ReadOptions
from rlpipe.formats.rllib.files import has_rllib_columns, log_files
from rlpipe.schema import Recording

TITLE = "RLlib (JSON lines and Parquet: a file, a folder or a zip)"
OPTIONS = ("policy",)


def matches(path: Path) -> bool:
    return any(map(has_rllib_columns, log_files(path)))


def parts(path: Path, options: ReadOptions, *, policy: str | None = None) -> list[Any]:
    from rlpipe.formats.rllib import episodes

    return episodes.parts(log_files(path), options, policy)


def read(path: Path, options: ReadOptions, *, policy: str | None = None) -> Iterator[Recording]:
    """Read the episodes of one `policy`, or of all."""
    from rlpipe.formats.rllib import episodes

    return episodes.read(path, [] if options.parts else log_files(path), options, policy)
