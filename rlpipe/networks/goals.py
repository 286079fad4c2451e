"""Networks of an observation and a goal. One encoder serves both."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlpipe.networks.actors import Greedy
from rlpipe.networks.encoders import Observation, ObservationEncoder, encoder_and_size
from rlpipe.networks.mlp import MLP, start_glorot
from rlpipe.networks.registry import register, settings_from

_FIRST_ACTIONS = 0.1  # the scale of an actor's last layer, so that it starts near zero


@register
class GoalActor(nn.Module):
    """Gives the mean of a Gaussian with unit variance, or the logits of `discrete` actions."""

    def __init__(
        self,
        *,
        inputs: int | ObservationEncoder,
        hidden: Sequence[int],
        outputs: int,
        discrete: bool,
        goal_size: int = 0,
    ) -> None:
        """It is steered by the goal's features, or else by `goal_size` other values."""
        super().__init__()
        self.settings = settings_from(locals())
        self.encode, size = encoder_and_size(inputs)
        self.net = _actor_mlp(size + (goal_size or size), hidden, outputs)
        self.greedy = Greedy() if discrete else None

    def forward(self, observation: Observation, goal: Observation) -> Tensor:
        return self.choose(self.net(self.encode(observation), self.encode(goal)))

    def choose(self, outputs: Tensor) -> Tensor:
        return self.greedy(outputs) if self.greedy else outputs.clamp(-1, 1)

    def surprise(self, outputs: Tensor, action: Tensor) -> Tensor:
        """Return each row's negative log-likelihood, up to a constant, with the shape (B, 1)."""
        if self.greedy:
            return -outputs.log_softmax(-1).gather(-1, action[..., None])
        return (outputs - action).square().sum(-1, keepdim=True) / 2


@register
class HierarchicalActor(GoalActor):
    """`high` proposes a subgoal's representation, and the low level acts towards that."""

    def __init__(
        self, *, inputs: int | ObservationEncoder, hidden: Sequence[int], outputs: int, discrete: bool, goal_size: int
    ) -> None:
        super().__init__(inputs=inputs, hidden=hidden, outputs=outputs, discrete=discrete, goal_size=goal_size)
        self.high = _actor_mlp(2 * encoder_and_size(inputs)[1], hidden, goal_size)

    def forward(self, observation: Observation, goal: Observation) -> Tensor:
        state = self.encode(observation)
        return self.choose(self.net(state, on_sphere(self.high(state, self.encode(goal)))))


def value_mlp(inputs: int, hidden: Sequence[int], outputs: int = 1, *, copies: int | None = None) -> MLP:
    """Return a network as OGBench's value functions have it: GELU, and layer norm after each activation."""
    start_glorot(network := MLP(inputs, hidden, outputs, copies=copies, layer_norm="after", gelu=True))
    return network


def on_sphere(values: Tensor) -> Tensor:
    """Scale each row to the length that standard normal values would have."""
    return values * (values.square().mean(-1, keepdim=True) + 1e-12).rsqrt()


@torch.no_grad()
def _actor_mlp(inputs: int, hidden: Sequence[int], outputs: int) -> MLP:
    start_glorot(network := MLP(inputs, hidden, outputs, gelu=True))
    network.head.weight *= _FIRST_ACTIONS
    return network
