"""Find the reader for a file or a folder. Each format is one module here, as `rlpipe.formats.reader` describes."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from rlpipe.errors import DataError
from rlpipe.formats import plugins
from rlpipe.formats.io.contents import describe
from rlpipe.formats.io.errors import reading
from rlpipe.formats.io.paths import confined_to, require_inside
from rlpipe.formats.reader import Rank, ReadOptions
from rlpipe.schema import Recording

__all__ = ["Dataset", "ReadOptions", "modules", "names"]


@functools.cache
def modules() -> dict[str, ModuleType]:
    """Return the built-in readers by name, in the order in which they are tried."""
    found = {each.name: importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)}
    readers = {name: module for name, module in found.items() if hasattr(module, "matches")}
    return dict(sorted(readers.items(), key=lambda pair: (-getattr(pair[1], "RANK", Rank.NORMAL), pair[0])))


def names() -> list[str]:
    """Return the names that `format=` takes."""
    return sorted([*modules(), *_plugins()])


class Dataset:
    """A file or a folder, with its reader. All that the reader opens is kept inside it, and named in any error."""

    def __init__(self, path: Path, format: str | None = None, *, follow_links: bool = False) -> None:
        """`format` names the reader. Without it, the content decides."""
        self.format, self.follow_links = format, follow_links
        with reading(path), confined_to(path, path, follow_links=follow_links):
            require_inside(path)
            self.path, self.reader = path, _reader(format or _detect(path))
            self.root = self.reader.root_of(path) if hasattr(self.reader, "root_of") else path

    def parts(self, options: ReadOptions) -> list[Any]:
        """Return the files or episodes that can be read alone."""
        if not hasattr(self.reader, "parts"):
            return [self.path]
        with self._reading():
            return self.reader.parts(self.path, options, **self._own(options))

    def read(self, options: ReadOptions) -> Iterator[Recording]:
        """Yield the reader's recordings. Each is confined on its own, since the caller may read others in between."""
        with self._reading():
            remaining = iter(self.reader.read(self.path, options, **self._own(options)))
            recording = next(remaining, None)
            if recording is None and self.format and not options.parts and not self._matches():
                raise DataError(f"{self.path} holds no episode")
        while recording is not None:
            yield recording
            with self._reading():
                recording = next(remaining, None)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Keep the reader inside the data set. An error names the path, and any `format` that does not fit it."""
        with confined_to(self.path, self.root, follow_links=self.follow_links):
            try:
                with reading(self.path):
                    yield
            except DataError as error:
                if self.format is None or self._matches() or self.format not in modules():
                    raise
                try:
                    cause = f"It looks like format={_detect(self.path)}"
                except DataError:
                    cause = str(error)
                raise DataError(f"{self.path} cannot be read as format={self.format}. {cause}") from error

    def _matches(self) -> bool:
        with suppress(DataError), reading(self.path):
            return self.reader.matches(self.path)
        return True  # it is damaged, which the reader's own error says

    def _own(self, options: ReadOptions) -> dict[str, Any]:
        """Return those of the user's format options that this reader takes."""
        taken = getattr(self.reader, "OPTIONS", ())
        return {name: value for name, value in options.format_options.items() if name in taken}


def _plugins() -> dict[str, plugins.Plugin]:
    return plugins.installed(tuple(modules()))


def _reader(name: str) -> Any:
    return modules().get(name) or _plugins()[name]


def _candidates() -> Iterator[str]:
    """Yield the readers in the order in which they are tried. Installed ones come just before the fallbacks."""
    fallbacks = [name for name, module in modules().items() if getattr(module, "RANK", None) == Rank.FALLBACK]
    yield from (name for name in modules() if name not in fallbacks)
    yield from _plugins()
    yield from fallbacks


def _detect(path: Path) -> str:
    faults = []
    for name in _candidates():
        try:
            if _reader(name).matches(path):
                return name
        except DataError as error:
            if not path.is_dir():
                raise
            faults.append(error)  # a stray file that one reader cannot open must not hide a folder from the others
    known = "; ".join(sorted({_reader(name).TITLE for name in names()}))
    broken = "".join(f". Note that {plugin.fault}" for plugin in _plugins().values() if plugin.fault)
    raise faults[0] if faults else DataError(f"{path}: {describe(path)}. rlpipe reads: {known}{broken}")
