"""Progress bars."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(label: str, **options: Any) -> tqdm:
    """Return a bar that is redrawn seldom where it goes to a log file."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(desc=label, mininterval=interval, maxinterval=60, dynamic_ncols=True, **options)
