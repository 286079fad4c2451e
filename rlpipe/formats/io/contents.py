"""Say what a file or folder in no known format holds."""

import contextlib
import json
import zipfile
from pathlib import Path

from rlpipe.errors import DataError
from rlpipe.formats.io.errors import listing


def describe(path: Path) -> str:
    if path.is_dir():
        held = listing(sorted(entry.name for entry in path.iterdir()))
        tables = next((f". {table.name} is {describe(table)}" for table in sorted(path.glob("*.parquet"))), "")
        return f"a folder in no known format, holding {held}{tables}"
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return f"a zip archive in no known format, holding {listing(archive.namelist())}"
    with path.open("rb") as file:
        start = file.read(2**20)
    if start.startswith(b"PAR1"):
        from rlpipe.formats.io.arrow import schema_of

        with contextlib.suppress(DataError):
            return f"a Parquet table in no known format, with the columns {listing(schema_of(path).names, 40)}"
    for text in (start, start.strip().partition(b"\n")[0]):
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            return f"JSON in no known format, with the keys {listing(sorted(json.loads(text).keys()), 40)}"
    cut = " (a zip archive that was cut short?)" if start.startswith(b"PK\3\4") else ""
    begins = f", starting with {start[:60]!r}{cut}" if start else ""
    return f"a file of {path.stat().st_size:,} bytes in no known format{begins}"
