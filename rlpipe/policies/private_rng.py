"""Build networks without touching PyTorch's global generator, from which another thread may be drawing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class PrivateRandomNumbers(TorchDispatchMode):
    """Inside it, this thread's random tensors come from a generator of their own."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags and kwargs.get("generator") is None:
            for name in (func._overloadname, f"{func._overloadname}_generator", "generator"):
                overload = getattr(func.overloadpacket, name, None)
                if overload and any(each.name == "generator" for each in overload._schema.arguments):
                    return overload(*args, **kwargs | {"generator": self.generator})
        return func(*args, **kwargs)
