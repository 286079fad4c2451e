"""Find a task's file, and fetch or collect it on first use."""

import importlib
import logging
import os
import re
from pathlib import Path

from rlpipe import hub
from rlpipe.errors import DataError
from rlpipe.files import file_lock, home
from rlpipe.tasks.checksums import CHECKSUMS
from rlpipe.tasks.table import Task

log = logging.getLogger(__name__)

_MINARI_ID = re.compile(r"([\w-]+/)*[\w-]+-v\d+")


def locate(task: Task) -> Path:
    if not task.has_data:
        raise DataError(f"the task {task.name} has no recorded data: it is learned online")
    if task.hub_id is not None:
        return locate_on_hub(task.hub_id)
    checksum = CHECKSUMS.get(task.file_name)
    recipe = importlib.import_module(f"{__package__}.{task.recipe}") if task.recipe else None
    places = [home() / recipe.FILE_NAME] if recipe else [folder / task.file_name for folder in _d4rl_folders()]
    for path in places:
        if path.exists():
            if checksum is not None and path.stat().st_size != checksum.size:
                log.warning("%s is not the official file, which has %s bytes", path, f"{checksum.size:,}")
            return path

    target = places[0]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with file_lock(target):
            if target.exists():  # another run got the lock first
                pass
            elif recipe:
                log.info("Collecting the demo data into %s", target)
                recipe.collect(target)
            else:
                from rlpipe.tasks.download import download  # HDF5 and HTTP are slow to import

                download(task.urls, target, checksum)
    except OSError as error:
        address = f"Get it from {task.urls[0]}, or choose" if task.urls else "Choose"
        raise DataError(
            f"{target} is missing and cannot be written ({error}). {address} another cache folder"
        ) from error
    return target


def locate_source(source: str | os.PathLike[str]) -> Path:
    """Return the path that a user means: their own, a Minari id's, or a hub id's."""
    if not is_minari_id(source):
        return locate_on_hub(str(source)) if hub.is_hub_id(source) else Path(source).expanduser()
    if not (_minari_root() / source).is_dir():
        raise DataError(
            f"{source}: no such file, nor a Minari data set in {_minari_root()} (MINARI_DATASETS_PATH). "
            f"`minari download {source}` fetches one"
        )
    return _minari_root() / source


def is_minari_id(name: object) -> bool:
    """Tell whether `name` is a Minari id. A short one could be a task or a hub id, so it must exist to count."""
    if not isinstance(name, str) or not _MINARI_ID.fullmatch(name) or Path(name).exists():
        return False
    return name.count("/") > 1 or (_minari_root() / name).is_dir()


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


def _minari_root() -> Path:
    from rlpipe.formats.minari.catalogue import minari_root  # the readers are slow to import

    return minari_root()


def _d4rl_folders() -> list[Path]:
    """Return the folders to look in. Downloads go to the first."""
    if shared := os.environ.get("D4RL_DATASET_DIR"):
        return [Path(shared).expanduser(), home() / "d4rl"]
    return [home() / "d4rl", Path("~/.d4rl/datasets").expanduser()]
