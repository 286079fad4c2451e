"""Hash a data set's files and infos, so that a cache or a resumed run notices when they change."""

import contextlib
import hashlib
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe import schema
from rlpipe.files import home
from rlpipe.schema import Key

# File times are coarse: a file written just now could change again and keep its times.
_MIN_AGE_SECONDS = 3


def file_digest(path: Path) -> bytes:
    """Return the hash of a file's content. It is cached until the file changes."""
    stat = path.stat()
    identity = (str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    cached = home() / "digests" / hashlib.sha256(ascii(identity).encode()).hexdigest()
    with contextlib.suppress(OSError):
        if len(digest := cached.read_bytes()) == hashlib.sha256().digest_size:
            return digest
    old_enough = time.time() - max(stat.st_mtime, stat.st_ctime) > _MIN_AGE_SECONDS
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    if old_enough:
        with contextlib.suppress(OSError):  # a read-only cache still serves
            cached.parent.mkdir(parents=True, exist_ok=True)
            cached.write_bytes(digest)
    return digest


class InfoHashes:
    """Hashes the infos, which the rows' fingerprint leaves out. Checkpoints store these, so the recipe must not change.

    Each info has its own hash, because shards are read once, before the objective says which infos it needs.
    """

    def __init__(self) -> None:
        self.hashes: dict[Key, Any] = defaultdict(hashlib.sha256)

    def add(self, columns: Mapping[Key, Any]) -> None:
        for key, column in columns.items():
            if schema.within(key, schema.INFO):
                self.hashes[key].update(np.ascontiguousarray(column).data)

    def of(self, keys: Iterable[Key]) -> dict[str, str]:
        return {schema.name_of(key): self.hashes[key].hexdigest() for key in keys if key in self.hashes}
