"""A network that turns noise into a chunk of actions in one step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlpipe.networks.encoders import Observation, ObservationEncoder
from rlpipe.networks.mlp import MLP
from rlpipe.networks.planner import Planner
from rlpipe.networks.registry import register, settings_from


@register
class OneStepActor(Planner):
    noise_shape: tuple[int, int]

    def __init__(
        self, *, inputs: int | ObservationEncoder, hidden: Sequence[int], action_size: int, chunk: int
    ) -> None:
        super().__init__()
        self.settings = settings_from(locals())
        self.history, self.chunk, self.noise_shape, self.backbone = 1, chunk, (chunk, action_size), None
        self.net = MLP(inputs, hidden, chunk * action_size, extra_inputs=chunk * action_size, gelu=True)

    def forward(self, observation: Observation, noise: Tensor | None = None) -> Tensor:
        features = self.net.observation_encoder(observation)[:, 0]
        noise = torch.randn(len(features), *self.noise_shape, device=features.device) if noise is None else noise
        return self.net(features, noise.flatten(1)).unflatten(1, self.noise_shape)
