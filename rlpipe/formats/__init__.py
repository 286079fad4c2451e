"""Readers. Each module here has `matches(path)`, which looks at the content, and `read(path)`."""

import importlib
import pkgutil
from pathlib import Path

from rlpipe.errors import DataError
from rlpipe.schema import Recording


def read(path: Path) -> Recording:
    """Parse `path` with the reader that recognises it."""
    if not path.exists():
        raise DataError(f"{path}: no such file")
    readers = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    try:
        for reader in readers:
            if reader.matches(path):
                return reader.read(path)
    except OSError as error:
        raise DataError(f"{path}: cannot be read; it may be cut short or damaged ({error})") from error
    found = "a folder" if path.is_dir() else f"a file of {path.stat().st_size:,} bytes"
    raise DataError(f"{path}: {found} in no known format. rlpipe reads: {', '.join(r.NAME for r in readers)}")
