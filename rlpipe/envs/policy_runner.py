"""Run one policy on a batch of environments, or of agents in them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase

from rlpipe import schema
from rlpipe.envs.observing import observe, pick_reset_infos, require_fit
from rlpipe.errors import DataError
from rlpipe.schema import Key


class TimeStep(NamedTuple):
    env: gymnasium.Env
    observation: Any
    info: Mapping[str, Any]
    reward: float = 0.0
    """The reward for the last action."""


class PolicyRunner:
    """Calls the policy on a batch of fixed size. Each row keeps its place, since a policy may keep state by row."""

    def __init__(self, policy: TensorDictModuleBase, device: torch.device, env: str, batch_size: int) -> None:
        self.policy, self.device, self.env = policy, device, env
        self.vectors = getattr(policy, "vectors", None)
        if self.vectors is None:  # a module of the user's
            self.vectors = [key for key in policy.in_keys if schema.within(key, schema.OBSERVATION)]
        self.cameras = getattr(policy, "recorded_sizes", {})
        self.reset_infos = getattr(policy, "reset_infos", [])
        self.routing = policy.routing(env, batch_size) if hasattr(policy, "routing") else {}
        self.latest: list[dict[Key, np.ndarray]] = [{} for _ in range(batch_size)]

    def act(self, steps: Mapping[int, TimeStep]) -> np.ndarray:
        """Return an action for every row. Rows that are not in `steps` repeat their last inputs."""
        is_init = [not each for each in self.latest]
        wanted = self.cameras if self.cameras and (any(is_init) or self.policy.needs_images) else {}
        for row, step in steps.items():
            reset_infos = pick_reset_infos(step.info, self.reset_infos, self.env) if is_init[row] else {}
            self.latest[row] |= observe(step.env, step.observation, self.vectors or (), wanted) | reset_infos
        batch = [each or self.latest[next(iter(steps))] for each in self.latest]
        keys = [*(self.vectors or ()), *map(schema.camera_key, wanted), *self.reset_infos]
        inputs = {key: torch.from_numpy(np.stack([each[key] for each in batch])) for key in keys}
        rewards = torch.tensor([[steps[row].reward if row in steps else 0.0] for row in range(len(batch))])
        inputs |= {schema.IS_INIT: torch.tensor(is_init)[:, None], schema.LAST_REWARD: rewards, **self.routing}
        actions = self.policy(TensorDict(inputs, [len(batch)], device=self.device))[schema.ACTION].cpu()
        return (actions.float() if actions.is_floating_point() else actions).numpy()


def require_policy_fit(env: gymnasium.Env, policy: Any, name: str) -> None:
    """Check a policy against the environment's spaces. A user's module that declares no inputs passes."""
    if hasattr(policy, "vectors"):
        require_fit(env, policy.vectors, policy.recorded_sizes, policy.action_shape, name)
        if (policy.action_count or 0) > getattr(env.action_space, "n", np.inf):
            raise DataError(f"{name} chooses among {policy.action_count} actions, but there are {env.action_space}")
