"""Hash the content of files, and cache each hash until its file changes."""

import contextlib
import hashlib
import time
from pathlib import Path

from rlpipe.files import home

# File times are coarse: a file written just now could change again and keep its times.
_MIN_AGE_SECONDS = 3


def file_digest(path: Path) -> bytes:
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
