"""Read a run's `metrics.jsonl`."""

import contextlib
import json
from pathlib import Path
from typing import Any


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Return the whole lines of a metrics file. A run that was killed may have left half of one."""
    lines = []
    for text in path.read_bytes().splitlines() if path.is_file() else []:
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(text):
                case {"step": int()} as line if all(isinstance(each, int | float | None) for each in line.values()):
                    lines.append(line)
    return lines
