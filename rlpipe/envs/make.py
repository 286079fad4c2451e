"""Make Gymnasium environments."""

import contextlib
import importlib.metadata
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium

from rlpipe.envs.renderer import choose_renderer
from rlpipe.envs.sims import highway, lamps
from rlpipe.envs.sims.aloha import Aloha
from rlpipe.envs.sims.pusht import PushT
from rlpipe.envs.sims.robot import Robot
from rlpipe.envs.sims.xarm import XArm
from rlpipe.envs.spaces import with_padding, with_plain_spaces
from rlpipe.errors import RlpipeError, import_extra

_ROBOTICS = (
    "AdroitHand",
    "AntMaze_",
    "PointMaze_",
    "FrankaKitchen",
    "FetchReach",
    "FetchPush",
    "FetchSlide",
    "FetchPickAndPlace",
)
# Families that their own package registers: the start of the id, the package and its extra.
_FAMILIES = {
    **dict.fromkeys(_ROBOTICS, ("gymnasium_robotics", "adroit")),
    "gym_aloha/": ("gym_aloha", "aloha"),
    "gym_pusht/": ("gym_pusht", "pusht"),
    "gym_xarm/": ("gym_xarm", "xarm"),
    **dict.fromkeys(highway.IDS, ("highway_env", "highway")),
}
_ROBOTS: dict[str, type[Robot]] = {"gym_aloha": Aloha, "gym_pusht": PushT, "gym_xarm": XArm}
_ENGINES = {"mujoco": "mujoco", "dm_control": "mujoco", "pymunk": "pymunk", "Box2D": "box2d"}

gymnasium.register(lamps.ID, f"{lamps.__name__}:Lamps", max_episode_steps=lamps.STEP_LIMIT)


@dataclass(frozen=True)
class EnvSpec:
    id: str
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    pad_observation: int = 0
    """The number of zeros to append to each observation."""
    one_hot: bool = True
    """If false, discrete observations stay numbers, and a tuple's members stay apart."""


def make_env(spec: EnvSpec, *, max_steps: int | None = None, render: bool = False) -> gymnasium.Env:
    """Make an environment. `max_steps` replaces its own time limit, unless its `kwargs` give `max_episode_steps`."""
    robot = _ROBOTS.get(spec.id.partition("/")[0])
    if robot and robot.uses_opengl:
        choose_renderer()  # these packages settle on one as they are imported
    for prefix, (package, extra) in _FAMILIES.items():
        if spec.id.startswith(prefix):
            import_extra(package, extra)
    options = {"max_episode_steps": max_steps, **spec.kwargs, **({"render_mode": "rgb_array"} if render else {})}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*is out of date")
            env = gymnasium.make(spec.id, **options)
    except Exception as error:  # it is someone else's code, and its arguments are the user's
        raise RlpipeError(f"cannot make the environment {spec.id!r}: {error}") from error
    if robot:
        return gymnasium.wrappers.TimeLimit(robot(env.unwrapped), options["max_episode_steps"] or robot.time_limit)
    if type(env.unwrapped).__module__.startswith("highway_env."):
        env = highway.Highway(env)
    env = with_plain_spaces(env, one_hot=spec.one_hot)
    return with_padding(env, spec.pad_observation) if spec.pad_observation else env


def simulator_versions(env: Any) -> dict[str, str]:
    """Return the versions of the package that an environment comes from, and of the physics engine that it holds."""
    env = getattr(env, "unwrapped", env)
    own, *held = (type(part).__module__.partition(".")[0] for part in (env, *vars(env).values()))
    versions = {}
    for package in (own, *(_ENGINES[name] for name in held if name in _ENGINES)):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
