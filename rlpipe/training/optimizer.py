"""Adam with all of its state in tensors. `torch.optim` reads the step count on the host, which breaks a trace."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rlpipe.objectives.stages import SCHEDULES, Adam
from rlpipe.torch_private import (
    foreach_add_,
    foreach_addcmul_,
    foreach_div,
    foreach_lerp_,
    foreach_mul_,
    foreach_sqrt,
    foreach_sub_,
)

_FLUSH_EVERY, _NEGLIGIBLE = 100, 1e-30


def flush(moments: Sequence[Tensor], step: int) -> None:
    """Set tiny moments to zero. A dead unit's would decay into subnormal numbers, at which CPUs are slow."""
    if step % _FLUSH_EVERY == 0 and moments and moments[0].is_cpu:
        for moment in moments:
            moment.masked_fill_(moment.abs() < _NEGLIGIBLE, 0)


class AdamState:
    def __init__(self, parameters: Sequence[Tensor], settings: Adam) -> None:
        self.parameters = list(parameters)
        self.settings = settings
        self.schedule = SCHEDULES[settings.schedule] if isinstance(settings.schedule, str) else settings.schedule
        self.count = torch.zeros((), dtype=torch.int64, device=parameters[0].device)
        self.means = [torch.zeros_like(parameter) for parameter in parameters]
        self.squares = [torch.zeros_like(parameter) for parameter in parameters]

    def tensors(self) -> list[Tensor]:
        return [self.count, *self.means, *self.squares]

    def learning_rate(self, done: Tensor, total: Tensor) -> Tensor:
        """Return the rate for the update that follows `done` of `total`. The schedule starts after the warm-up."""
        warmup = self.settings.warmup
        progress = ((done - warmup) / (total - warmup).clamp(min=1)).clamp(0, 1)
        return self.settings.lr * self.schedule(progress) * ((done + 1) / max(warmup, 1)).clamp(max=1)

    def step(self, gradients: list[Tensor], lr: Tensor) -> None:
        beta1, beta2 = self.settings.betas
        self.count.add_(1)
        foreach_lerp_(self.means, gradients, 1 - beta1)
        foreach_mul_(self.squares, beta2)
        foreach_addcmul_(self.squares, gradients, gradients, 1 - beta2)
        correction1, correction2 = (_bias_correction(beta, self.count) for beta in (beta1, beta2))
        # Stacked, they are stored. Inductor would otherwise work out the powers and the schedule for every weight.
        unbias, rate, decay = torch.stack([correction2.rsqrt(), lr / correction1, 1 - lr * self.settings.weight_decay])
        spreads = foreach_sqrt(self.squares)
        foreach_mul_(spreads, unbias)
        foreach_add_(spreads, self.settings.eps)
        changes = foreach_div(self.means, spreads)
        foreach_mul_(changes, rate)
        if self.settings.weight_decay:
            foreach_mul_(self.parameters, decay)
        foreach_sub_(self.parameters, changes)


def _bias_correction(beta: float, count: Tensor) -> Tensor:
    """Return 1 - beta ** count. Computed plainly in float32, 1 - 0.999 would keep only four digits."""
    if count.device.type == "mps":  # it has no float64
        return -torch.expm1(count * (math.log(beta) if beta else -math.inf))
    return (1 - beta ** count.double()).float()
