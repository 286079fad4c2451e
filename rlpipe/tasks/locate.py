"""Find a task's file, and fetch or collect it on first use."""

import importlib
import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rlpipe import hub
from rlpipe.errors import DataError
from rlpipe.files import file_lock, home
from rlpipe.tasks.checksums import CHECKSUMS
from rlpipe.tasks.table import TASKS, Task

log = logging.getLogger(__name__)

_MINARI_ID = re.compile(r"([\w-]+/)*[\w-]+-v\d+")


def locate(task: Task) -> Path:
    if not task.has_data:
        raise DataError(f"the task {task.name} has no recorded data: it is learned online")
    if task.hub_id is not None:
        return _on_hub(task.hub_id)[0]
    checksum = CHECKSUMS.get(task.file_name)
    recipe = importlib.import_module(f"{__package__}.{task.recipe}") if task.recipe else None
    places = [home() / recipe.FILE_NAME] if recipe else [folder / task.file_name for folder in _folders(task)]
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


def named_task(source: object) -> Task | None:
    """Return the task that a source names. One on the hub may end in `@revision`, and OGBench's in `-val`."""
    if not isinstance(source, str):
        return None
    name, revision = hub.split_revision(source)
    task = TASKS.get(name)
    if not task and (whole := TASKS.get(name.removesuffix("-val"))) and whole.is_ogbench:
        task = replace(whole, name=name, urls=(f"{whole.urls[0].removesuffix('.npz')}-val.npz",))
    return task if revision is None or (task and task.hub_id and not Path(source).exists()) else None


def locate_source(
    source: str | os.PathLike[str], cameras: Sequence[str] | None = None, pinned: str | None = None
) -> tuple[Path, str | None]:
    """Return the path that a user means: their own, a task's, a Minari id's, or a hub id's.

    Only the videos of `cameras` are fetched. The second value, given as `pinned`, leads to the same data again.
    """
    name = os.fspath(source)
    if (task := named_task(source)) and task.hub_id:
        return _on_hub(task.hub_id + name.removeprefix(task.name), cameras, pinned)
    if task:
        return locate(task), None
    if is_minari_id(source):
        return _on_minari(name, pinned)
    if not hub.is_hub_id(source):
        return Path(source).expanduser(), None
    try:
        return _on_hub(name, cameras, pinned)
    except DataError:
        if _MINARI_ID.fullmatch(hub.split_revision(name)[0]):
            with suppress(DataError):
                return _on_minari(name, pinned)
        raise


def is_minari_id(name: object) -> bool:
    """Tell whether `name` is a Minari id. A short one could be a task or a hub id, so it must exist to count."""
    if not isinstance(name, str) or not _MINARI_ID.fullmatch(bare := hub.split_revision(name)[0]):
        return False
    return not Path(name).exists() and (bare.count("/") > 1 or (_minari_root() / name).is_dir())


def _on_hub(hub_id: str, cameras: Sequence[str] | None = None, pinned: str | None = None) -> tuple[Path, str]:
    from rlpipe.tasks.hub_data import locate_on_hub  # Arrow is slow to import

    try:
        folder = locate_on_hub(hub_id, cameras, pinned)
    except hub.Unavailable as error:
        raise DataError(f"{hub_id}: no such file or folder. As a data set on the hub: {error}") from error
    return folder, hub.commit_of(folder) or hub.LOCAL


def _on_minari(minari_id: str, pinned: str | None) -> tuple[Path, str | None]:
    from rlpipe.tasks.minari_data import locate_minari

    name, revision = hub.split_revision(minari_id)
    folder = locate_minari(name, revision if pinned in (None, hub.LOCAL) else pinned)
    return folder, hub.commit_of(folder)


def is_official(task: Task, path: Path) -> bool:
    """Tell whether a checksum is published for the task, and `path` matches it."""
    return task.file_name in CHECKSUMS and CHECKSUMS[task.file_name].matches(path)


def _minari_root() -> Path:
    from rlpipe.formats.minari.catalogue import minari_root  # the readers are slow to import

    return minari_root()


def _folders(task: Task) -> list[Path]:
    """Return the folders to look in. Downloads go to the first."""
    if task.is_ogbench:
        return [home() / "ogbench", Path("~/.ogbench/data").expanduser()]
    if shared := os.environ.get("D4RL_DATASET_DIR"):
        return [Path(shared).expanduser(), home() / "d4rl"]
    return [home() / "d4rl", Path("~/.d4rl/datasets").expanduser()]
