"""Turn an environment's observations into a policy's inputs, and check that the two fit."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from rlpipe import schema
from rlpipe.envs.robot import Robot
from rlpipe.envs.spaces import is_frame
from rlpipe.errors import DataError, RlpipeError
from rlpipe.schema import Key, Size


def observe(
    env: gymnasium.Env, observation: Any, vectors: Iterable[Key], cameras: Mapping[str, Size]
) -> dict[Key, np.ndarray]:
    """Return copies of the observation's `vectors`, and a frame (3, H, W) from each of `cameras`."""
    parts = dict(_leaves(observation))
    inputs: dict[Key, np.ndarray] = {key: np.array(parts[key], np.float32) for key in vectors}
    for name, size in cameras.items():
        frame = robot.render_camera(name, size) if (robot := robot_in(env)) else parts[schema.camera_key(name)]
        inputs[schema.camera_key(name)] = frame.transpose(2, 0, 1).copy()
    return inputs


def pick_reset_infos(info: Mapping[str, Any], keys: Iterable[Key], env: str) -> dict[Key, np.ndarray]:
    """Pick out what a reset's info tells a policy about the episode's task."""
    if missing := [key[-1] for key in keys if key[-1] not in info]:
        raise RlpipeError(f"the policy needs {', '.join(map(repr, missing))} in the info that {env} gives on reset")
    return {key: np.array(info[key[-1]]) for key in keys}


def robot_in(env: gymnasium.Env) -> Robot | None:
    while isinstance(env, gymnasium.Wrapper) and not isinstance(env, Robot):
        env = env.env
    return env if isinstance(env, Robot) else None


def offered_by(env: gymnasium.Env) -> dict[Key, Box]:
    """Return the spaces of the observation's parts, under every key that may ask for them."""
    return {key: space for key, space in _leaves(env.observation_space) if isinstance(space, Box)}


def require_equal_spaces(envs: Sequence[gymnasium.Env], names: Sequence[str]) -> None:
    for env, name in zip(envs[1:], names[1:], strict=True):
        for kind in ("observation", "action"):
            first, other = (getattr(each, f"{kind}_space") for each in (envs[0], env))
            if first != other:
                raise RlpipeError(
                    f"environments that train together need equal spaces, but {names[0]} has {kind}s in {first} "
                    f"and {name} in {other}"
                )


def require_fit(
    env: gymnasium.Env,
    vectors: Mapping[Key, tuple[int, ...]],
    cameras: Mapping[str, Size],
    action: tuple[int, ...],
    source: str,
) -> None:
    """Check the shapes of one observation and one action. A discrete action has the shape ()."""
    name = env.unwrapped.spec.id if env.unwrapped.spec else str(env)
    actions = env.action_space
    if not (isinstance(actions, Box) or (isinstance(actions, Discrete) and actions.start == 0)):
        raise RlpipeError(f"{name} has actions in {actions}. rlpipe needs a Box, or a Discrete from 0")
    offered: dict[Key, Any] = offered_by(env)
    needed = dict(vectors) | {schema.camera_key(camera): (*size, 3) for camera, size in cameras.items()}
    if robot := robot_in(env):
        offered |= {schema.camera_key(camera): None for camera in robot.cameras}  # in any size
    misfit = f"{source} does not fit the environment {name}"
    for key, shape in (*needed.items(), (schema.ACTION, action)):
        if key not in offered and key != schema.ACTION:
            raise DataError(f"{misfit}, which has no {key!r}. It has: {list(offered) or env.observation_space}")
        if (space := offered.get(key, actions)) is not None and tuple(shape) != space.shape:
            what = f"{key}s" if isinstance(key, str) else f"{key!r} values"
            given = f"have shape {tuple(shape)}" if shape else "are discrete"
            raise DataError(
                f"{misfit}: its {what} {given}, and {name}'s {f'shape {space.shape}' if space.shape else space}"
            )
    if robot:
        for camera, size in cameras.items():
            robot.render_camera(camera, size)  # a renderer's fault must show before training


def _leaves(tree: Any, key: tuple[str, ...] = (schema.OBSERVATION,)) -> Iterator[tuple[Key, Any]]:
    if isinstance(tree, Mapping | Dict):
        for name, branch in tree.items():
            yield from _leaves(branch, (*key, name))
        return
    if len(key) > 1:
        yield key, tree
    else:  # one array serves flat data, and a robot's data that has a state alone
        yield from ((schema.OBSERVATION, tree), (schema.STATE, tree))
    if is_frame(tree) and not schema.within(key, schema.IMAGES):
        yield schema.camera_key("_".join(key[1:]) or "image"), tree
