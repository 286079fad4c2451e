"""Keep the paths and links of a data set inside it. Every function that opens a file calls `require_inside`."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path, PurePosixPath

from rlpipe import hub
from rlpipe.errors import DataError

_DATA_SET: ContextVar[tuple[str, str] | None] = ContextVar("data_set", default=None)


@contextmanager
def confined_to(source: Path, root: Path) -> Iterator[None]:
    """Inside this block, only the `source` that the user named and what lies in `root` may be opened."""
    token = _DATA_SET.set((os.fspath(source), os.fspath(root)))
    try:
        yield
    finally:
        _DATA_SET.reset(token)


def beneath(root: Path, relative: str) -> Path:
    """Return a path that metadata gives, unless it is absolute or climbs out of `root`."""
    if (path := PurePosixPath(relative)).is_absolute() or ".." in path.parts:
        raise DataError(
            f"{root}: the path {relative!r} leads outside the data set. Move the file in, and correct the metadata"
        )
    return root / relative


def is_inside(path: Path) -> bool:
    """Tell whether a path that a file refers to lies in the data set, once all links are followed."""
    found = _DATA_SET.get()
    return found is not None and Path(os.path.realpath(path)).is_relative_to(os.path.realpath(found[1]))


def require_inside(path: Path | str) -> os.stat_result:
    """Return the status of a file or folder. Refuse a pipe, a device, and a link that leads outside the data set."""
    name = os.fspath(path)
    source, root = _DATA_SET.get() or (name, name)
    if name != source and _passes_link(root, name):
        real_root, target = Path(os.path.realpath(root)), Path(os.path.realpath(path))
        if not any(map(target.is_relative_to, (real_root, *hub.blob_folders(real_root)))):
            raise DataError(
                f"{path}: a link leads outside the data set, to {target}. Put a copy or a hard link in its place, "
                "or name what it leads to as a source"
            )
    status = os.stat(name)  # noqa: PTH116, as there may be a file per episode, and pathlib is slow
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        raise DataError(f"{path} is a pipe or a device, not a file")
    return status


def _passes_link(root: str, path: str) -> bool:
    """Tell whether a path needs resolving, which would take a system call for every folder from the top."""
    while path != root and (path or root != "."):
        parent, _, name = path.rpartition(os.sep)
        if name in ("", "..") or os.path.islink(path):  # noqa: PTH114
            return True
        path = parent
    return False


def by_number(name: object) -> tuple[str, str]:
    """Sort names so that 2 comes before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name)), str(name)
