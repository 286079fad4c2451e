"""ACT's conditional VAE (Zhao, Kumar, Levine and Finn, 2023)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlpipe.errors import RlpipeError
from rlpipe.images import is_present
from rlpipe.networks.mlp import in_fp32
from rlpipe.networks.planner import Planner, sinusoids
from rlpipe.networks.registry import register, settings_from
from rlpipe.networks.vision import Backbone


@register
class ACTNetwork(Planner):
    """Predicts a chunk of actions with a transformer. Inside, they are standardised by their mean and spread."""

    action_mean: Tensor
    action_std: Tensor

    def __init__(
        self,
        *,
        state_size: int,
        action_size: int,
        cameras: int,
        chunk: int,
        width: int,
        heads: int,
        feedforward: int,
        dropout: float,
        latent_size: int,
        latent_layers: int,
        encoder_layers: int,
        decoder_layers: int,
        blocks: Sequence[int],
        imagenet: bool,
        distinct_queries: bool,
        optional: Sequence[int] = (),
    ) -> None:
        """`optional` has the places of the cameras that may be absent. No token attends to an absent one."""
        super().__init__()
        self.settings = settings_from(locals())
        if width % heads or width % 2:
            raise RlpipeError(f"algo.width={width} must be even, and a multiple of algo.heads={heads}")
        self.history, self.chunk, self.width, self.distinct_queries = 1, chunk, width, distinct_queries
        self.optional = optional

        def layers(count: int, *, cross: bool = False) -> nn.ModuleList:
            return nn.ModuleList(_Layer(width, heads, feedforward, dropout, cross=cross) for _ in range(count))

        self.class_token = nn.Parameter(torch.randn(1, 1, width))
        self.latent_state = nn.Linear(state_size, width) if state_size else None
        self.latent_actions = nn.Linear(action_size, width)
        self.latent_encoder = layers(latent_layers)
        self.latent_head = nn.Linear(width, 2 * latent_size)

        self.backbone = Backbone(blocks, imagenet=imagenet) if cameras else None
        self.embed_cells = nn.Conv2d(self.backbone.channels, width, 1) if self.backbone else None
        self.embed_latent = nn.Linear(latent_size, width)
        self.embed_state = nn.Linear(state_size, width) if state_size else None
        self.token_positions = nn.Parameter(torch.randn(1 + bool(state_size), width))
        self.encoder = layers(encoder_layers)

        self.queries = nn.Parameter(torch.randn(chunk, width))
        self.decoder = layers(decoder_layers, cross=True)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, action_size)
        for matrix in (*self.encoder.parameters(), *self.decoder.parameters()):
            if matrix.ndim > 1:
                nn.init.xavier_uniform_(matrix)
        self.register_buffer("action_mean", torch.zeros(action_size))
        self.register_buffer("action_std", torch.ones(action_size))

    def forward(self, state: Tensor | None, images: list[Tensor]) -> Tensor:
        count = (images[0] if state is None else state).shape[0]  # len() would fix an exported batch's size
        latent = self.queries.new_zeros(count, self.embed_latent.in_features)
        return self.decode(state, images, latent) * self.action_std + self.action_mean

    def standardize(self, actions: Tensor) -> Tensor:
        return (actions - self.action_mean) / self.action_std

    def posterior(self, state: Tensor | None, actions: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        """Return the latent's mean and log variance, from the standardised actions where `mask` is true."""
        parts = [self.class_token.expand(len(actions), -1, -1)]
        parts += [self.latent_state(state)] if self.latent_state else []
        ignored = nn.functional.pad(~mask, (len(parts), 0))
        tokens = torch.cat([*parts, self.latent_actions(actions)], dim=1)
        positions = sinusoids(torch.arange(tokens.shape[1], device=tokens.device), self.width)
        for layer in self.latent_encoder[:-1]:
            tokens = layer(tokens, positions, ignored=ignored)
        summary = self.latent_encoder[-1](tokens, positions, ignored=ignored, first_only=True)
        return in_fp32(self.latent_head, summary[:, 0]).chunk(2, dim=-1)

    def decode(self, state: Tensor | None, images: list[Tensor], latent: Tensor) -> Tensor:
        """Return standardised actions."""
        parts, places = [self.embed_latent(latent)[:, None]], [self.token_positions[:]]
        parts += [self.embed_state(state)] if self.embed_state else []
        absent = {}
        for camera, frames in enumerate(images):
            assert self.backbone and self.embed_cells
            cells = self.embed_cells(self.backbone(frames[:, 0]))
            if camera in self.optional:
                absent[len(parts)] = ~is_present(frames)
            parts.append(cells.flatten(2).mT)
            places.append(self._cell_positions(*cells.shape[2:]))
        memory, positions = torch.cat(parts, dim=1).float(), torch.cat(places)
        ignored = _ignored(parts, absent)
        for layer in self.encoder:
            memory = layer(memory, positions, ignored=ignored)
        # One copy serves the whole batch until the first look at the memory.
        tokens = self.queries[None] if self.distinct_queries else torch.zeros_like(self.queries[None])
        for layer in self.decoder:
            tokens = layer(tokens, self.queries, memory=(memory, positions, ignored))
        return in_fp32(self.head, self.norm(tokens))

    def _cell_positions(self, height: int, width: int) -> Tensor:
        axes = [torch.arange(1, side + 1, device=self.queries.device) * 2 * math.pi / side for side in (height, width)]
        return sinusoids(torch.cartesian_prod(*axes), self.width // 2).flatten(1)


def _ignored(parts: list[Tensor], absent: dict[int, Tensor]) -> Tensor | None:
    """Return which tokens of the joined parts to ignore, given (B, 1) flags for some of the parts."""
    if not absent:
        return None
    never = torch.zeros_like(next(iter(absent.values())))
    return torch.cat([absent.get(place, never).expand(-1, part.shape[1]) for place, part in enumerate(parts)], dim=1)


class _Layer(nn.Module):
    """A post-norm transformer layer. Unlike PyTorch's, it adds positions to queries and keys, and never to values."""

    def __init__(self, width: int, heads: int, feedforward: int, dropout: float, *, cross: bool) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(width, heads, dropout, batch_first=True)
        self.cross_attention = nn.MultiheadAttention(width, heads, dropout, batch_first=True) if cross else None
        self.feedforward = nn.Sequential(
            nn.Linear(width, feedforward), nn.ReLU(), nn.Dropout(dropout), nn.Linear(feedforward, width)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2 + cross))
        self.dropout = nn.Dropout(dropout)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        *,
        ignored: Tensor | None = None,
        memory: tuple[Tensor, Tensor, Tensor | None] | None = None,
        first_only: bool = False,
    ) -> Tensor:
        """With `first_only`, compute just the first token's output."""
        if memory is not None and self.training and self.dropout.p:
            tokens = tokens.expand(len(memory[0]), -1, -1)  # each row needs its own dropout
        keys, wanted = tokens + positions, slice(1 if first_only else None)
        attended = self.attention(keys[:, wanted], keys, tokens, key_padding_mask=ignored, need_weights=False)[0]
        tokens = self.norms[0](tokens[:, wanted] + self.dropout(attended))
        if memory is not None and self.cross_attention:
            values, places, absent = memory
            tokens = tokens.expand(values.shape[0], -1, -1)
            attended = self.cross_attention(tokens + positions, values + places, values, absent, need_weights=False)[0]
            tokens = self.norms[2](tokens + self.dropout(attended))
        return self.norms[1](tokens + self.dropout(self.feedforward(tokens)))
