"""The base of networks that predict chunks of actions."""

from typing import Any

import torch
from torch import Tensor, nn

from rlpipe.networks.vision import Backbone


class Planner(nn.Module):
    """Maps a state (B, history, S) or None, and frames (B, history, 3, H, W) per camera, to (B, chunk, A) actions.

    The first action is for the last observation's step.
    """

    history: int
    chunk: int
    backbone: Backbone | None
    settings: dict[str, Any]
    noise_shape: tuple[int, ...] | None = None
    """The shape of the noise that `forward` draws for each row, unless it gets that as a third argument."""
    export_obstacle: str | None = None


def sinusoids(positions: Tensor, channels: int) -> Tensor:
    """Return sines and cosines of `positions`, in turn, at wavelengths up to 10,000 times the shortest."""
    pairs = torch.arange(channels, device=positions.device) // 2
    angles = positions[..., None] / 10_000 ** (2 * pairs / channels)
    return torch.where(torch.arange(channels, device=positions.device) % 2 == 0, angles.sin(), angles.cos())
