"""The compile cache: one folder for each compiled update. The least recently used are removed when it is full."""

import getpass
import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rlpipe.files import atomic, file_lock, home

log = logging.getLogger(__name__)

MOST_BYTES = 2**30
_CHECKSUM = "sha256"


@contextmanager
def entry(key: str, build: Callable[[Path], None]) -> Iterator[Path]:
    """Yield the folder of this key. If it is missing or damaged, `build` first fills an empty one."""
    folder = home() / "compiled" / getpass.getuser() / key
    with ExitStack() as exits:
        if not _is_intact(folder):
            try:
                folder.parent.mkdir(parents=True, exist_ok=True)
                exits.enter_context(file_lock(folder))
            except OSError as error:
                log.warning("The compiled update cannot be cached: %s", error)
                folder = Path(exits.enter_context(tempfile.TemporaryDirectory()), key)
            if not _is_intact(folder):  # another run may have had the lock first
                _fill(folder, build)
                _make_room(folder)
        with suppress(OSError):  # a cache that is read-only still serves
            os.utime(folder)
        yield folder


def _fill(folder: Path, build: Callable[[Path], None]) -> None:
    if folder.exists():
        log.warning("The compiled update in %s has no matching checksum, so it is built again", folder)
        shutil.rmtree(folder)
    with atomic(folder) as partial:
        partial.mkdir()
        build(partial)
        (partial / _CHECKSUM).write_bytes(_checksum(partial))


def _make_room(newest: Path) -> None:
    """Remove the oldest entries beyond `MOST_BYTES`. A run that has loaded one is not disturbed."""
    entries = []
    for folder in newest.parent.iterdir():
        with suppress(OSError):  # a lock file, or an entry that another run is removing
            entries.append((folder.stat().st_mtime, sum(path.stat().st_size for path in folder.iterdir()), folder))
    total = sum(size for _, size, _ in entries)
    for _, size, folder in sorted(entries):
        if total > MOST_BYTES and folder != newest:
            shutil.rmtree(folder, ignore_errors=True)
            folder.with_name(f".{folder.name}.lock").unlink(missing_ok=True)
            total -= size


def _is_intact(folder: Path) -> bool:
    """Check an entry against its checksum. A damaged library could crash, or compute something else."""
    try:
        return (folder / _CHECKSUM).read_bytes() == _checksum(folder)
    except OSError:
        return False


def _checksum(folder: Path) -> bytes:
    contents = (path.read_bytes() for path in sorted(folder.glob("update.*")))
    return hashlib.sha256(b"".join(contents)).hexdigest().encode()
