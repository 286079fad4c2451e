"""Keep a fit and the program that calls it from disturbing each other."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torchrl.checkpoint import GlobalRNGState

from rlpipe.imports import without_notices

log = logging.getLogger(__name__)

_FITTING = threading.RLock()


@contextmanager
def isolated() -> Iterator[None]:
    """Give the caller's random state back afterwards. Fits in threads take turns, since that state is global."""
    if not _FITTING.acquire(blocking=False):
        log.info("Waiting for the fit in another thread. Use processes to train side by side")
        _FITTING.acquire()
    with ExitStack() as exits:
        exits.callback(_FITTING.release)
        exits.callback(GlobalRNGState().load_state_dict, GlobalRNGState().state_dict())
        exits.enter_context(torch_defaults())
        exits.enter_context(without_notices())
        yield


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Undo the caller's `no_grad`, `inference_mode`, autocast, default dtype and default device inside the block."""
    with ExitStack() as exits:
        exits.enter_context(torch.inference_mode(False))
        exits.enter_context(torch.enable_grad())
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            exits.enter_context(torch.autocast(device, enabled=False))
        if (dtype := torch.get_default_dtype()) != torch.float32:
            exits.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            exits.enter_context(torch.device("cpu"))
        yield
