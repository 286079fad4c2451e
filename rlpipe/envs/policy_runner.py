"""One policy, acting in several places at once: copies of an environment, or agents in them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase

from rlpipe import schema
from rlpipe.envs.observing import instructions, observe, require_fit
from rlpipe.errors import DataError
from rlpipe.schema import Key


class View(NamedTuple):
    env: gymnasium.Env
    observation: Any
    info: Mapping[str, Any]
    reward: float = 0.0
    """What the last action earned."""


class PolicyRunner:
    """Each place keeps its row in the policy's input, also outside its episode, so that its memory stays its own."""

    def __init__(self, policy: TensorDictModuleBase, device: torch.device, env: str, places: int) -> None:
        self.policy, self.device, self.env = policy, device, env
        self.vectors = getattr(policy, "vectors", None)
        if self.vectors is None:  # a module of the user's
            self.vectors = [key for key in policy.in_keys if schema.within(key, schema.OBSERVATION)]
        self.cameras = getattr(policy, "recorded_sizes", {})
        self.reset_infos = getattr(policy, "reset_infos", [])
        self.head = policy.routing(env, places) if hasattr(policy, "routing") else {}
        self.seen: list[dict[Key, np.ndarray]] = [{} for _ in range(places)]

    def act(self, views: Mapping[int, View]) -> np.ndarray:
        """Return an action for every place. Those in `views` have something new to see."""
        fresh = [not seen for seen in self.seen]
        wanted = self.cameras if self.cameras and (any(fresh) or self.policy.needs_images) else {}
        for place, view in views.items():
            reset_infos = instructions(view.info, self.reset_infos, self.env) if fresh[place] else {}
            self.seen[place] |= observe(view.env, view.observation, self.vectors or (), wanted) | reset_infos
        rows = [seen or self.seen[next(iter(views))] for seen in self.seen]
        keys = [*(self.vectors or ()), *map(schema.camera_key, wanted), *self.reset_infos]
        inputs = {key: torch.from_numpy(np.stack([row[key] for row in rows])) for key in keys}
        rewards = torch.tensor([[views[place].reward if place in views else 0.0] for place in range(len(rows))])
        inputs |= {schema.IS_INIT: torch.tensor(fresh)[:, None], schema.LAST_REWARD: rewards, **self.head}
        actions = self.policy(TensorDict(inputs, [len(rows)], device=self.device))[schema.ACTION].cpu()
        return (actions.float() if actions.is_floating_point() else actions).numpy()


def require_policy_fit(env: gymnasium.Env, policy: Any, name: str) -> None:
    """A module of the user's does not say what it takes, so it passes."""
    if hasattr(policy, "vectors"):
        require_fit(env, policy.vectors, policy.recorded_sizes, policy.action_shape, name)
        if (policy.action_count or 0) > getattr(env.action_space, "n", np.inf):
            raise DataError(f"{name} chooses among {policy.action_count} actions, but there are {env.action_space}")
