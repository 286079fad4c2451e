"""Readers. Each module here has `matches(path)`, which looks at the content, and `read(path, cameras)`.

`cameras` names those that will be kept, or is None for all. A reader may pass over the others.
"""

import importlib
import pkgutil
from collections.abc import Sequence
from pathlib import Path

from rlpipe.errors import DataError
from rlpipe.formats._shared import listing, reading
from rlpipe.schema import Recording


def read(path: Path, cameras: Sequence[str] | None = None) -> Recording:
    """Parse `path` with the first reader that recognises it."""
    if not path.exists():
        raise DataError(f"{path}: no such file")
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    readers = [importlib.import_module(f"{__name__}.{name}") for name in names]
    with reading(path):
        for reader in readers:
            if reader.matches(path):
                return reader.read(path, cameras)
    if path.is_dir():
        found = f"a folder in no known format, holding {listing(sorted(entry.name for entry in path.iterdir()))}"
    else:
        found = f"a file of {path.stat().st_size:,} bytes in no known format"
    raise DataError(f"{path}: {found}. rlpipe reads: {', '.join(reader.NAME for reader in readers)}")
