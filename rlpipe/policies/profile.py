"""What a policy or an objective needs to know about its data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from rlpipe import schema
from rlpipe.schema import Key, Size


class Camera(NamedTuple):
    size: Size
    """What the network sees."""
    recorded_size: Size
    """What the camera gave, before any resizing."""


@dataclass(frozen=True, kw_only=True)
class Profile:
    """Shapes, statistics and action bounds. Continuous actions have bounds; discrete ones have a count."""

    observation_mean: Tensor
    observation_std: Tensor
    action_low: Tensor | None = None
    action_high: Tensor | None = None
    action_count: int | None = None
    return_span: float | None = None
    """The best episode's return less the worst one's."""
    fps: float | None = None
    vectors: Mapping[Key, tuple[int, ...]] | None = None
    """The shapes of a nested observation's numbers. The statistics describe them flattened and joined in this order."""
    cameras: Mapping[str, Camera] = field(default_factory=dict)
    observation_low: Tensor | None = None
    observation_high: Tensor | None = None
    action_mean: Tensor | None = None
    action_std: Tensor | None = None
    envs: Sequence[str] = ()
    """The ids of the run's environments."""
    info_ranges: Mapping[Key, Tensor] = field(default_factory=dict)
    """For each of the data's infos, its lowest and highest values, stacked."""
    best_return: float | None = None

    def unnormalized(self) -> "Profile":
        """Return the profile under which a policy leaves its observations as they are."""
        zeros = torch.zeros_like(self.observation_mean)
        return replace(self, observation_mean=zeros, observation_std=zeros)

    @property
    def vector_inputs(self) -> dict[Key, tuple[int, ...]]:
        return {schema.OBSERVATION: tuple(self.observation_mean.shape)} if self.vectors is None else dict(self.vectors)

    @property
    def inputs(self) -> dict[Key, tuple[int, ...]]:
        return self.vector_inputs | {schema.camera_key(name): (3, *self.cameras[name].size) for name in self.cameras}

    @property
    def observation_size(self) -> int:
        return self.observation_mean.numel()

    @property
    def action_shape(self) -> tuple[int, ...]:
        return () if self.action_low is None else tuple(self.action_low.shape)

    @property
    def action_size(self) -> int:
        """The number of values in a continuous action, or of choices for a discrete one."""
        return self.action_count or math.prod(self.action_shape)
