"""Data-parallel training (DDP): the ranks that `torchrun` has started, and their collective operations."""

import atexit
import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from rlpipe.errors import RlpipeError
from rlpipe.torch_private import traceable_all_reduce
from rlpipe.training.compile.tracing import first_line
from rlpipe.training.launcher import launched_rank

Value = TypeVar("Value")

_LONGEST_EVALUATION = timedelta(days=1)


class RankLost(RlpipeError):
    """A collective operation has failed, because another rank has ended."""


@dataclass(frozen=True)
class Ranks:
    """This process's place among the ranks; by default it is the only one. All must make the same calls."""

    rank: int = 0
    world_size: int = 1
    local: int = 0
    """The local rank: its number on its own machine."""

    @classmethod
    def of_launcher(cls) -> "Ranks":
        return cls(*launched_rank())

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def join(self, device: torch.device) -> None:
        if self.world_size == 1:
            return
        if device.type == "cuda":
            torch.cuda.set_device(device)
        with detecting_lost_ranks():
            if not dist.is_initialized():
                dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
                atexit.register(_destroy_group)
            _control_group()

    def mean(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Average over the ranks, in one all-reduce that can be traced."""
        if self.world_size == 1:
            return list(tensors)
        everyone = cast(dist.ProcessGroup, dist.group.WORLD).group_name
        flat = torch.cat([tensor.detach().float().flatten() for tensor in tensors])
        with detecting_lost_ranks():
            means = traceable_all_reduce(flat, everyone) / self.world_size
        parts = means.split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

    def joined(self, values: Tensor) -> Tensor:
        """Gather one value per row from every rank's share, and return them in the order of the whole batch."""
        if self.world_size == 1:
            return values
        shares = [torch.empty_like(values) for _ in range(self.world_size)]
        with detecting_lost_ranks():
            dist.all_gather(shares, values)
        return torch.stack(shares, dim=1).flatten()

    def all_gather_object(self, value: Value) -> list[Value]:
        """Return every rank's `value`, in the order of the ranks."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            with detecting_lost_ranks():
                dist.all_gather_object(values, value, _control_group())
        return values

    def broadcast_from_main(self, tensors: Sequence[Tensor]) -> None:
        with detecting_lost_ranks():
            for tensor in tensors:
                dist.broadcast(dense := tensor.detach().contiguous(), 0)
                tensor.detach().copy_(dense)


@contextmanager
def detecting_lost_ranks(*, in_graph: bool = False) -> Iterator[None]:
    """Report a failed collective operation as a lost rank. The block must hold nothing else that can fail.

    A compiled graph also holds the loss. With `in_graph`, only errors that name a collective back end count.
    """
    try:
        yield
    except RuntimeError as error:
        if in_graph and not re.search("gloo|nccl|c10d|^Dist", first_line(error), re.IGNORECASE):
            raise
        raise RankLost(f"a rank has ended or failed ({first_line(error)})") from error


@functools.cache
def _control_group() -> Any:
    """Return the process group for messages between updates. Ranks wait in it while the main rank evaluates."""
    return dist.new_group(backend="gloo", timeout=_LONGEST_EVALUATION)


def _destroy_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
