"""One module per format. Each has `NAME`, `matches(path)`, which looks at the content, and `read(path, request)`.

`read` yields recordings of whole episodes. A format whose files or episodes can be read alone lists them in
`parts(path, request)`, and one that can be written has `export(target, pieces, note)`. One that reads files beside a
file that was named gives their folder as `extent(path)`.
"""

import functools
import importlib
import pkgutil
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from rlpipe.errors import DataError
from rlpipe.formats._limits import Allowance
from rlpipe.formats._paths import inside
from rlpipe.formats._request import ReadOptions
from rlpipe.formats._shared import listing, reading
from rlpipe.schema import Recording

__all__ = ["Request", "Stored", "modules"]


@functools.cache
def modules() -> dict[str, ModuleType]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    names.sort(key=lambda name: name == "d4rl")  # it takes any HDF5 file that the others leave
    return {name: importlib.import_module(f"{__name__}.{name}") for name in names}


class OpenedPath:
    """A file or a folder, with the first reader that recognises it."""

    def __init__(self, path: Path) -> None:
        with reading(path):
            if not path.exists():
                raise DataError(f"{path}: no such file")
            inside(path, path)
            self.path, self.reader = path, _reader_of(path)

    def parts(self, request: ReadOptions) -> list[Any]:
        with reading(self.path):
            return self.reader.parts(self.path, self._own(request)) if hasattr(self.reader, "parts") else [self.path]

    def read(self, request: ReadOptions) -> Iterator[Recording]:
        with reading(self.path):
            yield from self.reader.read(self.path, self._own(request))

    def _own(self, request: ReadOptions) -> ReadOptions:
        root = self.reader.extent(self.path) if hasattr(self.reader, "extent") else None
        return replace(request, allowance=Allowance(self.path, root))


def _reader_of(path: Path) -> ModuleType:
    """A stray file that one reader cannot open must not keep the right reader from a folder."""
    faults = []
    for module in modules().values():
        try:
            if module.matches(path):
                return module
        except DataError as error:
            if not path.is_dir():
                raise
            faults.append(error)
    known = "; ".join(sorted(module.NAME for module in modules().values()))
    raise faults[0] if faults else DataError(f"{path}: {_describe(path)}. rlpipe reads: {known}")


def _describe(path: Path) -> str:
    if path.is_dir():
        return f"a folder in no known format, holding {listing(sorted(entry.name for entry in path.iterdir()))}"
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return f"a zip archive in no known format, holding {listing(archive.namelist())}"
    with path.open("rb") as file:
        start = file.read(60)
    cut = " (a zip archive that was cut short?)" * start.startswith(b"PK\3\4")
    return f"a file of {path.stat().st_size:,} bytes in no known format" + f", starting with {start!r}{cut}" * bool(
        start
    )
