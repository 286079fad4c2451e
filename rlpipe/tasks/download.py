"""Download a file whole or not at all."""

import logging
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import h5py

from rlpipe.errors import DataError
from rlpipe.files import atomic, offline
from rlpipe.progress import progress_bar
from rlpipe.tasks.checksums import Checksum

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30.0


def download(urls: Sequence[str], target: Path, checksum: Checksum | None) -> None:
    """Fetch `target` from the first address that gives an intact HDF5 or `.npz` file."""
    failures = []
    for url in () if offline() else urls:
        log.info("Downloading %s", url)
        try:
            with atomic(target) as partial:
                _fetch(url, partial, target.name)
                if checksum is not None and not checksum.matches(partial):
                    raise OSError("the file does not match its published checksum")
                # Catches an error page, and a truncation that the server's headers do not show.
                (ZipFile(partial) if target.suffix == ".npz" else h5py.File(partial, "r", locking=False)).close()
            return
        except (OSError, HTTPException, BadZipFile) as error:
            failures.append(f"\n  {url}: {error}")
    cause = f"the download failed:{''.join(failures)}" if failures else "RLPIPE_OFFLINE forbids downloads."
    raise DataError(
        f"{target.name} is not on this machine, and {cause}\n"
        f"Get it from {urls[0]} and put it in {target.parent}, or give a file's path (data.path=FILE)."
    )


def _fetch(url: str, path: Path, label: str) -> None:
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, path.open("wb") as file:
        size = response.length
        with progress_bar(label, total=size, unit="B", unit_scale=True) as progress:
            while chunk := response.read(1 << 16):
                progress.update(file.write(chunk))
        if size is not None and file.tell() != size:
            raise OSError(f"the file was cut after {file.tell():,} of {size:,} bytes")
