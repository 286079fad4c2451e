"""Choose the actions that are collected."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlpipe.objectives import Objective
from rlpipe.policies.policy import Policy
from rlpipe.policies.profile import Profile
from rlpipe.training.meter import Diverged
from rlpipe.training.precision import Precision


class Explorer:
    """Chooses actions with `objective.explore`. The first `random_steps`, and then a share epsilon, are random."""

    def __init__(self, objective: Objective, profile: Profile, precision: Precision, *, random_steps: int) -> None:
        self.objective = objective
        self.profile = profile
        self.precision = precision
        self.random_steps = random_steps
        self.memory: Any = None

    def epsilon(self, env_steps: int) -> float | None:
        return self.objective.epsilon(max(0, env_steps - self.random_steps))

    def act(self, inputs: TensorDict, env_steps: int) -> np.ndarray:
        count = len(inputs)
        if env_steps < self.random_steps:
            return self._random(count).numpy()
        actions = self._explore(inputs.to(self.precision.device)).cpu()
        if not actions.isfinite().all():
            raise Diverged(f"an action became non-finite after {env_steps:,} environment steps")
        if epsilon := self.epsilon(env_steps):
            actions = self._random(count).where(torch.rand(count, *[1] * (actions.ndim - 1)) < epsilon, actions)
        return actions.numpy()

    @torch.no_grad()
    def _explore(self, inputs: TensorDict) -> Tensor:
        # Evaluation uses the same policy in the middle of these episodes, so their plans are kept here.
        remembers = isinstance(policy := self.objective.policy, Policy)
        if remembers:
            policy.memory = self.memory
        with self.precision.autocast():
            actions = self.objective.explore(inputs)
        if remembers:
            self.memory, policy.memory = policy.memory, None
        return actions.float() if actions.is_floating_point() else actions

    def _random(self, count: int) -> Tensor:
        low, high = self.profile.action_low, self.profile.action_high
        if low is None or high is None:
            return torch.randint(self.profile.action_size, (count,))
        return low.float().lerp(high.float(), torch.rand(count, *low.shape))
