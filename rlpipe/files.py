"""The cache folder, and writes that a crash cannot leave half done."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import AcquireReturnProxy, FileLock, Timeout

from rlpipe.errors import RlpipeError

log = logging.getLogger(__name__)


def home() -> Path:
    """Return the folder that holds downloaded, collected and decoded data, and compiled updates."""
    return Path(os.environ.get("RLPIPE_HOME") or "~/.cache/rlpipe").expanduser()


def offline() -> bool:
    return os.environ.get("RLPIPE_OFFLINE", "").lower() not in ("", "0", "false")


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Give a path for a file or a new folder, which becomes `target` only if the block ends without an error.

    The path is always the same, so a write that was killed is cleared by the next one. Writers must take turns.
    """
    partial = target.with_name(f".{target.name}.part")
    _remove(partial)  # also a link, which would lead the write elsewhere
    try:
        yield partial
        for path in filter(Path.is_file, partial.rglob("*")) if partial.is_dir() else [partial]:
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        partial.replace(target)
    finally:
        _remove(partial)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    if os.path.lexists(path):
        path.unlink()


@contextmanager
def claimed(target: Path) -> Iterator[None]:
    """Refuse a path that a user has named for output, unless it is new and no one else is writing it."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with file_lock(target) as lock:
            try:
                if os.path.lexists(target):
                    raise RlpipeError(f"{target} exists already, and is never overwritten. Choose another path")
                yield
            finally:
                Path(lock.lock_file).unlink(missing_ok=True)  # the folder is the user's
    except OSError as error:
        raise RlpipeError(f"cannot write {target}: {error}") from error


def file_lock(target: Path) -> AcquireReturnProxy:
    """Wait until no other process is making `target`."""
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another run, which is getting %s", target.name)
        return lock.acquire()


def write_text(target: Path, text: str) -> None:
    with atomic(target) as partial:
        partial.write_text(text, encoding="utf-8")


def write_output(target: Path, text: str) -> None:
    """Write a file that a user has named, and the folders above it."""
    try:
        target.expanduser().parent.mkdir(parents=True, exist_ok=True)
        write_text(target.expanduser(), text)
    except (OSError, ValueError) as error:
        raise RlpipeError(f"cannot write {target}: {error}") from error
