"""Decompositions of some operators, which Inductor can fuse with their neighbours on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlpipe.torch_private import FOREACH_NORM_OPERATOR

aten = torch.ops.aten

# Minimax fits of x P(x²) / Q(x²), within 4e-7 in fp32: the end of the range, and then P and Q from the highest power.
_Rational = tuple[float, tuple[float, ...], tuple[float, ...]]
NORMAL_CDF: _Rational = (
    5.5,
    (2.274883788e-08, 6.352126989e-06, 0.0001688306447, 0.00467729022, 0.03385315904, 0.3989422346),
    (1.197489263e-06, 7.364896895e-05, 0.001884472949, 0.02864616022, 0.2515232038, 1.0),
)
_GELU_SLOPE: _Rational = (
    6.0,
    (1.908808617e-07, 3.585036898e-05, 2.419474288e-05, 0.01420912899, -0.03074290508, 0.797884529),
    (8.88734453e-06, 0.0001935231439, 0.003528774161, 0.04106488309, 0.2948063513, 1.0),
)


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


def _gelu(values: Tensor, approximate: str = "none") -> Any:
    """Use no exponential. Inductor's `erf` calls one that takes as long as the layer's matrix product."""
    if approximate != "none" or values.dtype != torch.float32:
        return NotImplemented
    return values * _half_plus(NORMAL_CDF, values)


def _gelu_backward(gradient: Tensor, values: Tensor, approximate: str = "none") -> Any:
    if approximate != "none" or values.dtype != torch.float32:
        return NotImplemented
    return gradient * _half_plus(_GELU_SLOPE, values)


def _half_plus(fit: _Rational, values: Tensor) -> Tensor:
    end, *polynomials = fit
    values = values.clamp(-end, end)
    squares = values * values
    above, below = (_polynomial(each, squares) for each in polynomials)
    return 0.5 + values * above / below


def _polynomial(coefficients: tuple[float, ...], values: Tensor) -> Tensor:
    total = coefficients[0] * values + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * values + coefficient
    return total


def _foreach_norm(tensors: list[Tensor], order: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


FOR_CPU: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _matmul,
    aten.bmm.default: _matmul,
    aten.addmm.default: _addmm,
    aten.gelu.default: _gelu,
    aten.gelu_backward.default: _gelu_backward,
    FOREACH_NORM_OPERATOR: _foreach_norm,
}
