"""The cache folder, and writes that neither a crash nor a signal can leave half done."""

import _thread
import errno
import functools
import logging
import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import AcquireReturnProxy, BaseFileLock, FileLock, SoftFileLease, Timeout

from rlpipe.errors import RlpipeError

log = logging.getLogger(__name__)

LEASE_SECONDS = 30.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)  # the last is Linux's own ENOTSUPP

_signals: list[int] = []
"""Those that have arrived inside `stoppable`."""


def home() -> Path:
    """Return the folder that holds downloaded, collected and decoded data, and compiled updates."""
    return Path(os.environ.get("RLPIPE_HOME") or "~/.cache/rlpipe").expanduser()


def offline() -> bool:
    """Tell whether `RLPIPE_OFFLINE` forbids downloads."""
    return os.environ.get("RLPIPE_OFFLINE", "").lower() not in ("", "0", "false")


@contextmanager
def stoppable() -> Iterator[None]:
    """Make SIGINT and SIGTERM unwind a command's stack, and exit with the status 130 or 143.

    Python drops an exception that is raised in a destructor or a callback, and libraries may swallow one. So the
    signal is repeated until the block ends, and `atomic` looks for it before it renames anything.
    """
    ended, unraisable_hook = threading.Event(), sys.unraisablehook

    def repeat() -> None:
        while not ended.wait(0.02):
            _thread.interrupt_main(signal.Signals(_signals[0]))

    repeater = threading.Thread(target=repeat, daemon=True)

    def handle(number: int, _frame: object) -> None:
        first = not _signals
        _signals.append(number)
        if first and not ended.is_set():
            sys.unraisablehook = lambda _: None  # it would print each dropped exit
            repeater.start()
        if not ended.is_set():
            _exit_if_signalled()

    handlers = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        ended.set()
        if repeater.is_alive():
            repeater.join()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        sys.unraisablehook = unraisable_hook
        if _signals:  # also in place of an error that a library has made of the exit
            status = 128 + _signals[0]
            _signals.clear()
            sys.exit(status)


def _exit_if_signalled() -> None:
    """Exit if a signal has arrived, unless the stack is unwinding already: its clean-up must not be cut short."""
    error = sys.exception()
    while isinstance(error, Exception):
        error = error.__context__
    if _signals and error is None:
        sys.exit(128 + _signals[0])


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a folder, which becomes `target` if the block ends without an error.

    The path is always the same, so a write that was killed is cleared by the next one. Hold a `file_lock` around it.
    """
    partial = target.with_name(f".{target.name}.part")
    _remove(partial)  # also a link, which would lead the write elsewhere
    try:
        yield partial
        for path in filter(Path.is_file, partial.rglob("*")) if partial.is_dir() else [partial]:
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        _exit_if_signalled()
        partial.replace(target)
    finally:
        _remove(partial)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    if os.path.lexists(path):
        path.unlink()


@contextmanager
def new_output(target: Path) -> Iterator[None]:
    """Lock an output path that a user has named, and refuse it if it exists already."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock = lock_at(_lock_file(target))
        try:
            _acquire(lock, target)
            if os.path.lexists(target):
                raise RlpipeError(f"{target} exists already, and is never overwritten. Choose another path")
            yield
        finally:
            with suppress(Timeout), lock.acquire(blocking=False):  # never remove another process's lock
                _lock_file(target).unlink(missing_ok=True)  # the folder is the user's
            lock.release(force=True)
    except OSError as error:
        raise RlpipeError(f"cannot write {target}: {error}") from error


def file_lock(target: Path) -> AcquireReturnProxy:
    """Wait until no other process is writing `target`, and lock it."""
    return _acquire(lock_at(_lock_file(target)), target)


def lock_at(path: Path) -> BaseFileLock:
    """Return a lock that ends with its process. Some clusters' file systems have no `flock`, and there it is a lease.

    A lease's holder keeps renewing it, and a process that waits takes over one that has stood for `LEASE_SECONDS`.
    """
    lock = FileLock(path, fallback_to_soft=False)
    try:
        with suppress(Timeout), lock.acquire(blocking=False):
            pass
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        _say_once("This file system has no flock, so files are locked with leases")
        return SoftFileLease(path.with_name(f"{path.name}.lease"), lease_duration=LEASE_SECONDS)
    return lock


_say_once = functools.cache(log.info)


def _lock_file(target: Path) -> Path:
    return target.with_name(f".{target.name}.lock")


def _acquire(lock: BaseFileLock, target: Path) -> AcquireReturnProxy:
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
