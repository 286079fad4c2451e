"""Build networks without touching PyTorch's global generator, from which another thread may be drawing."""

from collections.abc import Sequence
from typing import Any

import torch

from rlpipe.torch_private import TorchDispatchMode, overload_with_generator


class PrivateRandomNumbers(TorchDispatchMode):
    """Inside it, this thread's random tensors come from a generator of their own."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        draws = torch.Tag.nondeterministic_seeded in func.tags and kwargs.get("generator") is None
        if draws and (overload := overload_with_generator(func)):
            return overload(*args, **kwargs | {"generator": self.generator})
        return func(*args, **kwargs)
