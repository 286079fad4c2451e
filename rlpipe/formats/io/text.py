"""Read JSON metadata within the limits."""

import json
from pathlib import Path
from typing import Any

from rlpipe.formats.io import limits
from rlpipe.formats.io.errors import reading
from rlpipe.formats.io.paths import require_inside


def read_text(path: Path) -> bytes:
    """Return the bytes of a JSON file."""
    with reading(path):
        limits.require_text(path, require_inside(path).st_size)
        return path.read_bytes()


def parse_metadata(text: str | bytes, source: object) -> Any:
    with reading(source):
        limits.expanded_bytes(value := json.loads(text), source)  # it refuses deep nesting
    return value
