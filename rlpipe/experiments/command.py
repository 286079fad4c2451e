"""What all commands share: messages on standard error, and mistakes without a traceback."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm.contrib.logging import logging_redirect_tqdm

from rlpipe.errors import RlpipeError


@contextmanager
def as_command() -> Iterator[None]:
    logger = logging.getLogger("rlpipe")
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(logging.StreamHandler(sys.stderr))
    with logging_redirect_tqdm([logger]), exit_on_mistake():
        yield


@contextmanager
def exit_on_mistake() -> Iterator[None]:
    try:
        yield
    except (RlpipeError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
