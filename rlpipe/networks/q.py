"""A Q network that gives the values of all discrete actions at once."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from rlpipe.networks.actors import Greedy
from rlpipe.networks.encoders import Observation, ObservationEncoder, encoder_and_size
from rlpipe.networks.mlp import MLP, start_orthogonal
from rlpipe.networks.registry import register, settings_from


@register
class QNetwork(nn.Module):
    """Shared layers with one head for each of `envs`. Calling it returns the best action."""

    def __init__(
        self,
        *,
        inputs: int | ObservationEncoder,
        hidden: Sequence[int],
        head_hidden: Sequence[int],
        outputs: int,
        dueling: bool,
        envs: Sequence[str],
    ) -> None:
        super().__init__()
        self.settings = settings_from(locals())
        self.envs = list(envs)
        self.heads = max(1, len(envs))
        self.dueling = dueling
        observation_encoder, size = encoder_and_size(inputs)
        widths = [size, *hidden]
        self.encoder = nn.Sequential(*(part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())))
        self.head = MLP(widths[-1], head_hidden, outputs + dueling, copies=self.heads)
        self.greedy = Greedy()
        start_orthogonal(self)
        self.observation_encoder = observation_encoder  # last, so that it keeps its own initial weights

    def values(self, observation: Observation, head: Tensor | None = None) -> Tensor:
        """Return (..., actions) values, each row's from the head that `head` names."""
        features = self.observation_encoder(observation)
        outputs = self.head(self.encoder(features.reshape(-1, features.shape[-1])))
        if head is None or self.heads == 1:
            outputs = outputs[0]
        else:
            outputs = outputs.gather(0, head.long().reshape(1, -1, 1).expand_as(outputs[:1]))[0]
        if self.dueling:
            value, advantages = outputs[:, :1], outputs[:, 1:]
            outputs = value + advantages - advantages.mean(-1, keepdim=True)
        return outputs.reshape(*features.shape[:-1], -1)

    def forward(self, observation: Observation, head: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        return self.greedy(self.values(observation, head), mask)
