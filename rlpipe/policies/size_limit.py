"""Build networks from sizes that a file declares, without letting it ask for all memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rlpipe.errors import RlpipeError

_MAKERS: tuple[Any, ...] = (torch.empty, torch.zeros, torch.ones, torch.full, torch.eye)
_MAKERS += (torch.rand, torch.randn, torch.arange, torch.linspace)
_MOST_TENSORS = 5000


class SizeLimit(TorchFunctionMode):
    """Limits the total number of `values` in new tensors. A tensor beyond the limit is refused before it is made."""

    def __init__(self, values: int, subject: str) -> None:
        super().__init__()
        self.refusal = f"{subject} would take more than {values:,} values or {_MOST_TENSORS:,} tensors"
        self.values, self.tensors = values, _MOST_TENSORS

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _MAKERS:
            try:
                self.values -= func(*args, **kwargs | {"device": "meta"}).numel()
            except (RuntimeError, TypeError, OverflowError) as error:
                raise RlpipeError(self.refusal) from error  # its size overflows
            self.tensors -= 1
            if min(self.values, self.tensors) < 0:
                raise RlpipeError(self.refusal)
        return func(*args, **kwargs)
