"""Decision Transformer's network."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from rlpipe.errors import RlpipeError
from rlpipe.networks.encoders import Observation, ObservationEncoder, encoder_and_size
from rlpipe.networks.mlp import in_fp32
from rlpipe.networks.registry import register, settings_from

_ALL_TOKENS, _STATE_TOKENS = slice(None), slice(1, None, 3)


@register
class DecisionNetwork(nn.Module):
    """A causal transformer over three tokens a step: the return-to-go, the state and the action."""

    reward_scale: Tensor

    def __init__(
        self,
        *,
        inputs: int | ObservationEncoder,
        outputs: int,
        context: int,
        width: int,
        layers: int,
        heads: int,
        feedforward: int,
        dropout: float,
        longest_episode: int,
    ) -> None:
        super().__init__()
        self.settings = settings_from(locals())
        if width % heads:
            raise RlpipeError(f"algo.width={width} must be a multiple of algo.heads={heads}")
        self.context, self.dropout = context, dropout
        observation_encoder, features = encoder_and_size(inputs)
        self.embeddings = nn.ModuleList(nn.Linear(size, width) for size in (1, features, outputs))
        self.step_embedding = nn.Embedding(longest_episode, width)
        self.first_norm, self.last_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.blocks = nn.ModuleList(_Block(width, heads, feedforward) for _ in range(layers))
        self.head = nn.Linear(width, outputs)
        self.register_buffer("reward_scale", torch.tensor(1.0))
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Embedding):
                nn.init.normal_(layer.weight, std=0.02)
            if isinstance(layer, nn.Linear):
                nn.init.zeros_(layer.bias)
        self.observation_encoder = observation_encoder  # last, so that it keeps its own initial weights

    def forward(self, returns: Tensor, states: Observation, actions: Tensor, steps: Tensor) -> Tensor:
        """Take (B, T, ...) sequences, and return each step's action. It sees neither that action nor a later step."""
        states = self.observation_encoder(states)
        parts = zip(self.embeddings, (returns * self.reward_scale, states, actions), strict=True)
        # In bf16, a return of 5,000 would not notice a reward of 5.
        tokens = torch.stack([in_fp32(embed, values) for embed, values in parts], dim=2)
        tokens = tokens + self.step_embedding(steps.clamp(max=self.step_embedding.num_embeddings - 1))[:, :, None]
        tokens = self._drop(self.first_norm(tokens.flatten(1, 2)))
        for block in self.blocks:
            tokens = block(tokens, _STATE_TOKENS if block is self.blocks[-1] else _ALL_TOKENS, self._drop)
        return in_fp32(self.head, self.last_norm(tokens)).tanh()

    def _drop(self, values: Tensor) -> Tensor:
        """Apply dropout with `torch.rand`, which stacked seeds can each draw from their own generator."""
        if not self.training or not self.dropout:
            return values
        return values * (torch.rand(values.shape, device=values.device) >= self.dropout) / (1 - self.dropout)


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, feedforward: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.feedforward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, feedforward), nn.GELU(), nn.Linear(feedforward, width)
        )

    def forward(self, tokens: Tensor, wanted: slice, drop: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the outputs of the `wanted` tokens alone."""
        normed, places = self.attention_norm(tokens), torch.arange(tokens.shape[1], device=tokens.device)
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in (self.query(normed[:, wanted]), self.key(normed), self.value(normed))
        )
        scores = (query @ key.mT).float() / query.shape[-1] ** 0.5
        weights = drop(scores.masked_fill(places > places[wanted, None], -torch.inf).softmax(-1))
        tokens = tokens[:, wanted] + drop(self.mix((weights @ value).transpose(1, 2).flatten(2)))
        return tokens + drop(self.feedforward(tokens))
