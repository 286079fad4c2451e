"""Make Gymnasium environments."""

import contextlib
import importlib.metadata
import pkgutil
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium

from rlpipe.envs import sims
from rlpipe.envs.spaces import with_padding, with_plain_spaces
from rlpipe.errors import RlpipeError

_ENGINES = {"mujoco": "mujoco", "dm_control": "mujoco", "pymunk": "pymunk", "Box2D": "box2d"}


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


def make_env(spec: EnvSpec, *, max_steps: int | None = None, render: bool = False) -> gymnasium.Env:
    """Make an environment. `max_steps` replaces its own time limit, unless its `kwargs` give `max_episode_steps`."""
    options = {"max_episode_steps": max_steps, **spec.kwargs, **({"render_mode": "rgb_array"} if render else {})}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*is out of date")
            env = spec.factory(**spec.kwargs) if spec.factory else _maker(spec.id)(spec.id, **options)
    except RlpipeError:
        raise
    except Exception as error:  # it is someone else's code, and its arguments are the user's
        raise RlpipeError(f"cannot make the environment {spec.id!r}: {error}") from error
    env = with_plain_spaces(env, one_hot=spec.one_hot)
    return with_padding(env, spec.pad_observation) if spec.pad_observation else env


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
