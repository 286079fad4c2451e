"""RLlib's offline logs: JSON lines and Parquet, in files, folders and zips.

The work is imported late, so that other formats do not wait for Arrow.
"""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from rlpipe.errors import DataError
from rlpipe.formats._limits import Allowance
from rlpipe.formats._request import ReadOptions
from rlpipe.formats._shared import by_number, reading
from rlpipe.schema import Recording

NAME = "RLlib (JSON lines and Parquet: a file, a folder or a zip)"

File = Path | zipfile.Path

_SUFFIXES = (".json", ".jsonl", ".parquet")
_MARKS = (b'"obs"', b'"eps_id"', b'"SampleBatch"', b'"MultiAgentBatch"')
_DEEPEST = 3  # OUTPUT/ENVIRONMENT/RUN/FILE


def matches(path: Path) -> bool:
    return bool(files(path))


def parts(path: Path, request: ReadOptions) -> list[Any]:
    from rlpipe.formats import _rllib_episodes

    return _rllib_episodes.parts(files(path), request)


def read(path: Path, request: ReadOptions) -> Iterator[Recording]:
    from rlpipe.formats import _rllib_episodes

    return _rllib_episodes.read(path, [] if request.parts else files(path), request)


def files(path: Path) -> list[File]:
    """Return the logs in the order of their numbers. Other JSON files, such as a trial's settings, are passed over."""
    if path.is_dir() or zipfile.is_zipfile(path):
        found = sorted(_beneath(path if path.is_dir() else zipfile.Path(path), _DEEPEST), key=by_number)
        return [file for file in found if _is_log(file, path)]
    with path.open("rb") as file:
        return (
            [path]
            if file.read(256).lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"PAR1")) or _is_log(path, path)
            else []
        )


def open_log(file: File, allowance: Allowance) -> IO[bytes]:
    if isinstance(file, zipfile.Path):
        allowance.admit(archive := str(file.root.filename))
        allowance.declare_zipped(archive, file.root.getinfo(file.at))
    else:
        allowance.admit(file)
    return file.open("rb")


def _beneath(folder: File, depth: int) -> Iterator[File]:
    for entry in folder.iterdir():
        if entry.name.startswith((".", "__MACOSX")):
            continue
        if entry.is_dir():
            yield from _beneath(entry, depth - 1) if depth else ()
        elif entry.suffix.lower() in _SUFFIXES:
            yield entry


def _is_log(file: File, root: Path) -> bool:
    """A damaged log must count too, so that it is named and not quietly left out."""
    if file.suffix.lower() not in _SUFFIXES:
        return False
    if file.suffix.lower() == ".parquet" or file.name.startswith("output-") or file.name[0].isdigit():
        return True
    try:
        with reading(file), open_log(file, Allowance(root)) as opened:
            start = opened.read(2**20)
    except DataError:
        return True
    return any(mark in start for mark in _MARKS)
