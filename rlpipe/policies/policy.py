"""A whole policy: raw observations in, the environment's actions out."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, dispatch
from torch import Tensor, nn

from rlpipe import schema
from rlpipe.errors import DataError, RlpipeError
from rlpipe.networks.actors import ACTORS
from rlpipe.policies.profile import Profile


class Policy(TensorDictModule):
    """Wraps an actor in its data's normaliser and action scaling.

    `actor` maps a flat, normalised observation to a greedy action: an index, or values in [-1, 1].
    Objectives work in those same units, through `normalize` and `to_unit`.
    """

    def __init__(self, profile: Profile, actor: nn.Module) -> None:
        super().__init__(_Controller(profile, actor), in_keys=[schema.OBSERVATION], out_keys=[schema.ACTION])
        self.inputs = {schema.OBSERVATION: tuple(profile.observation_mean.shape)}
        self.action_shape = profile.action_shape
        self.action_count = profile.action_count
        self.fps = profile.fps

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        for key, shape in self.inputs.items():
            value = tensordict.get(key, None)
            if not isinstance(value, Tensor):
                found = list(tensordict.keys(include_nested=True, leaves_only=True))
                raise DataError(f"the policy needs a tensor under {key!r}, but got the keys {found}")
            if value.shape[-len(shape) :] != shape:
                raise DataError(f"the policy needs {key!r} to end in the shape {shape}, but got {tuple(value.shape)}")
        return tensordict.set(schema.ACTION, self.module(tensordict.get(schema.OBSERVATION)))

    def normalize(self, observation: Tensor) -> Tensor:
        """Return raw observations as the actor takes them."""
        return self.module.normalize(observation)

    def to_unit(self, action: Tensor) -> Tensor:
        """Return recorded actions as the actor gives them."""
        if self.action_count is not None:
            return action.long().flatten()
        low, high = self.module.action_low, self.module.action_high
        # A joint that never moves has no range; it maps to 0 and back to its constant.
        return ((2 * action - (high + low)) / (high - low).where(high > low, 1)).flatten(-low.ndim)


def describe(policy: nn.Module) -> dict[str, Any] | None:
    """Return the plain values from which `rebuild` makes this policy, or None if it has classes of the user's."""
    if type(policy) is not Policy or type(actor := policy.module.actor) not in ACTORS.values():
        return None
    return {
        "actor": type(actor).__name__,
        "settings": actor.settings,
        "inputs": policy.inputs,
        "action_shape": policy.action_shape,
        "action_count": policy.action_count,
        "fps": policy.fps,
    }


def rebuild(description: dict[str, Any]) -> Policy:
    """Make the described policy, ready for its weights and statistics to be loaded."""
    if description["actor"] not in ACTORS:
        raise RlpipeError(f"this version of rlpipe has no actor named {description['actor']!r}")
    observation = torch.zeros(description["inputs"][schema.OBSERVATION])
    bound = None if description["action_count"] else torch.zeros(description["action_shape"])
    profile = Profile(
        observation_mean=observation,
        observation_std=observation,
        action_low=bound,
        action_high=bound,
        action_count=description["action_count"],
        fps=description["fps"],
    )
    with torch.random.fork_rng([]):  # loading a policy must not shift the caller's random numbers
        return Policy(profile, ACTORS[description["actor"]](**description["settings"]))


class _Controller(nn.Module):
    mean: Tensor
    std: Tensor
    action_low: Tensor | None
    action_high: Tensor | None

    def __init__(self, profile: Profile, actor: nn.Module) -> None:
        super().__init__()
        self.actor = actor
        buffers = {
            "mean": profile.observation_mean,
            # A constant column is left unscaled, so that it stays in range if it moves later.
            "std": (profile.observation_std + 1e-3).where(profile.observation_std > 0, 1),
            "action_low": profile.action_low,
            "action_high": profile.action_high,
        }
        for name, value in buffers.items():
            self.register_buffer(name, None if value is None else value.to(torch.float32, copy=True))

    def normalize(self, observation: Tensor) -> Tensor:
        return ((observation.float() - self.mean) / self.std).flatten(-self.mean.ndim)

    def forward(self, observation: Tensor) -> Tensor:
        action = self.actor(self.normalize(observation))
        if self.action_low is None or self.action_high is None:
            return action
        share = (action.float().unflatten(-1, self.action_low.shape) + 1) / 2
        return self.action_low.lerp(self.action_high, share)
