"""Data sets and weights from the Hugging Face hub. Its client is imported only to reach the hub or its cache."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlpipe.files import offline

COMMIT = r"[0-9a-f]{40}"
LOCAL = "local"
"""Stands for the revision of a data set that was read from a plain folder in LeRobot's home."""

_FILE_ENDINGS = (
    *(".hdf5", ".h5", ".pkl", ".zarr", ".pt", ".pth", ".safetensors", ".npz", ".npy", ".json", ".parquet", ".zip"),
    *(".csv", ".tsv", ".jsonl", ".arrow", ".feather", ".gz"),
)
_REVISION = re.compile(r"(.+)@(\w[\w.+-]*(?:/\w[\w.+-]*)*)", re.ASCII)


class Unavailable(Exception):
    """The hub's files are not on this machine, and cannot be fetched. The message says why."""

    def __init__(self, repo: str, kind: str, cause: str) -> None:
        address = f"https://huggingface.co/{'datasets/' * (kind == 'dataset')}{split_revision(repo)[0]}"
        super().__init__(f"{repo} is not on this machine, and {cause}. Get it from {address}")
        self.cause = cause


def split_revision(name: str) -> tuple[str, str | None]:
    """Split `name@revision`. The revision is a branch, a tag or a commit, or None if there is none."""
    found = _REVISION.fullmatch(name)
    return (found[1], found[2]) if found else (name, None)


def is_hub_id(name: object) -> bool:
    """Tell whether `name` reads `owner/name` or `owner/name@revision`, and is not meant as a path."""
    shaped = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", split_revision(name)[0], re.ASCII)
    return bool(shaped) and not str(name).endswith(_FILE_ENDINGS) and not Path(str(name)).exists()


def blob_folders(folder: Path) -> list[Path]:
    """Return where the cache keeps the files that `folder` links to, if it lies in a snapshot."""
    if (snapshot := _snapshot_of(folder)) is None:
        return []
    return [snapshot.parents[1] / "blobs", snapshot.parents[2] / "blobs"]  # its own, and the shared ones


def commit_of(path: Path) -> str | None:
    """Return the commit whose snapshot `path` lies in, if it lies in one."""
    snapshot = _snapshot_of(path)
    return snapshot.name if snapshot and re.fullmatch(COMMIT, snapshot.name) else None


def _snapshot_of(path: Path) -> Path | None:
    for folder in (path, *path.parents):
        if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith(("datasets--", "models--")):
            return folder
    return None


def is_allowed() -> bool:
    """Tell whether the user's settings allow downloads."""
    from huggingface_hub import constants

    return not (offline() or constants.HF_HUB_OFFLINE)


def default_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser()


def fetch(repo: str, kind: str, patterns: list[str] | None = None, **options: Any) -> Path:
    """Return the folder with a "dataset" or a "model". If the hub is out of reach, return what is cached of it.

    `repo` may end in `@revision`. The `options` go to the client's `snapshot_download`.
    """
    from huggingface_hub import snapshot_download

    name, revision = split_revision(repo)
    options = {"repo_type": kind, "revision": revision, "local_files_only": offline(), **options}
    with _explained(repo, kind):
        try:
            return Path(snapshot_download(name, allow_patterns=patterns, **options))
        except OSError as error:
            if partial := getattr(error, "snapshot_path", None):  # older clients return an incomplete snapshot
                return Path(partial)
            raise


def cached(repo: str, cache: Path) -> Path | None:
    """Return a data set's snapshot in `cache`, however incomplete it is."""
    try:
        return fetch(repo, "dataset", cache_dir=cache, local_files_only=True)
    except Unavailable:
        return None


def list_files(repo: str) -> list[str]:
    """Ask the hub for the files of a data set."""
    from huggingface_hub import HfApi

    name, revision = split_revision(repo)
    with _explained(repo, "dataset"):
        if not is_allowed():
            raise ConnectionError
        return HfApi().list_repo_files(name, revision=revision, repo_type="dataset")


@contextmanager
def _explained(repo: str, kind: str) -> Iterator[None]:
    from huggingface_hub.errors import RevisionNotFoundError

    try:
        yield
    except Exception as error:  # the HTTP client's errors have no base in common with the hub's
        if not is_allowed():
            cause = f"{'RLPIPE_OFFLINE' if offline() else 'HF_HUB_OFFLINE'} forbids downloads"
        elif isinstance(error, RevisionNotFoundError):
            cause = f"the hub has no revision {split_revision(repo)[1]!r} of it"
        else:
            first_line = str(error).strip().partition("\n")[0]
            cause = f"the download failed ({first_line})"
        raise Unavailable(repo, kind, cause) from error
