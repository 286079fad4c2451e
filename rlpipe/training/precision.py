"""Autocast and loss scaling."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn


class Precision:
    """A device and the type that autocast uses on it. `amp` is false, true, "bf16" or "fp16"."""

    def __init__(self, device: torch.device, amp: bool | str = False) -> None:
        if amp is True:
            emulated = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
            amp = "fp16" if emulated else "bf16"
        self.device = device
        self.name = amp or "fp32"
        self.dtype = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}[self.name]

    @property
    def generator(self) -> torch.Generator:
        """PyTorch's default random generator on this device."""
        if self.device.type != "cuda":
            return torch.default_generator
        torch.cuda.init()
        return torch.cuda.default_generators[self.device.index or 0]

    def autocast(self, *, frozen: bool = False) -> AbstractContextManager[object]:
        """Return the autocast context. It caches only `frozen` weights, as a cast would outlive an optimiser step."""
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype is not None, cache_enabled=frozen)


class LossScaler(nn.Module):
    """The rule of `torch.amp.GradScaler`, on tensors alone, so that it can be part of a compiled update."""

    GROWTH_INTERVAL = 2000
    SMALLEST = 2.0**-14

    scale: Tensor
    clean_updates: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("scale", torch.tensor(2.0**16))
        self.register_buffer("clean_updates", torch.tensor(0))

    def update(self, finite: Tensor) -> None:
        """Halve the scale after an overflow, and double it after a long stretch without one."""
        clean = (self.clean_updates + 1) * finite
        grow = clean == self.GROWTH_INTERVAL
        self.scale.mul_(torch.where(finite, torch.where(grow, 2.0, 1.0), 0.5))
        self.clean_updates.copy_(clean * ~grow)
