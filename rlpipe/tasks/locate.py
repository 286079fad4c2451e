"""Find a task's file, and fetch or collect it on first use."""

import logging
import os
from pathlib import Path

from filelock import AcquireReturnProxy, FileLock, Timeout

from rlpipe.errors import DataError
from rlpipe.files import home
from rlpipe.tasks import demo
from rlpipe.tasks.checksums import CHECKSUMS
from rlpipe.tasks.download import download
from rlpipe.tasks.table import DEMO, Task

log = logging.getLogger(__name__)


def locate(task: Task) -> Path:
    checksum = CHECKSUMS.get(task.file_name)
    places = [home() / demo.FILE_NAME] if task.name == DEMO else [folder / task.file_name for folder in _d4rl_folders()]
    for path in places:
        if path.exists():
            if checksum is not None and path.stat().st_size != checksum.size:
                log.warning("%s is not the official file, which has %s bytes", path, f"{checksum.size:,}")
            return path

    target = places[0]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _turn(target):
            if target.exists():  # another run got the lock first
                pass
            elif task.name == DEMO:
                demo.collect(task, target)
            else:
                download(task.urls, target, checksum)
    except OSError as error:
        address = f"Get it from {task.urls[0]}, or choose" if task.urls else "Choose"
        raise DataError(
            f"{target} is missing and cannot be written ({error}). {address} another cache folder"
        ) from error
    return target


def is_official(task: Task, path: Path) -> bool:
    """Tell whether a checksum is published for the task, and `path` matches it."""
    return task.file_name in CHECKSUMS and CHECKSUMS[task.file_name].matches(path)


def _turn(target: Path) -> AcquireReturnProxy:
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another run, which is getting %s", target.name)
        return lock.acquire()


def _d4rl_folders() -> list[Path]:
    """Return the folders to look in. Downloads go to the first."""
    if shared := os.environ.get("D4RL_DATASET_DIR"):
        return [Path(shared).expanduser(), home() / "d4rl"]
    return [home() / "d4rl", Path("~/.d4rl/datasets").expanduser()]
