"""Find a data set by its Minari id, and download it to where the minari package would."""

import logging
import os
from pathlib import Path, PurePosixPath

from rlpipe import hub
from rlpipe.errors import DataError
from rlpipe.formats.minari.catalogue import is_whole, minari_root

log = logging.getLogger(__name__)

_DEFAULT_REMOTE = "hf://farama-minari"


def locate_minari(name: str, revision: str | None) -> Path:
    """Return the folder of an id. `A/B/name-v0` is the folder `B/name-v0` of the hub's data set `farama-minari/A`."""
    local = minari_root() / name
    if revision is None and is_whole(local):
        return local
    try:
        return _download(name, revision)
    except (hub.Unavailable, DataError) as error:
        if revision is None and local.is_dir():
            return local  # the reader says what it lacks
        cause = error.cause if isinstance(error, hub.Unavailable) else error
        raise DataError(
            f"{name}: no such file, nor a Minari data set in {minari_root()} (MINARI_DATASETS_PATH), and {cause}. "
            f"`minari download {name}` also fetches one"
        ) from error


def _download(name: str, revision: str | None) -> Path:
    remote = os.environ.get("MINARI_REMOTE") or _DEFAULT_REMOTE
    if not remote.startswith("hf://"):
        raise DataError(f"rlpipe downloads only from hf://OWNER, but MINARI_REMOTE is {remote}")
    group, _, inner = name.partition("/")
    repo, root = f"{remote.removeprefix('hf://').strip('/')}/{group}", minari_root() / group
    patterns = [f"{inner}/*"]
    if revision or not hub.is_allowed():  # Minari's own folder holds one revision, so others go to the hub's cache
        folder = hub.fetch(f"{repo}@{revision or 'main'}", "dataset", patterns) / inner
    else:
        if not any(file.startswith(f"{inner}/data/") for file in hub.list_files(repo)):
            raise DataError(f"the hub's {repo} has no folder {inner}")
        log.info("Downloading %s from the hub's %s into %s", name, repo, minari_root())
        namespaces = [str(parent / "namespace_metadata.json") for parent in PurePosixPath(inner).parents]
        patterns += [file for file in namespaces if not (root / file).exists()]
        hub.fetch(repo, "dataset", patterns, local_dir=root)
        folder = root / inner
    if not folder.is_dir():
        raise DataError(f"{folder.parent} has no copy of it either")
    return folder
