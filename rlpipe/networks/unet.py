"""Diffusion Policy's U-Net over time, conditioned by FiLM."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from rlpipe.networks.mlp import in_fp32

GROUPS = 8


class UNet(nn.Module):
    """Maps sequences (B, T, channels) and a condition (B, C) to sequences of the same shape."""

    def __init__(self, channels: int, condition: int, widths: Sequence[int], kernel: int) -> None:
        super().__init__()

        def level(before: int, after: int) -> nn.ModuleList:
            return nn.ModuleList(_Block(inputs, after, condition, kernel) for inputs in (before, after))

        rising = list(pairwise(reversed(widths)))
        self.down = nn.ModuleList(level(before, after) for before, after in pairwise([channels, *widths]))
        self.shorten = nn.ModuleList(nn.Conv1d(width, width, 3, stride=2, padding=1) for width in widths[:-1])
        self.middle = level(widths[-1], widths[-1])
        self.up = nn.ModuleList(level(2 * before, after) for before, after in rising)
        self.lengthen = nn.ModuleList(nn.ConvTranspose1d(width, width, 4, stride=2, padding=1) for _, width in rising)
        self.last = _unit(widths[0], widths[0], kernel)
        self.head = nn.Conv1d(widths[0], channels, 1)

    def forward(self, sequences: Tensor, condition: Tensor) -> Tensor:
        def through(level: nn.Module, values: Tensor) -> Tensor:
            for block in level.children():
                values = block(values, condition)
            return values

        condition = nn.functional.mish(condition)
        values, skips = sequences.mT, []
        for depth, level in enumerate(self.down):
            skips.append(values := through(level, values))
            if depth < len(self.shorten):
                values = self.shorten[depth](values)
        values = through(self.middle, values)
        for level, lengthen in zip(self.up, self.lengthen, strict=True):
            values = lengthen(through(level, torch.cat([values, skips.pop()], dim=1)))
        return in_fp32(self.head, self.last(values)).mT


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, condition: int, kernel: int) -> None:
        super().__init__()
        self.first, self.second = _unit(inputs, outputs, kernel), _unit(outputs, outputs, kernel)
        self.film = nn.Linear(condition, 2 * outputs)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv1d(inputs, outputs, 1)

    def forward(self, values: Tensor, condition: Tensor) -> Tensor:
        scale, bias = self.film(condition)[..., None].chunk(2, dim=1)
        return self.second(scale * self.first(values) + bias) + self.skip(values)


def _unit(inputs: int, outputs: int, kernel: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv1d(inputs, outputs, kernel, padding=kernel // 2), nn.GroupNorm(GROUPS, outputs), nn.Mish()
    )
