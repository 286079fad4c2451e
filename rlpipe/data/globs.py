"""Expand a glob into the paths that it matches."""

import glob
import os
from pathlib import Path
from typing import Any

from rlpipe.errors import DataError
from rlpipe.formats.io.paths import by_number


def is_glob(source: object) -> bool:
    """Tell whether a source is a pattern. A file or folder that really has such a name is not."""
    if not isinstance(source, str | os.PathLike) or not set(os.fspath(source)) & set("*?["):
        return False
    return not os.path.lexists(Path(source).expanduser())


def expanded(source: Any) -> list[Any]:
    """Return the paths that a glob matches, with 2 before 10, or any other source alone."""
    if not is_glob(source):
        return [source]
    pattern = Path(source).expanduser()
    folder = next(parent for parent in pattern.parents if os.path.lexists(parent))  # its own name is no pattern
    # Unlike pathlib, the glob module leaves out hidden files.
    names = glob.glob(str(pattern.relative_to(folder)), root_dir=folder, recursive=True)  # noqa: PTH207
    if not names:
        raise DataError(f"{source}: no such file, and none matches it as a pattern")
    return [folder / name for name in sorted(names, key=by_number)]
