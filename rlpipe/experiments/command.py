"""What all commands share: messages on standard error, and mistakes without a traceback."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from rlpipe.errors import RlpipeError
from rlpipe.training.ranks import Ranks


@contextmanager
def as_command() -> Iterator[None]:
    with showing_messages(), exit_on_mistake():
        yield


@contextmanager
def showing_messages() -> Iterator[None]:
    """Of several ranks, only the leader speaks."""
    loggers = [logging.getLogger(name) for name in ("rlpipe", "hydra_plugins")]  # a launcher lists its jobs
    for logger in loggers:
        logger.setLevel(logging.INFO if Ranks.of_launcher().leads else logging.ERROR)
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
        # On a CPU, PyTorch has no class for it.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        sys.exit(f"error: out of memory. {error}")
    except KeyboardInterrupt:
        sys.exit(130)
