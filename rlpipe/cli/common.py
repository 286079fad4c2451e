"""What all commands share: messages on standard error, and mistakes without a traceback."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from rlpipe.errors import RlpipeError
from rlpipe.imports import without_notices
from rlpipe.training.launcher import is_main_process


@contextmanager
def as_command() -> Iterator[None]:
    with without_notices(), showing_messages(), exit_on_mistake():
        yield


@contextmanager
def showing_messages() -> Iterator[None]:
    """Log to standard error. Of several ranks, only the main one does."""
    loggers = [logging.getLogger(name) for name in ("rlpipe", "hydra_plugins")]  # a launcher lists its jobs
    for logger in loggers:
        logger.setLevel(logging.INFO if is_main_process() else logging.ERROR)
        logger.propagate = False
        logger.handlers = [logging.StreamHandler(sys.stderr)]
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which is reported as leaked after SIGTERM
    with logging_redirect_tqdm(loggers):
        yield


@contextmanager
def exit_on_mistake() -> Iterator[None]:
    try:
        yield
    except (RlpipeError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        # PyTorch's class is known by name, so that it need not be imported. On a CPU it has none.
        named = type(error).__name__ == "OutOfMemoryError"
        if not (isinstance(error, MemoryError) or named or "can't allocate memory" in str(error)):
            raise
        sys.exit(f"error: out of memory. {error}")
    except KeyboardInterrupt:
        sys.exit(130)
