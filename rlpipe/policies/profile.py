"""What a policy or an objective needs to know about its data."""

import math
from dataclasses import dataclass

from torch import Tensor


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
