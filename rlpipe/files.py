"""The cache folder, and writes that a crash cannot leave half done."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def home() -> Path:
    """Return the folder that holds downloaded and collected data."""
    return Path(os.environ.get("RLPIPE_HOME") or "~/.cache/rlpipe").expanduser()


def offline() -> bool:
    return os.environ.get("RLPIPE_OFFLINE", "").lower() not in ("", "0", "false")


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Give a path to write to, which becomes `target` only if the block ends without an error.

    The path is always the same, so a write that was killed is cleared by the next one. Writers must take turns.
    """
    partial = target.with_name(f".{target.name}.part")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_text(target: Path, text: str) -> None:
    with atomic(target) as partial:
        partial.write_text(text, encoding="utf-8")
