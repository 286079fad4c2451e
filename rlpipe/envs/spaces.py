"""Bring any environment's spaces to those that policies work with."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, flatten, flatten_space
from gymnasium.wrappers import TransformAction, TransformObservation

MOST_CHOICES = 10_000


def with_plain_spaces(env: gymnasium.Env) -> gymnasium.Env:
    """Make observations a Box or a Dict of them, and discrete actions one choice counted from 0.

    Discrete observations become one-hot. Whatever cannot be converted is left for `require_fit` to name.
    """
    observations, actions = env.observation_space, env.action_space
    if (plain := _plain_space(observations)) != observations:
        env = TransformObservation(env, lambda observation: _plain(observations, observation), plain)
    if isinstance(actions, Discrete) and actions.start:
        return TransformAction(env, lambda choice: choice + actions.start, Discrete(actions.n))
    if isinstance(actions, MultiBinary | MultiDiscrete):
        counts = actions.nvec if isinstance(actions, MultiDiscrete) else np.full(actions.shape, 2)
        if (choices := math.prod(counts.ravel().tolist())) <= MOST_CHOICES:

            def unravel(choice: Any) -> np.ndarray:
                parts = np.reshape(np.unravel_index(choice, counts.ravel()), counts.shape)
                return (parts + getattr(actions, "start", 0)).astype(actions.dtype)

            return TransformAction(env, unravel, Discrete(choices))
    return env


def is_frame(part: Any) -> bool:
    """Tell whether a part of an observation, or its space, is an RGB image."""
    return isinstance(part, Box | np.ndarray) and part.dtype == np.uint8 and part.shape[2:] == (3,)


def _plain_space(space: gymnasium.Space) -> gymnasium.Space:
    if isinstance(space, Dict):
        return Dict({name: _plain_space(part) for name, part in space.items()})
    return flatten_space(space) if _needs_flattening(space) else space


def _plain(space: gymnasium.Space, value: Any) -> Any:
    if isinstance(space, Dict):
        return {name: _plain(part, value[name]) for name, part in space.items()}
    return flatten(space, value) if _needs_flattening(space) else value


def _needs_flattening(space: gymnasium.Space) -> bool:
    return not space.shape if isinstance(space, Box) else space.is_np_flattenable
