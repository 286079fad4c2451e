"""Find a task's file, and fetch or collect it on first use."""

import logging
import os
from pathlib import Path

from rlpipe import hub
from rlpipe.errors import DataError
from rlpipe.files import home, turn
from rlpipe.tasks import demo
from rlpipe.tasks.checksums import CHECKSUMS
from rlpipe.tasks.download import download
from rlpipe.tasks.table import DEMO, Task

log = logging.getLogger(__name__)


def locate(task: Task) -> Path:
    if not task.has_data:
        raise DataError(f"the task {task.name} has no recorded data: it is learned online")
    if task.hub_id is not None:
        return locate_on_hub(task.hub_id)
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
        with turn(target):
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


def locate_on_hub(hub_id: str) -> Path:
    lerobot_copy = Path(os.environ.get("HF_LEROBOT_HOME") or "~/.cache/huggingface/lerobot").expanduser() / hub_id
    if (lerobot_copy / "meta/info.json").is_file():
        return lerobot_copy
    try:
        return hub.fetch(hub_id, "dataset")
    except hub.Unavailable as error:
        raise DataError(f"{hub_id}: no such file or folder. As a data set on the hub: {error}") from error


def is_official(task: Task, path: Path) -> bool:
    """Tell whether a checksum is published for the task, and `path` matches it."""
    return task.file_name in CHECKSUMS and CHECKSUMS[task.file_name].matches(path)


def _d4rl_folders() -> list[Path]:
    """Return the folders to look in. Downloads go to the first."""
    if shared := os.environ.get("D4RL_DATASET_DIR"):
        return [Path(shared).expanduser(), home() / "d4rl"]
    return [home() / "d4rl", Path("~/.d4rl/datasets").expanduser()]
