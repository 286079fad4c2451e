"""Find RLlib's log files in a folder or a zip, and tell them from other JSON and Parquet files."""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from rlpipe.errors import DataError
from rlpipe.formats.io.errors import reading
from rlpipe.formats.io.limits import require_deflated
from rlpipe.formats.io.paths import by_number, require_inside

File = Path | zipfile.Path

_SUFFIXES = (".json", ".jsonl", ".parquet")
_MARKS = (b'"eps_id"', b'"SampleBatch"', b'"MultiAgentBatch"')
_WRAPPERS = ("value", "item")  # as old and new releases of Ray Data name the one column
_DEEPEST = 3  # OUTPUT/ENVIRONMENT/RUN/FILE
_START = 2**20


def log_files(path: Path) -> list[File]:
    """Return the files that may be logs, in the order of their numbers. A trial's settings and such are left out."""
    if not (path.is_dir() or zipfile.is_zipfile(path)):
        return [path]
    found = _beneath(path if path.is_dir() else zipfile.Path(path), _DEEPEST)
    return sorted(filter(_may_be_log, found), key=by_number)


def open_log(file: File) -> IO[bytes]:
    if isinstance(file, zipfile.Path):
        require_deflated(file.root.filename, file.root.getinfo(file.at))
    else:
        require_inside(file)
    return file.open("rb")


def unwrapped(record: dict[str, Any]) -> dict[str, Any]:
    """Return the batch or step in a line or row. Ray Data wraps it in one more key, at times as JSON text."""
    for name in _WRAPPERS if "obs" not in record else ():
        if isinstance(inner := record.get(name), str) and inner.startswith("{"):
            return json.loads(inner)
        if isinstance(inner, dict):
            return inner
    return record


def has_rllib_columns(file: File) -> bool:
    """Tell whether a file has RLlib's columns. A damaged log counts too, so that reading it names the damage."""
    try:
        with reading(file), open_log(file) as opened:
            if (start := opened.read(_START)).startswith(b"PAR1") or file.suffix.lower() == ".parquet":
                import pyarrow.parquet as pq

                fields = list(pq.ParquetFile(opened).schema_arrow)
                fields += [inner for field in fields if field.name in _WRAPPERS for inner in field.flatten()]
                kinds = {field.name.rpartition(".")[2]: str(field.type) for field in fields}
                named = {"obs", "actions"} <= kinds.keys() or bool(kinds.keys() & {"eps_id", "policy_batches"})
                return named or kinds.get("item", "").endswith("binary")
            start = start.lstrip(b"\xef\xbb\xbf \t\r\n").replace(b'\\"', b'"')
            if not (start.startswith(b"{") or file.suffix.lower() in _SUFFIXES):
                return False
            if any(mark in start for mark in _MARKS):
                return True
            if b'"obs"' in start and (b'"actions"' in start or b"\n" not in start):
                return True
            if _has_rllib_name(file):
                opened.seek(0)
                json.loads(opened.readline(_START))
            return False
    except DataError:
        return True


def _beneath(folder: File, depth: int) -> Iterator[File]:
    for entry in folder.iterdir():
        if entry.name.startswith((".", "__MACOSX")):
            continue
        if entry.is_dir():
            yield from _beneath(entry, depth - 1) if depth else ()
        elif entry.suffix.lower() in _SUFFIXES:
            yield entry


def _has_rllib_name(file: File) -> bool:
    return file.name.startswith("output-") or file.name[0].isdigit()


def _may_be_log(file: File) -> bool:
    """Tell whether a file may be a log. In doubt it is, so that a faulty log gets an error and is not left out."""
    if file.suffix.lower() == ".parquet" or _has_rllib_name(file):
        return True
    try:
        with reading(file), open_log(file) as opened:
            start = opened.read(_START).replace(b'\\"', b'"')
    except DataError:
        return True
    return any(mark in start for mark in (b'"obs"', *_MARKS))
