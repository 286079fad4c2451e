"""TD-MPC's latent model: an encoder, dynamics, rewards, a policy and an ensemble of Q functions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlpipe.images import is_present
from rlpipe.networks.mlp import StackedLayerNorm, StackedLinear, in_fp32, start_orthogonal
from rlpipe.networks.registry import register, settings_from

_KERNELS = (7, 5, 3, 3)


@register
class WorldModel(nn.Module):
    """Predicts next latents, rewards and values from latents (B, latent_size) and actions (B, A) in [-1, 1]."""

    def __init__(
        self,
        *,
        state_size: int,
        frame_sizes: Sequence[Sequence[int]],
        action_size: int,
        latent_size: int,
        width: int,
        channels: int,
        critics: int,
        optional: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.settings = settings_from(locals())
        self.action_size = action_size
        self.encoder = Encoder(
            state_size, frame_sizes, latent_size, width=(width + 1) // 2, channels=channels, optional=optional
        )
        self.dynamics = nn.Sequential(*_mish_layers(latent_size + action_size, width), *_to_latent(width, latent_size))
        self.rewards = _Head(_mish_layers(latent_size + action_size, width), nn.Linear(width, 1))
        self.pi = _Head(_mish_layers(latent_size, width), nn.Linear(width, action_size))
        self.critic = ValueNetworks(latent_size + action_size, width, critics)
        start_orthogonal(self)
        nn.init.zeros_(self.rewards.last.weight)
        nn.init.zeros_(self.critic.last.weight)

    def step(self, latent: Tensor, action: Tensor) -> Tensor:
        return self.dynamics(torch.cat([latent, action], dim=-1)).float()

    def reward(self, latent: Tensor, action: Tensor) -> Tensor:
        return self.rewards(torch.cat([latent, action], dim=-1))

    def forward(self, latent: Tensor) -> Tensor:
        return self.pi(latent).tanh()


class Encoder(nn.Module):
    """The mean of one latent from the state and one from each camera. Those at the `optional` places may be absent."""

    def __init__(
        self,
        state_size: int,
        frame_sizes: Sequence[Sequence[int]],
        latent_size: int,
        *,
        width: int,
        channels: int,
        optional: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.optional = optional
        self.state = None
        if state_size:
            self.state = nn.Sequential(nn.Linear(state_size, width), nn.ELU(), *_to_latent(width, latent_size))
        self.cameras = nn.ModuleList(_frame_encoder(size, channels, latent_size) for size in frame_sizes)

    def forward(self, state: Tensor | None, images: Sequence[Tensor]) -> Tensor:
        latents = [encoder(frames - 0.5) for encoder, frames in zip(self.cameras, images, strict=True)]
        stacked = torch.stack([*latents, *([self.state(state)] if self.state else [])]).float()
        if not self.optional:
            return stacked.mean(0)
        always = torch.ones_like(stacked[0, ..., 0], dtype=torch.bool)
        present = torch.stack([is_present(images[n]) if n in self.optional else always for n in range(len(stacked))])
        return (stacked * present[..., None]).sum(0) / present.sum(0).clamp(min=1)[..., None]


class _Head(nn.Module):
    def __init__(self, body: Sequence[nn.Module], last: nn.Linear | StackedLinear) -> None:
        super().__init__()
        self.body = nn.Sequential(*body)
        self.last = last

    def forward(self, *inputs: Tensor) -> Tensor:
        return in_fp32(self.last, self.body(torch.cat(inputs, dim=-1)))


class ValueNetworks(_Head):
    """Maps the joined inputs to values of shape (copies, B, 1)."""

    def __init__(self, inputs: int, width: int, copies: int) -> None:
        first = StackedLinear(inputs, width, copies), StackedLayerNorm(width, copies), nn.Tanh()
        super().__init__([*first, StackedLinear(width, width, copies), nn.ELU()], StackedLinear(width, 1, copies))


def lower_of_two(values: Tensor) -> Tensor:
    """Return the minimum of two members of an ensemble, chosen at random."""
    return values[torch.rand(len(values), device=values.device).topk(2).indices].amin(0)


def _mish_layers(inputs: int, width: int) -> list[nn.Module]:
    return [part for size in (inputs, width) for part in (nn.Linear(size, width), nn.LayerNorm(width), nn.Mish())]


def _to_latent(inputs: int, latent_size: int) -> list[nn.Module]:
    return [nn.Linear(inputs, latent_size), nn.LayerNorm(latent_size), nn.Sigmoid()]


def _frame_encoder(size: Sequence[int], channels: int, latent_size: int) -> nn.Module:
    layers: list[nn.Module] = []
    for kernel in _KERNELS:
        padding = 0 if min(size) >= kernel else kernel // 2  # only frames far smaller than the paper's need any
        layers += [nn.Conv2d(channels if layers else 3, channels, kernel, stride=2, padding=padding), nn.ReLU()]
        size = [(side + 2 * padding - kernel) // 2 + 1 for side in size]
    return nn.Sequential(*layers, nn.Flatten(), *_to_latent(channels * size[0] * size[1], latent_size))
