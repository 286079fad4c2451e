"""Published sizes and hashes of the official files."""

import hashlib
from pathlib import Path
from typing import NamedTuple


class Checksum(NamedTuple):
    size: int
    sha256: str

    def matches(self, path: Path) -> bool:
        if not path.is_file() or path.stat().st_size != self.size:
            return False
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self.sha256


_, *_LINES = Path(__file__).with_suffix(".tsv").read_text(encoding="utf-8").splitlines()
CHECKSUMS = {name: Checksum(int(size), sha256) for name, size, sha256 in map(str.split, _LINES)}
