"""Progress bars."""

import sys
import threading
import time
from typing import Any

from tqdm import tqdm


class _Bar(tqdm):
    _lock = threading.RLock()  # the default is one of `multiprocessing`, which would fix the start method

    def refresh(self, *arguments: Any, **options: Any) -> None:
        """Draw the bar, but not for a log message before its delay is over: nothing would end that line."""
        if self.disable or not self.delay or time.time() >= self.start_t + self.delay:
            super().refresh(*arguments, **options)


def progress_bar(label: str, **options: Any) -> tqdm:
    """Return a bar that is redrawn seldom where it goes to a log file."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return _Bar(desc=label, mininterval=interval, maxinterval=60, dynamic_ncols=True, **options)
