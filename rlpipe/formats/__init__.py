"""Find the reader for a file or a folder. Each format is one module here, as `rlpipe.formats.reader` describes."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from rlpipe.errors import DataError
from rlpipe.formats.io.contents import describe
from rlpipe.formats.io.errors import reading
from rlpipe.formats.io.paths import confined_to, require_inside
from rlpipe.formats.reader import Rank, ReadOptions
from rlpipe.schema import Recording

__all__ = ["Dataset", "ReadOptions", "modules"]


@functools.cache
def modules() -> dict[str, ModuleType]:
    """Return the readers by name, in the order in which they are tried."""
    found = {each.name: importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)}
    readers = {name: module for name, module in found.items() if hasattr(module, "matches")}
    return dict(sorted(readers.items(), key=lambda pair: (-getattr(pair[1], "RANK", Rank.NORMAL), pair[0])))


class Dataset:
    """A file or a folder, with its reader. All that the reader opens is kept inside it, and named in any error."""

    def __init__(self, path: Path) -> None:
        with reading(path), confined_to(path, path):
            if not path.exists():
                raise DataError(f"{path}: no such file")
            require_inside(path)
            self.path, self.reader = path, _detect(path)
            self.root = self.reader.root_of(path) if hasattr(self.reader, "root_of") else path

    def parts(self, options: ReadOptions) -> list[Any]:
        """Return the files or episodes that can be read alone."""
        if not hasattr(self.reader, "parts"):
            return [self.path]
        with reading(self.path), confined_to(self.path, self.root):
            return self.reader.parts(self.path, options, **self._own(options))

    def read(self, options: ReadOptions) -> Iterator[Recording]:
        def recordings() -> Iterator[Recording]:
            with reading(self.path):
                yield from self.reader.read(self.path, options, **self._own(options))

        remaining = recordings()
        while True:
            with confined_to(self.path, self.root):  # for each step, since the caller may read others in between
                if (recording := next(remaining, None)) is None:
                    return
            yield recording

    def _own(self, options: ReadOptions) -> dict[str, Any]:
        """Return those of the user's format options that this reader takes."""
        taken = getattr(self.reader, "OPTIONS", ())
        return {name: value for name, value in options.format_options.items() if name in taken}


def _detect(path: Path) -> ModuleType:
    faults = []
    for reader in modules().values():
        try:
            if reader.matches(path):
                return reader
        except DataError as error:
            if not path.is_dir():
                raise
            faults.append(error)  # a stray file that one reader cannot open must not hide a folder from the others
    known = "; ".join(sorted(reader.TITLE for reader in modules().values()))
    raise faults[0] if faults else DataError(f"{path}: {describe(path)}. rlpipe reads: {known}")
