"""Make Gymnasium environments."""

import contextlib
import copy
import importlib.metadata
import os
import pkgutil
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete
from gymnasium.wrappers import TimeLimit

from rlpipe.envs import guard, sims
from rlpipe.envs.observing import check_observation, find_wrapper
from rlpipe.envs.spaces import with_padding, with_plain_spaces
from rlpipe.errors import RlpipeError

_ENGINES = {"mujoco": "mujoco", "dm_control": "mujoco", "pymunk": "pymunk", "Box2D": "box2d"}
SET_A_LIMIT = "Set a time limit with eval.max_steps and online.max_steps, or in collect with max_steps"

_taken: weakref.WeakValueDictionary[int, gymnasium.Env] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class EnvSpec:
    id: str
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    pad_observation: int = 0
    """The number of zeros to append to each observation."""
    one_hot: bool = True
    """If false, discrete observations stay numbers, and a tuple's members stay separate."""
    factory: Callable[..., gymnasium.Env] | None = None
    """A function to call with `kwargs` in place of `gymnasium.make`. `id` is then only a name for messages."""
    instruction: str | None = None
    """Replaces the instruction that the environment gives."""

    KWARGS_SETTING: ClassVar[str] = "env.kwargs"

    @property
    def description(self) -> str:
        return f"the environment {self.id!r}" + f" with {self.KWARGS_SETTING}={dict(self.kwargs)}" * bool(self.kwargs)


class _WithInstruction(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, instruction: str) -> None:
        super().__init__(env)
        self.instruction = instruction

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, info | {"task": self.instruction}


def make_env(spec: EnvSpec, *, max_steps: int | None = None, render: bool = False) -> gymnasium.Env:
    """Make an environment whose faults are reported as `RlpipeError`s. It never runs an endless episode in silence.

    `max_steps` replaces its own time limit, unless its `kwargs` give `max_episode_steps`. A function's environment
    keeps its own limit as well, and the `render_mode` that it was made with.
    """
    env, if_long = build_env(spec, max_steps=max_steps, render=render), None
    if find_wrapper(env, TimeLimit) is None:
        if_long = f"It may never end. {SET_A_LIMIT}"
        if spec.factory:  # a registered one is not cut, since that would change the scores of stored runs
            env, if_long = TimeLimit(env, guard.LONG_EPISODE), f"It is cut there. {SET_A_LIMIT}"
    return guard.Guard(env, spec.id, spec.description, if_long)


def build_env(spec: EnvSpec, *, max_steps: int | None = None, render: bool = False) -> gymnasium.Env:
    """Make the environment of `make_env` without its guard, for a caller who steps it."""
    options = {"max_episode_steps": max_steps, **spec.kwargs, **({"render_mode": "rgb_array"} if render else {})}
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")  # pygame would print an error as it looks for a screen
    with guard.explaining(f"cannot make {spec.description}"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*is out of date")
        if spec.factory:
            env = _require_new_env(spec.factory(**spec.kwargs), spec.id)
            env = TimeLimit(env, max_steps) if max_steps else env
        else:
            env = _maker(spec.id)(spec.id, **options)
        env = with_plain_spaces(env, one_hot=spec.one_hot)
    env = env if spec.instruction is None else _WithInstruction(env, spec.instruction)
    return with_padding(env, spec.pad_observation) if spec.pad_observation else env


def check_env(env: gymnasium.Env, spec: EnvSpec) -> None:
    """Reset the environment and take one step, so that a fault shows before training."""
    env = guard.Guard(env, spec.id, spec.description)
    observation, info = env.reset(seed=0)
    check_observation(env, observation)
    actions = copy.deepcopy(env.action_space)  # its random state is the caller's
    actions.seed(0)
    action = actions.sample()
    if isinstance(actions, Discrete):  # an environment may refuse an action that its mask forbids
        mask = observation.get("action_mask") if isinstance(observation, Mapping) else None
        mask = np.asarray(info.get("action_mask", mask))
        action = np.argmax(mask) if mask.shape == (actions.n,) else action
    check_observation(env, env.step(action)[0])


def _require_new_env(made: Any, name: str) -> gymnasium.Env:
    """Return the Gymnasium environment that the function `name` has made, unless it has been returned before."""
    env = made
    # A TransformedEnv or a frame skip of TorchRL's would be lost with the wrapper, so those are refused.
    if type(made).__name__ in ("GymEnv", "GymWrapper") and getattr(made, "wrapper_frame_skip", None) == 1:
        from rlpipe.torch_private import gymnasium_env_in  # other environments need no PyTorch

        env = gymnasium_env_in(made)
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


def _maker(env_id: str) -> Callable[..., gymnasium.Env]:
    """Return the `make` of the module in `sims` that claims this id, or else Gymnasium's."""
    names = (each.name for each in pkgutil.iter_modules(sims.__path__) if not each.name.startswith("_"))
    modules = (importlib.import_module(f"{sims.__name__}.{name}") for name in names)
    return next((module.make for module in modules if env_id.startswith(module.IDS)), gymnasium.make)


def simulator_versions(env: Any) -> dict[str, str]:
    """Return the versions of the package that an environment comes from, and of the physics engine that it holds."""
    env = getattr(env, "unwrapped", env)
    own, *held = (type(part).__module__.partition(".")[0] for part in (env, *vars(env).values()))
    versions = {}
    for package in (own, *(_ENGINES[name] for name in held if name in _ENGINES)):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
