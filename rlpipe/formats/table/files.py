"""Find the files of a table: one file, or the parts in a folder or a zip."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from rlpipe.errors import DataError
from rlpipe.formats.io.errors import listing
from rlpipe.formats.io.paths import by_number

File = Path | zipfile.Path

_KINDS = {
    **dict.fromkeys((".csv", ".tsv"), "text"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".jsonl", ".ndjson"), "json"),
}
# In a folder, files of these kinds are more often notes, settings or another format's.
_ALONE = {".txt": "text", ".tab": "text", ".json": "json", ".arrow": "arrow", ".feather": "arrow", ".ipc": "arrow"}
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_DEEPEST = 6


def kind_of(file: File) -> str:
    """Return a file's container, by its name."""
    if (suffix := _suffix(file)) in _WORKBOOKS:
        raise DataError(f"{file} is a spreadsheet's workbook. Save the sheet as CSV (UTF-8), and give that file")
    return (_KINDS | _ALONE).get(suffix, "text")


def has_tables(path: Path) -> bool:
    if _has_parts(path):
        return any(_beneath(path if path.is_dir() else zipfile.Path(path), _DEEPEST))
    with path.open("rb") as file:
        start = file.read(2**16)
    if (suffix := _suffix(path)) == ".json":  # a list of records, or a whole record in the first line with more below
        first, _, rest = start.strip().partition(b"\n")
        return bool(re.match(rb"\s*\[\s*\{", start)) or (first.rstrip()[-1:], rest.lstrip()[:1]) == (b"}", b"{")
    return suffix in (*_KINDS, *_ALONE, *_WORKBOOKS) or start.startswith(b"PAR1")


def table_files(path: Path) -> list[File]:
    """Return the parts in the order of their numbers."""
    if not _has_parts(path):
        return [path]
    files = sorted(_beneath(path if path.is_dir() else zipfile.Path(path), _DEEPEST), key=by_number)
    if len({kind_of(file) for file in files}) != 1:
        raise DataError(
            f"{path} must hold the parts of one table, all of one kind, but has "
            f"{listing([file.name for file in files])}. Name one file, or a glob such as '{path}/*.csv'"
        )
    return files


def _has_parts(path: Path) -> bool:
    return path.is_dir() or (_suffix(path) not in (*_KINDS, *_ALONE, *_WORKBOOKS) and zipfile.is_zipfile(path))


def _suffix(file: File) -> str:
    name = Path(file.name.lower())
    return (name.with_suffix("") if name.suffix in CODECS else name).suffix


def _beneath(folder: File, depth: int) -> Iterator[File]:
    for entry in folder.iterdir():
        if entry.name.startswith((".", "_")) and "=" not in entry.name:  # Spark's marks, and a Mac's
            continue
        if entry.is_dir():
            yield from _beneath(entry, depth - 1) if depth else ()
        elif _suffix(entry) in _KINDS or (entry.name.startswith("part") and _suffix(entry) in (".json", ".arrow")):
            yield entry
