"""Run one policy on a batch of environments, or of agents in them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase

from rlpipe import schema
from rlpipe.envs.observing import episode_inputs, needs_a_task, observe, offered_by, require_fit, robot_in
from rlpipe.envs.spaces import is_frame
from rlpipe.errors import DataError
from rlpipe.schema import Key, Size


class TimeStep(NamedTuple):
    env: gymnasium.Env
    observation: Any
    info: Mapping[str, Any]
    reward: float = 0.0
    """The reward for the last action."""


class PolicyInputs(NamedTuple):
    """What a policy needs from an environment. These are arguments of `Collector`."""

    vectors: list[Key]
    cameras: Mapping[str, tuple[Size, Size]]
    """By camera, the size that the network sees and the size to render."""
    at_reset: Callable[[gymnasium.Env, Mapping[str, Any]], dict[Key, np.ndarray]]
    """Gives the inputs that hold for a whole episode."""

    @classmethod
    def of(cls, policy: Any, env: gymnasium.Env) -> "PolicyInputs":
        """Return a `Policy`'s inputs. Any other module gets its `in_keys`, with frames in the environment's size."""
        if hasattr(policy, "vectors"):
            return cls(list(policy.vectors), policy.cameras, partial(episode_inputs, policy))
        keys = [key for key in policy.in_keys if schema.within(key, schema.OBSERVATION)]
        sizes = {key: (space.shape[0], space.shape[1]) for key, space in offered_by(env).items() if is_frame(space)}
        if robot := robot_in(env):
            sizes = {schema.camera_key(name): robot.image_size for name in robot.cameras}
        frames = [key for key in keys if key in sizes and schema.within(key, schema.IMAGES)]
        cameras = {key[-1]: (sizes[key], sizes[key]) for key in frames}
        return cls([key for key in keys if key not in frames], cameras, partial(episode_inputs, policy))


def routing_inputs(policy: Any, env: str, count: int) -> dict[Key, torch.Tensor]:
    """Return the inputs that tell a policy with several heads which environment it is in."""
    return policy.routing(env, count) if hasattr(policy, "routing") else {}


class PolicyRunner:
    """Calls the policy on a batch of fixed size. Each row keeps its place, since a policy may keep state by row."""

    def __init__(self, policy: TensorDictModuleBase, device: torch.device, env: str, batch_size: int) -> None:
        self.policy, self.device, self.env = policy, device, env
        self.needs: PolicyInputs | None = None
        self.episode_keys: list[Key] = []
        self.routing = routing_inputs(policy, env, batch_size)
        self.latest: list[dict[Key, np.ndarray]] = [{} for _ in range(batch_size)]

    def act(self, steps: Mapping[int, TimeStep]) -> np.ndarray:
        """Return an action for every row. Rows that are not in `steps` repeat their last inputs."""
        first = next(iter(steps))
        self.needs = needs = self.needs or PolicyInputs.of(self.policy, steps[first].env)
        is_init = [not each for each in self.latest]
        renders = needs.cameras and (any(is_init) or getattr(self.policy, "needs_images", True))
        cameras = {name: size for name, (_, size) in needs.cameras.items()} if renders else {}
        has_mask = getattr(self.policy, "has_action_mask", False) and schema.ACTION_MASK[-1] in steps[first].info
        masks = [schema.ACTION_MASK] * has_mask
        for row, step in steps.items():
            if is_init[row]:
                self.latest[row] = needs.at_reset(step.env, step.info)
                self.episode_keys = list(self.latest[row])
            self.latest[row] |= observe(step.env, step.observation, needs.vectors, cameras)
            self.latest[row] |= {key: np.asarray(step.info[key[-1]], bool) for key in masks}
        batch = [each or self.latest[first] for each in self.latest]
        keys = [*needs.vectors, *map(schema.camera_key, cameras), *self.episode_keys, *masks]
        inputs = {key: torch.from_numpy(np.stack([each[key] for each in batch])) for key in keys}
        rewards = torch.tensor([[steps[row].reward if row in steps else 0.0] for row in range(len(batch))])
        inputs |= {schema.IS_INIT: torch.tensor(is_init)[:, None], schema.LAST_REWARD: rewards, **self.routing}
        if self.device.type == "mps":  # it has no float64
            inputs = {key: each.float() if each.is_floating_point() else each for key, each in inputs.items()}
        actions = self.policy(TensorDict(inputs, [len(batch)], device=self.device))[schema.ACTION].cpu()
        return (actions.float() if actions.is_floating_point() else actions).numpy()


def require_policy_fit(env: gymnasium.Env, policy: Any, name: str) -> None:
    """Check a policy against the environment's spaces. A user's module that declares no inputs passes."""
    if hasattr(policy, "vectors"):
        require_fit(env, policy.vectors, policy.recorded_sizes, policy.action_shape, name, policy.optional_cameras)
        if needs_a_task(policy):
            episode_inputs(policy, env, env.reset(seed=0)[1])
        if (policy.action_count or 0) > getattr(env.action_space, "n", np.inf):
            raise DataError(f"{name} chooses among {policy.action_count} actions, but there are {env.action_space}")
