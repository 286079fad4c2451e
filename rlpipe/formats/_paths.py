"""Keep the paths and links of a data set inside it."""

import os
import stat
from pathlib import Path, PurePosixPath

from rlpipe import hub
from rlpipe.errors import DataError


def beneath(root: Path, relative: str) -> Path:
    """Return a path that metadata gives. It may still pass through a link."""
    if (path := PurePosixPath(relative)).is_absolute() or ".." in path.parts:
        raise DataError(
            f"{root}: the path {relative!r} leads outside the data set. Move the file in, and correct the metadata"
        )
    return root / relative


def inside(root: Path, path: Path | str) -> os.stat_result:
    """Return the status of a file or folder that belongs to the data set. `root` itself may be a link."""
    if _passes_link(os.fspath(root), name := os.fspath(path)):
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
    """Resolving takes a call for every folder from the top, so it is left for paths that need it."""
    while path != root and (path or root != "."):
        parent, _, name = path.rpartition(os.sep)
        if name in ("", "..") or os.path.islink(path):  # noqa: PTH114
            return True
        path = parent
    return False
