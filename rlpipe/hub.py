"""Data sets and weights from the Hugging Face hub, in its own cache."""

import re
from pathlib import Path

from rlpipe.files import offline

_FILE_ENDINGS = (".hdf5", ".h5", ".pkl", ".zarr", ".pt", ".pth", ".safetensors", ".npz", ".json", ".parquet", ".zip")


class Unavailable(Exception):
    """The hub's files are not on this machine, and cannot be fetched. The message says why."""


def is_hub_id(name: object) -> bool:
    """Tell whether `name` reads `owner/name`, and is not meant as a path."""
    shaped = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)
    return bool(shaped) and not str(name).endswith(_FILE_ENDINGS) and not Path(str(name)).exists()


def blob_folders(folder: Path) -> list[Path]:
    """Return where the cache keeps the files that `folder` links to, if it lies in a snapshot."""
    for snapshots in folder.parents:
        if snapshots.name == "snapshots" and snapshots.parent.name.startswith(("datasets--", "models--")):
            return [snapshots.parent / "blobs", snapshots.parent.parent / "blobs"]  # its own, and the shared ones
    return []


def fetch(repo: str, kind: str, patterns: list[str] | None = None) -> Path:
    """Return the folder with a "dataset" or a "model". If it cannot be completed, return what there is."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repo, repo_type=kind, allow_patterns=patterns, local_files_only=offline()))
    except Exception as error:  # the HTTP client's errors have no base in common with the hub's
        if partial := getattr(error, "snapshot_path", None):  # older clients return an incomplete snapshot themselves
            return Path(partial)
        first_line = str(error).strip().partition("\n")[0]
        cause = "RLPIPE_OFFLINE forbids downloads" if offline() else f"the download failed ({first_line})"
        address = f"https://huggingface.co/{'datasets/' * (kind == 'dataset')}{repo}"
        raise Unavailable(f"{repo} is not on this machine, and {cause}. Get it from {address}") from error
