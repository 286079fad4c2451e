"""Actor networks. Called on a preprocessed observation, each returns its greedy action: in [-1, 1], or an index."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlpipe.networks.encoders import Observation, ObservationEncoder
from rlpipe.networks.mlp import MLP
from rlpipe.networks.registry import register, settings_from


class _Actor(nn.Module):
    def __init__(self, *, inputs: int | ObservationEncoder, hidden: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.settings = settings_from(locals())
        self.net = MLP(inputs, hidden, outputs)


@register
class DeterministicActor(_Actor):
    def forward(self, observation: Observation) -> Tensor:
        return self.net(observation).tanh()

    def imitation_loss(self, observation: Observation, action: Tensor) -> Tensor:
        """Return each row's squared distance from `action`, with shape (B, 1)."""
        return (self(observation) - action).square().sum(-1, keepdim=True)


@register
class GaussianActor(DeterministicActor):
    """A Gaussian around a tanh mean, with a spread that does not depend on the state.

    Only the mean is squashed, so actions of exactly 1 and -1 have a finite likelihood.
    """

    LOG_STD_RANGE = (-20, 2)

    def __init__(self, *, inputs: int | ObservationEncoder, hidden: Sequence[int], outputs: int) -> None:
        super().__init__(inputs=inputs, hidden=hidden, outputs=outputs)
        self.log_std = nn.Parameter(torch.zeros(outputs))

    def mean(self, observation: Observation) -> Tensor:
        return self(observation)

    def spread(self) -> Tensor:
        return self.log_std.clamp(*self.LOG_STD_RANGE).exp()

    def imitation_loss(self, observation: Observation, action: Tensor) -> Tensor:
        """Return each row's negative log-likelihood, with shape (B, 1)."""
        log_std = self.log_std.clamp(*self.LOG_STD_RANGE)
        deviation = (action - self.mean(observation)) * (-log_std).exp()
        return (deviation.square() / 2 + log_std + math.log(2 * math.pi) / 2).sum(-1, keepdim=True)


@register
class ClippedActor(GaussianActor):
    """A Gaussian whose mean is not squashed. Its actions are clipped instead."""

    def forward(self, observation: Observation) -> Tensor:
        return self.mean(observation).clamp(-1, 1)

    def mean(self, observation: Observation) -> Tensor:
        return self.net(observation)

    def sample(self, observation: Observation) -> Tensor:
        return with_noise(self.mean(observation), self.spread())


@register
class SquashedActor(_Actor):
    """The tanh of a Gaussian whose spread depends on the state."""

    LOG_STD_RANGE = (-5.0, 2.0)

    def __init__(self, *, inputs: int | ObservationEncoder, hidden: Sequence[int], outputs: int) -> None:
        super().__init__(inputs=inputs, hidden=hidden, outputs=2 * outputs)
        self.settings["outputs"] = outputs

    def forward(self, observation: Observation) -> Tensor:
        return self.net(observation).chunk(2, dim=-1)[0].tanh()

    def sample(self, observation: Observation, count: int | None = None) -> tuple[Tensor, Tensor]:
        """Return actions that gradients pass through, and their (B, 1) log-densities. `count` adds a first axis."""
        mean, spread = self.net(observation).chunk(2, dim=-1)
        low, high = self.LOG_STD_RANGE
        log_std = low + (high - low) * (spread.tanh() + 1) / 2
        noise = torch.randn(mean.shape if count is None else (count, *mean.shape), device=mean.device)
        raw = mean + log_std.exp() * noise
        log_slope = 2 * (math.log(2) - raw - nn.functional.softplus(-2 * raw))  # of tanh, without its underflow
        log_density = -noise.square() / 2 - log_std - math.log(2 * math.pi) / 2 - log_slope
        return raw.tanh(), log_density.sum(-1, keepdim=True)


@register
class CategoricalActor(_Actor):
    def __init__(self, *, inputs: int | ObservationEncoder, hidden: Sequence[int], outputs: int) -> None:
        super().__init__(inputs=inputs, hidden=hidden, outputs=outputs)
        self.greedy = Greedy()

    def forward(self, observation: Observation, mask: Tensor | None = None) -> Tensor:
        return self.greedy(self.net(observation), mask)

    def imitation_loss(self, observation: Observation, action: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return each row's negative log-likelihood among the actions that `mask` allows, with shape (B, 1)."""
        return -masked(self.net(observation), mask).log_softmax(-1).gather(-1, action[..., None])


class Greedy(nn.Module):
    """Picks the discrete action with the highest value. A policy sets `allowed` to the actions that were logged."""

    allowed: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("allowed", None, persistent=False)

    def forward(self, values: Tensor, mask: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        return torch.argmax(masked(masked(values, self.allowed), mask), -1, keepdim)


def masked(values: Tensor, mask: Tensor | None) -> Tensor:
    """Return the actions' values, with minus infinity for those that `mask` does not allow."""
    return values if mask is None else values.where(mask, -torch.inf)


def with_noise(action: Tensor, spread: float | Tensor, clip: float | None = None) -> Tensor:
    noise = spread * torch.randn(action.shape, device=action.device)
    return (action + (noise if clip is None else noise.clamp(-clip, clip))).clamp(-1, 1)
