"""Hashes of files' content, remembered for as long as a file is untouched."""

import contextlib
import hashlib
import time
from pathlib import Path

from rlpipe.files import home

# File times are coarse: a file written just now could change again and keep its times.
_SETTLED_SECONDS = 3


def file_digest(path: Path) -> bytes:
    stat = path.stat()
    identity = (str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    memo = home() / "digests" / hashlib.sha256(ascii(identity).encode()).hexdigest()
    with contextlib.suppress(OSError):
        if len(digest := memo.read_bytes()) == hashlib.sha256().digest_size:
            return digest
    settled = time.time() - max(stat.st_mtime, stat.st_ctime) > _SETTLED_SECONDS
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    if settled:
        with contextlib.suppress(OSError):  # a read-only cache still serves
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_bytes(digest)
    return digest
