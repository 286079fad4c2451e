"""Decompositions of some operators, which Inductor can fuse with their neighbours on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlpipe.torch_private import FOREACH_NORM_OPERATOR

aten = torch.ops.aten


def _matmul(left: Tensor, right: Tensor) -> Any:
    """Multiply by a vector elementwise. In a value head, a call to BLAS and a pass over memory would cost more."""
    if left.dtype != torch.float32:
        return NotImplemented
    if left.shape[-1] == 1:
        return left * right
    if right.shape[-1] == 1:
        return (left * right.mT).sum(-1, keepdim=True)
    if left.shape[-2] == 1:
        return (left.mT * right).sum(-2, keepdim=True)
    return NotImplemented


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    """Add the bias separately, so that it fuses with the activation. BLAS would first copy it into every row."""
    if factors or left.dtype != torch.float32:
        return NotImplemented
    return left @ right + bias


def _foreach_norm(tensors: list[Tensor], order: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


FOR_CPU: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _matmul,
    aten.bmm.default: _matmul,
    aten.addmm.default: _addmm,
    FOREACH_NORM_OPERATOR: _foreach_norm,
}
