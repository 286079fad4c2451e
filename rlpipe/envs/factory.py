"""Take an environment from a user's function."""

import weakref
from typing import Any

import gymnasium

from rlpipe.errors import RlpipeError

_taken: weakref.WeakValueDictionary[int, gymnasium.Env] = weakref.WeakValueDictionary()


def require_new_env(made: Any, name: str) -> gymnasium.Env:
    """Return the Gymnasium environment that the function `name` has made, unless it has been returned before."""
    env = made
    # A TransformedEnv or a frame skip of TorchRL's would be lost with the wrapper, so those are refused.
    if type(made).__name__ in ("GymEnv", "GymWrapper") and getattr(made, "wrapper_frame_skip", None) == 1:
        env = made._env
        env.torchrl_wrapper = made  # it closes the environment when it is collected
    if not isinstance(env, gymnasium.Env):
        kind = f"{type(made).__module__}.{type(made).__name__}".removeprefix("builtins.")
        raise RlpipeError(f"the function {name} must return a gymnasium.Env, but it returned a {kind}")
    if id(env.unwrapped) in _taken:
        raise RlpipeError(
            f"the function {name} returned the same environment twice. Several run at once, so each call must make "
            "a new one, as in `lambda: gymnasium.make(...)`"
        )
    _taken[id(env.unwrapped)] = env.unwrapped
    return env
