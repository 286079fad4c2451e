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

FOLLOW_LINKS = "follow_links=True (data.follow_links=true in training, --follow-links elsewhere)"

_DATA_SET: ContextVar[tuple[str, str, bool] | None] = ContextVar("data_set", default=None)


@contextmanager
def confined_to(source: Path, root: Path, *, follow_links: bool = False) -> Iterator[None]:
    """Inside this block, only the `source` that the user named and what lies in `root` may be opened.

    With `follow_links`, so may whatever a link there leads to.
    """
    token = _DATA_SET.set((os.fspath(source), os.fspath(root), follow_links))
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


def may_follow(path: Path) -> bool:
    """Tell whether a link that is stored in a file may lead to this path."""
    if (found := _DATA_SET.get()) is None:
        return False
    _, root, follow_links = found
    return follow_links or Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root))


def require_inside(path: Path | str) -> os.stat_result:
    """Return the status of a file or folder. Refuse a pipe, a device, and a link that leads outside the data set."""
    name = os.fspath(path)
    source, root, follow_links = _DATA_SET.get() or (name, name, False)
    if not follow_links and name != source and _passes_link(root, name):
        real_root, target = Path(os.path.realpath(root)), Path(os.path.realpath(path))
        if not any(map(target.is_relative_to, (real_root, *hub.blob_folders(real_root)))):
            raise DataError(
                f"{path}: a link leads outside the data set, to {target}. Put a copy in its place or, if you trust "
                f"the data set, give {FOLLOW_LINKS}"
            )
    try:
        status = os.stat(name)  # noqa: PTH116, as there may be a file per episode, and pathlib is slow
    except FileNotFoundError as error:
        link = f". It is a link to {os.path.realpath(name)}, which does not exist" * Path(name).is_symlink()
        raise DataError(f"{path}: no such file{link}") from error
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
