"""Choose a device that works, and set up its kernels."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from rlpipe.errors import RlpipeError
from rlpipe.training.compile.tracing import first_line

log = logging.getLogger(__name__)

_ADVICE = "Install a PyTorch that suits the GPU and its driver"


def choose_device(name: str, local_rank: int | None = None) -> torch.device:
    """Return the device that `name` means. In a distributed run, each rank takes the GPU of its `local_rank`."""
    if name == "mps" and local_rank is not None:
        raise RlpipeError("device=mps runs in one process. Start it without torchrun")
    if name == "mps" and not torch.backends.mps.is_available():
        raise RlpipeError("device=mps, but PyTorch finds no Apple GPU. Use device=cpu")
    if name in ("cpu", "mps"):
        return torch.device(name)
    if local_rank is not None and name.startswith("cuda:"):
        raise RlpipeError(f"device={name} would put all ranks on one GPU. Use device=cuda, and CUDA_VISIBLE_DEVICES")
    device = torch.device(name if name.startswith("cuda:") else "cuda" if local_rank is None else f"cuda:{local_rank}")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        if name == "auto" and not count:
            return torch.device("cpu")
        built = "" if torch.backends.cuda.is_built() else ", since it was built without CUDA"
        raise RlpipeError(f"device={device}, but PyTorch finds no such GPU{built}. Use device=cpu")
    if fault := _fault_of(device):
        if name != "auto" or local_rank is not None:
            raise RlpipeError(f"device={name}, but PyTorch cannot use the GPU ({fault}). {_ADVICE}, or use device=cpu")
        log.warning("Running on the CPU, because PyTorch cannot use the GPU (%s). %s", fault, _ADVICE)
        return torch.device("cpu")
    return device


def _fault_of(device: torch.device) -> str | None:
    """Run one kernel. A GPU is counted even if its driver is too old, or if this PyTorch has no kernels for it."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        if not torch.cuda.is_available():
            return str(caught[0].message).partition(". ")[0] if caught else "CUDA does not start"
    try:
        torch.ones((), device=device).item()
    except RuntimeError as error:
        return first_line(error)
    return None


@contextmanager
def cuda_backends(*, tf32: bool | None, cudnn_benchmark: bool | None) -> Iterator[None]:
    """Set PyTorch's global switches inside the block. None leaves one as it is."""
    matmul = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn
    switches: list[tuple[Any, list[Any]]] = [(matmul, [matmul]), (cudnn, [cudnn.conv, cudnn.rnn])]
    with ExitStack() as exits:
        # PyTorch has two interfaces for TF32. The older sets both, and the newer can always be read.
        for backend, parts in switches:
            if tf32 is not None and tf32 != (parts[0].fp32_precision == "tf32"):
                for part in parts:
                    exits.callback(setattr, part, "fp32_precision", part.fp32_precision)
                exits.callback(setattr, backend, "allow_tf32", not tf32)
                backend.allow_tf32 = tf32
        if cudnn_benchmark not in (None, cudnn.benchmark):
            exits.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            cudnn.benchmark = cudnn_benchmark
        yield
