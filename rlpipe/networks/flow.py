"""A transformer that gives the velocity of a flow from noise to chunks of actions, and its sampling loop."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlpipe.errors import RlpipeError
from rlpipe.networks.encoders import Observation, ObservationEncoder
from rlpipe.networks.mlp import MLP, in_fp32
from rlpipe.networks.planner import Planner
from rlpipe.networks.registry import register, settings_from

_SHORTEST_PERIOD, _LONGEST_PERIOD = 0.004, 4.0
_TIME_FEATURES = 32
_LARGEST_GUIDANCE = 5.0


@register
class FlowNetwork(Planner):
    """A DiT (Peebles and Xie, 2023) over tokens of `patch` actions. The observation and the time modulate each block.

    Time runs from 0, at the noise, to 1, at the actions.
    """

    acting_names = ("sampling_steps",)
    noise_shape: tuple[int, int]

    def __init__(
        self,
        *,
        inputs: int | ObservationEncoder,
        action_size: int,
        chunk: int,
        patch: int,
        hidden: Sequence[int],
        width: int,
        heads: int,
        feedforward: int,
        layers: int,
        sampling_steps: int,
    ) -> None:
        super().__init__()
        self.settings = settings_from(locals())
        if width % heads or chunk % patch:
            raise RlpipeError("algo.width must be a multiple of algo.heads, and algo.chunk one of algo.patch")
        if not (isinstance(sampling_steps, int) and 1 <= sampling_steps <= 1000):
            raise RlpipeError(f"algo.sampling_steps={sampling_steps} must be a whole number from 1 to 1,000")
        self.history, self.chunk, self.noise_shape, self.backbone = 1, chunk, (chunk, action_size), None
        self.sampling_steps = sampling_steps
        self.condition = MLP(inputs, hidden, width)
        self.embed_time = nn.Sequential(nn.Linear(_TIME_FEATURES, width), nn.SiLU(), nn.Linear(width, width))
        self.embed_actions = nn.Linear(patch * action_size, width)
        self.positions = nn.Parameter(0.2 * torch.randn(chunk // patch, width))
        self.blocks = nn.ModuleList(_Block(width, heads, feedforward) for _ in range(layers))
        self.head = _starting_at_zero(nn.Linear(width, patch * action_size))
        periods = torch.logspace(math.log10(_SHORTEST_PERIOD), math.log10(_LONGEST_PERIOD), _TIME_FEATURES // 2)
        self.register_buffer("frequencies", 2 * math.pi / periods)

    def velocity(self, actions: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        """Return the velocity at (B, chunk, A) noisy actions and (B, 1) times, given the output of `condition`."""
        angles = time * self.get_buffer("frequencies")
        context = (condition + self.embed_time(torch.cat([angles.sin(), angles.cos()], -1)))[:, None]
        tokens = self.embed_actions(actions.flatten(1).unflatten(1, (len(self.positions), -1)))
        tokens = tokens + self.positions + context
        for block in self.blocks:
            tokens = block(tokens, functional.silu(context))
        return in_fp32(self.head, tokens).flatten(1).unflatten(1, self.noise_shape)

    def forward(
        self, observation: Observation, noise: Tensor | None = None, previous: Tensor | None = None, delay: int = 0
    ) -> Tensor:
        """Return a chunk, by Euler's method. Rows whose `previous` actions are not NaN are guided to join them."""
        condition = self.condition(observation)[:, 0]
        actions = torch.randn(len(condition), *self.noise_shape, device=condition.device) if noise is None else noise
        for step in range(self.sampling_steps):
            time = step / self.sampling_steps
            if previous is None:
                velocity = self.velocity(actions, torch.full_like(condition[:, :1], time), condition)
            else:
                velocity = self._guided(actions, time, condition, previous, delay)
            actions = actions + velocity / self.sampling_steps
        return actions

    def _guided(self, actions: Tensor, time: float, condition: Tensor, previous: Tensor, delay: int) -> Tensor:
        """Return the velocity under real-time chunking (Black, Galliker and Levine, 2025)."""
        overlap = previous.shape[1]
        with torch.inference_mode(False), torch.enable_grad():
            actions = actions.clone().requires_grad_()
            velocity = self.velocity(actions, torch.full_like(condition[:, :1], time), condition.clone())
            estimate = (actions + (1 - time) * velocity)[:, :overlap]
            error = overlap_weights(delay, overlap).to(actions.device)[:, None] * (previous - estimate.detach())
            (correction,) = torch.autograd.grad(estimate, actions, error.nan_to_num())
        weight = (time**2 + (1 - time) ** 2) / (time * (1 - time)) if time else math.inf
        return velocity.detach() + min(weight, _LARGEST_GUIDANCE) * correction


def overlap_weights(delay: int, overlap: int) -> Tensor:
    """Return how closely a new chunk follows each of the old one's actions: 1 during the delay, and then ever less."""
    share = ((overlap - torch.arange(overlap)) / (overlap - delay + 1)).clamp(max=1)
    return share * share.expm1() / (math.e - 1)


class _Block(nn.Module):
    """Attention and a feedforward layer. The context gives each a shift, a scale and a gate, which start at zero."""

    def __init__(self, width: int, heads: int, feedforward: int) -> None:
        super().__init__()
        self.heads = heads
        self.modulation = _starting_at_zero(nn.Linear(width, 6 * width))
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feedforward = nn.Sequential(nn.Linear(width, feedforward), nn.SiLU(), nn.Linear(feedforward, width))

    def forward(self, tokens: Tensor, context: Tensor) -> Tensor:
        layers: list[Callable[[Tensor], Tensor]] = [self._attend, self.feedforward]
        for layer, modulation in zip(layers, self.modulation(context).chunk(2, dim=-1), strict=True):
            shift, scale, gate = modulation.chunk(3, dim=-1)
            tokens = tokens + gate * layer(functional.layer_norm(tokens, tokens.shape[-1:]) * (1 + scale) + shift)
        return tokens

    def _attend(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        # Spelled out, since the fused kernels gain nothing on a few dozen tokens, and cannot be stacked over seeds.
        attention = (query @ key.mT * query.shape[-1] ** -0.5).softmax(-1)
        return self.projection((attention @ value).transpose(1, 2).flatten(2))


def _starting_at_zero(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
