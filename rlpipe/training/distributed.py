"""The processes that `torchrun` has started for one run, and what they exchange."""

import atexit
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from rlpipe.errors import RlpipeError
from rlpipe.training.compile.tracing import first_line
from rlpipe.training.launcher import launched_rank

Value = TypeVar("Value")

_LONGEST_EVALUATION = timedelta(days=1)


class RankLost(RlpipeError):
    """An exchange between the ranks has failed."""


@dataclass(frozen=True)
class Ranks:
    """By default, one process alone. Every rank must call the same methods in the same order."""

    rank: int = 0
    world_size: int = 1
    local: int = 0
    """Its number on its own machine."""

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
        with noticing_losses():
            if not dist.is_initialized():
                dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
                atexit.register(_leave)
            _control()

    def mean(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Average over the ranks, in one exchange that can be traced."""
        if self.world_size == 1:
            return list(tensors)
        exchange, everyone = torch.ops._c10d_functional, cast(dist.ProcessGroup, dist.group.WORLD).group_name
        flat = torch.cat([tensor.detach().float().flatten() for tensor in tensors])
        means = exchange.wait_tensor(exchange.all_reduce(flat, "sum", everyone)) / self.world_size
        parts = means.split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

    def joined(self, values: Tensor) -> Tensor:
        """Given a value for each row of this rank's share, return those of the whole batch, in its order."""
        if self.world_size == 1:
            return values
        shares = [torch.empty_like(values) for _ in range(self.world_size)]
        dist.all_gather(shares, values)
        return torch.stack(shares, dim=1).flatten()

    def all_gather_object(self, value: Value) -> list[Value]:
        """Return every rank's `value`, the leader's first."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            with noticing_losses():
                dist.all_gather_object(values, value, _control())
        return values

    def broadcast_from_main(self, tensors: Sequence[Tensor]) -> None:
        with noticing_losses():
            for tensor in tensors:
                dist.broadcast(dense := tensor.detach().contiguous(), 0)
                tensor.detach().copy_(dense)


@contextmanager
def noticing_losses() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLost(f"a rank has ended or failed ({first_line(error)})") from error


@functools.cache
def _control() -> Any:
    """A group for the messages between updates, in which the others wait while the leader evaluates."""
    return dist.new_group(backend="gloo", timeout=_LONGEST_EVALUATION)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
