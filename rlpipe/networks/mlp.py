"""Multilayer perceptrons whose last layer stays in fp32 under AMP."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from rlpipe.networks.encoders import Observation, ObservationEncoder, encoder_and_size

LayerNorm = bool | Literal["after"]
"""True normalises before each activation."""
Members = Tensor | slice | None


class MLP(nn.Module):
    """A multilayer perceptron on its encoder's features, joined with `extra_inputs` more values.

    With `copies`, that many independent networks run as one batched matmul, and the output gains a first axis.
    """

    def __init__(
        self,
        inputs: int | ObservationEncoder,
        hidden: Sequence[int],
        outputs: int,
        *,
        extra_inputs: int = 0,
        copies: int | None = None,
        layer_norm: LayerNorm = False,
        gelu: bool = False,
    ) -> None:
        super().__init__()
        self.activation = nn.functional.gelu if gelu else torch.relu
        self.observation_encoder, size = encoder_and_size(inputs)
        layers = [
            nn.Linear(before, after) if copies is None else StackedLinear(before, after, copies)
            for before, after in pairwise([size + extra_inputs, *hidden, outputs])
        ]
        self.hidden = nn.ModuleList(layers[:-1])
        norm = nn.LayerNorm if copies is None else partial(StackedLayerNorm, copies=copies)
        self.norms = nn.ModuleList(norm(width) if layer_norm else nn.Identity() for width in hidden)
        self.head = layers[-1]
        self.norm_after = layer_norm == "after"
        self.dropout = 0.0
        """The share of hidden units that is dropped in training mode."""

    def forward(self, observation: Observation, *extra: Tensor, members: Members = None) -> Tensor:
        """Of several `copies`, only those that `members` numbers are run."""
        values, which = self.observation_encoder(observation), () if members is None else (members,)
        values = torch.cat([values, *extra], dim=-1) if extra else values
        for layer, norm in zip(self.hidden, self.norms, strict=True):
            values = self.activation(layer(values, *which)) if self.norm_after else layer(values, *which)
            values = values if isinstance(norm, nn.Identity) else norm(values, *which)
            values = values if self.norm_after else self.activation(values)
            if self.dropout and self.training:  # stacked seeds and compiled updates can repeat the noise of torch.rand
                values = values * (torch.rand(values.shape, device=values.device) >= self.dropout) / (1 - self.dropout)
        return in_fp32(self.head, values, *which)


class TwinCritic(nn.Module):
    """Two Q functions. B observations and (B, A) actions give values with the shape (2, B, 1)."""

    def __init__(
        self, encoder: ObservationEncoder, action_size: int, hidden: Sequence[int], *, layer_norm: LayerNorm = False
    ) -> None:
        super().__init__()
        self.net = MLP(encoder, hidden, 1, extra_inputs=action_size, copies=2, layer_norm=layer_norm)

    def encode(self, observation: Observation) -> Tensor:
        return self.net.observation_encoder(observation)

    def forward(self, observation: Observation, action: Tensor) -> Tensor:
        return self.net(observation, action)

    def first(self, observation: Observation, action: Tensor) -> Tensor:
        """Return the first function's (B, 1) values, without running the second."""
        return self.net(observation, action, members=slice(1))[0]

    def of_candidates(self, observation: Observation, actions: Tensor) -> Tensor:
        """Return the (2, N, B, 1) values of (N, B, A) actions. Each observation is encoded once."""
        features = self.encode(observation).expand(len(actions), -1, -1)
        return self(features.flatten(0, 1), actions.flatten(0, 1)).unflatten(1, actions.shape[:2])


class StackedLinear(nn.Module):
    def __init__(self, inputs: int, outputs: int, copies: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as nn.Linear starts
        self.weight = nn.Parameter(torch.empty(copies, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(copies, 1, outputs).uniform_(-bound, bound))

    def forward(self, values: Tensor, members: Members = None) -> Tensor:
        weight, bias = _of_members(self, members)
        # Not baddbmm: a compiler fuses the separate bias into the activation.
        product = torch.bmm(values.expand(len(weight), -1, -1), weight)
        return product + bias.to(product.dtype)


class StackedLayerNorm(nn.Module):
    def __init__(self, width: int, copies: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(copies, 1, width))
        self.bias = nn.Parameter(torch.zeros(copies, 1, width))

    def forward(self, values: Tensor, members: Members = None) -> Tensor:
        weight, bias = _of_members(self, members)
        return nn.functional.layer_norm(values.float(), values.shape[-1:]) * weight + bias


def _of_members(layer: StackedLinear | StackedLayerNorm, members: Members) -> list[Tensor]:
    if isinstance(members, Tensor):
        return [layer.weight.index_select(0, members), layer.bias.index_select(0, members)]
    return [each[members] if members else each for each in (layer.weight, layer.bias)]


def in_fp32(layer: nn.Module, values: Tensor, *others: Members) -> Tensor:
    """Run a last layer outside autocast. In bf16, 300 + 0.9 is 300: too coarse for a value or an action."""
    with torch.autocast(values.device.type, enabled=False):
        return layer(values.float(), *others)


@torch.no_grad()
def start_orthogonal(network: nn.Module, gain: float = 1.0) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | StackedLinear):
            for weight in layer.weight if isinstance(layer, StackedLinear) else [layer.weight]:
                nn.init.orthogonal_(weight, 2**0.5 if isinstance(layer, nn.Conv2d) else gain)
            if layer.bias is not None:
                layer.bias.zero_()


@torch.no_grad()
def start_glorot(network: nn.Module) -> None:
    """Draw the weights as Glorot and Bengio (2010) do, and set the biases to zero."""
    for mlp in (module for module in network.modules() if isinstance(module, MLP)):
        for layer in (*mlp.hidden, mlp.head):
            weight = layer.get_parameter("weight")
            weight.uniform_(-(bound := (6 / sum(weight.shape[-2:])) ** 0.5), bound)
            layer.get_parameter("bias").zero_()


@torch.no_grad()
def start_near_zero(network: MLP, bound: float) -> None:
    """Draw the last layer from within `bound` of zero. The hidden biases become 0.1, so that more units are active."""
    for layer in network.hidden:
        layer.get_parameter("bias").fill_(0.1)
    for parameter in network.head.parameters():
        parameter.uniform_(-bound, bound)
