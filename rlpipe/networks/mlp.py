"""ReLU networks whose last layer stays in fp32 under AMP."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


class MLP(nn.Module):
    """With `copies`, that many independent networks run as one batched product, and the output gains a first axis."""

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int, *, copies: int | None = None) -> None:
        super().__init__()
        layers = [
            nn.Linear(before, after) if copies is None else _StackedLinear(before, after, copies)
            for before, after in pairwise([inputs, *hidden, outputs])
        ]
        self.hidden = nn.ModuleList(layers[:-1])
        self.head = layers[-1]

    def forward(self, values: Tensor) -> Tensor:
        for layer in self.hidden:
            values = layer(values).relu()
        # In bf16, 300 + 0.9 is 300: too coarse for a value or an action.
        with torch.autocast(values.device.type, enabled=False):
            return self.head(values.float())


class TwinCritic(nn.Module):
    """Two Q functions. Observations (B, O) and actions (B, A) give values (2, B, 1)."""

    def __init__(self, observation_size: int, action_size: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.net = MLP(observation_size + action_size, hidden, 1, copies=2)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return self.net(torch.cat([observation, action], dim=-1))


class _StackedLinear(nn.Module):
    def __init__(self, inputs: int, outputs: int, copies: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as nn.Linear starts
        self.weight = nn.Parameter(torch.empty(copies, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(copies, 1, outputs).uniform_(-bound, bound))

    def forward(self, values: Tensor) -> Tensor:
        # Not baddbmm: a compiler fuses the separate bias into the activation.
        product = torch.bmm(values.expand(len(self.weight), -1, -1), self.weight)
        return product + self.bias.to(product.dtype)
