"""Convert an environment's spaces to those that policies work with."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple, flatten, flatten_space
from gymnasium.wrappers import TransformAction, TransformObservation

from rlpipe.errors import RlpipeError

MOST_CHOICES = 10_000


def with_plain_spaces(env: gymnasium.Env, *, one_hot: bool = True) -> gymnasium.Env:
    """Make observations a Box or a Dict of them, and discrete actions one choice counted from 0.

    Discrete observations become one-hot, or else stay as a data set records them. Whatever cannot be converted
    is left for `require_fit` to name.
    """
    observations, actions = env.observation_space, env.action_space
    if (plain := _plain_space(observations, one_hot)) != observations:
        env = TransformObservation(env, lambda observation: _plain(observations, observation, one_hot), plain)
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


def with_padding(env: gymnasium.Env, zeros: int) -> gymnasium.Env:
    space, padding = env.observation_space, np.zeros(zeros)
    if not isinstance(space, Box) or len(space.shape) != 1:
        raise RlpipeError(f"env.pad_observation needs observations that are one vector, not {space}")
    padded = Box(-np.inf, np.inf, (space.shape[0] + zeros,), np.float64)
    return TransformObservation(env, lambda values: np.concatenate([values, padding]), padded)


def is_frame(part: Any) -> bool:
    """Tell whether a part of an observation, or its space, is an RGB image: uint8, and (H, W, 3) or (3, H, W)."""
    return (
        isinstance(part, Box | np.ndarray) and part.dtype == np.uint8 and len(part.shape) == 3 and 3 in part.shape[::2]
    )


def channels_last(frame: Any) -> Any:
    """Return a frame, or its space, with the shape (H, W, 3)."""
    if frame.shape[2] == 3:
        return frame
    return Box(0, 255, (*frame.shape[1:], 3), np.uint8) if isinstance(frame, Box) else frame.transpose(1, 2, 0)


def _plain_space(space: gymnasium.Space, one_hot: bool) -> gymnasium.Space:
    if members := _members(space, one_hot):
        return Dict({str(name): _plain_space(part, one_hot) for name, part in members.items()})
    if not _needs_flattening(space):
        return space
    return flatten_space(space) if one_hot else Box(-np.inf, np.inf, space.shape or (1,))


def _plain(space: gymnasium.Space, value: Any, one_hot: bool) -> Any:
    if members := _members(space, one_hot):
        return {str(name): _plain(part, value[name], one_hot) for name, part in members.items()}
    if not _needs_flattening(space):
        return value
    return flatten(space, value) if one_hot else np.array(value, np.float32, ndmin=1)


def _members(space: gymnasium.Space, one_hot: bool) -> dict[Any, gymnasium.Space]:
    if isinstance(space, Dict):
        return dict(space.items())
    return dict(enumerate(space)) if isinstance(space, Tuple) and not one_hot else {}


def _needs_flattening(space: gymnasium.Space) -> bool:
    return not space.shape if isinstance(space, Box) else space.is_np_flattenable
