"""Load the readers that other packages register in the entry point group `rlpipe.readers`."""

import functools
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from rlpipe.errors import DataError, RlpipeError
from rlpipe.formats.reader import ReadOptions
from rlpipe.formats.roles import ColumnRoles
from rlpipe.schema import Recording

log = logging.getLogger("rlpipe.plugins")  # the audit takes a warning of `rlpipe.formats` for a fault in the data

GROUP = "rlpipe.readers"


class Plugin:
    """Another package's reader, with the interface of a built-in one. It is imported when it is first used."""

    def __init__(self, entry: EntryPoint) -> None:
        self.entry, self.TITLE = entry, entry.name
        self.label = f"the reader {entry.name!r} of the package {entry.dist.name if entry.dist else entry.module}"
        self.fault: str | None = None
        """Why it could not say whether a path is in its format."""

    @functools.cached_property
    def _reader(self) -> Any:
        reader = self.entry.load()
        if missing := [name for name in ("matches", "read") if not callable(getattr(reader, name, None))]:
            raise AttributeError(f"{self.entry.value} has no function {missing[0]!r}")
        return reader

    @property
    def OPTIONS(self) -> tuple[str, ...]:
        with self._blamed("cannot be imported"):
            return ("columns",) if "columns" in getattr(self._reader, "OPTIONS", ()) else ()

    def matches(self, path: Path) -> bool:
        """Ask the reader. One that is broken matches nothing, so that the others still work."""
        try:
            return bool(self._reader.matches(path))
        except (Exception, SystemExit) as error:
            if self.fault is None:
                log.warning("Passing over %s, which is broken (%s)", self.label, _cause(error))
            self.fault = f"{self.label} is broken ({_cause(error)})"
            return False

    def parts(self, path: Path, options: ReadOptions, columns: ColumnRoles | None = None) -> list[Any]:
        with self._blamed(f"cannot read {path}"):
            if not hasattr(self._reader, "parts"):
                return [path]
            return list(self._reader.parts(path, options, **_keywords(columns)))

    def read(self, path: Path, options: ReadOptions, columns: ColumnRoles | None = None) -> Iterator[Recording]:
        options.say(logging.INFO, f"Reading with {self.label}")
        with self._blamed(f"cannot read {path}"):
            found = self._reader.read(path, options, **_keywords(columns))
            for recording in [found] if isinstance(found, Recording) else found:
                if not isinstance(recording, Recording):
                    raise TypeError(f"it gave a {type(recording).__name__}, not an rlpipe.Recording")
                yield recording

    @contextmanager
    def _blamed(self, what: str) -> Iterator[None]:
        """Name the package in any error that it has not worded for users."""
        try:
            yield
        except RlpipeError:
            raise
        except (Exception, SystemExit) as error:
            raise DataError(f"{self.label} {what} ({_cause(error)})") from error


def installed(built_in: tuple[str, ...]) -> dict[str, Plugin]:
    """Return the installed readers by name, except those whose names are taken."""
    return _installed(built_in, tuple(sys.path))


@functools.lru_cache(1)  # the search opens a file of every installed package
def _installed(built_in: tuple[str, ...], _search_path: tuple[str, ...]) -> dict[str, Plugin]:
    found: dict[str, Plugin] = {}
    for entry in sorted(entry_points(group=GROUP), key=lambda entry: (entry.name, entry.value)):
        plugin = Plugin(entry)
        if entry.name in built_in or found.setdefault(entry.name, plugin) is not plugin:
            log.warning("Passing over %s, because another reader has that name", plugin.label)
    return found


def _keywords(columns: ColumnRoles | None) -> dict[str, Any]:
    return {"columns": columns.named()} if columns else {}


def _cause(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error)[:300]}"
