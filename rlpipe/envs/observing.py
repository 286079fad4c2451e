"""Turn an environment's observations into a policy's inputs, and check that the two fit."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.wrappers import TransformObservation

from rlpipe import schema
from rlpipe.envs.guard import explaining, name_of
from rlpipe.envs.robot import Robot
from rlpipe.envs.spaces import channels_last, is_frame
from rlpipe.errors import DataError, RlpipeError
from rlpipe.schema import Key, Size

Wrapper = TypeVar("Wrapper", bound=gymnasium.Wrapper)


def observe(
    env: gymnasium.Env, observation: Any, vectors: Iterable[Key], cameras: Mapping[str, Size]
) -> dict[Key, np.ndarray]:
    """Return copies of the observation's `vectors`, and a frame (3, H, W) from each of `cameras`."""
    parts = dict(_leaves(observation))
    robot = robot_in(env) if cameras else None
    inputs: dict[Key, np.ndarray] = {}
    try:
        for key in vectors:
            inputs[key] = np.array(parts[key], np.float32)
            if not np.isfinite(inputs[key]).all():
                raise RlpipeError(f"{name_of(env)} gave a NaN or infinite {schema.name_of(key)}: {inputs[key]}")
        for name, size in cameras.items():
            if schema.camera_key(name) not in parts and not _has_camera(env, name):  # `require_fit` has allowed it
                frame = np.zeros((*size, 3), np.uint8)
            else:
                frame = _render(env, name, size) if robot else parts[schema.camera_key(name)]
            inputs[schema.camera_key(name)] = frame.transpose(2, 0, 1).copy()
    except (KeyError, TypeError, ValueError) as error:
        raise RlpipeError(f"{name_of(env)} gave an observation outside {env.observation_space}: {error!r}") from error
    return inputs


def check_observation(env: gymnasium.Env, observation: Any) -> None:
    """Check that an observation is finite, and has the parts, shapes and frames that its space declares."""
    spaces, parts = offered_by(env), dict(_leaves(observation))
    observe(env, observation, [key for key in spaces if not schema.within(key, schema.IMAGES)], {})
    for key, space in spaces.items():
        if key not in parts or np.shape(parts[key]) != space.shape:
            found = f"the shape {np.shape(parts[key])}" if key in parts else "no uint8 frame"
            raise RlpipeError(f"{name_of(env)} declares {schema.name_of(key)} in {space}, but gave {found}")


def with_cameras(env: gymnasium.Env, cameras: Sequence[str] | None = None, image_size: Any = None) -> gymnasium.Env:
    """Add a robot's frames (H, W, 3) to every observation, under `images`."""
    robot = robot_in(env)
    assert robot is not None and isinstance(env.observation_space, Dict)
    if not (sizes := robot.frame_sizes(cameras, image_size)):
        return env

    def add_frames(observation: dict[str, Any]) -> dict[str, Any]:
        return observation | {"images": {name: _render(env, name, size).copy() for name, size in sizes.items()}}

    add_frames({})  # a missing renderer should show at once
    frames = Dict({name: Box(0, 255, (*size, 3), np.uint8) for name, size in sizes.items()})
    return TransformObservation(env, add_frames, Dict({**env.observation_space, "images": frames}))


def _reset_infos(info: Mapping[str, Any], keys: Iterable[Key], env: str) -> dict[Key, np.ndarray]:
    """Return the values in a reset's info that describe the episode's task to a policy."""
    if missing := [key[-1] for key in keys if key[-1] not in info]:
        raise RlpipeError(f"the policy needs {', '.join(map(repr, missing))} in the info that {env} gives on reset")
    return {key: np.array(info[key[-1]]) for key in keys}


def episode_inputs(policy: Any, env: gymnasium.Env, info: Mapping[str, Any]) -> dict[Key, np.ndarray]:
    """Return the inputs that hold for a whole episode, from its reset: the instruction, the goal and any infos."""
    inputs = _reset_infos(info, getattr(policy, "reset_infos", ()), name_of(env))
    if embed := getattr(policy, "language", None):
        texts = [info.get(name) for name in schema.INSTRUCTION_NAMES]
        if env.has_wrapper_attr("task_description"):  # LeRobot's simulators have it there
            texts.append(env.get_wrapper_attr("task_description"))
        if (embedding := embed(next((text for text in texts if isinstance(text, str)), None))) is None:
            raise RlpipeError(
                f"the policy reads an instruction, and {name_of(env)} gives none. Set env.instruction, "
                "or put the text under 'task' in the info of its reset"
            )
        inputs[schema.INSTRUCTION] = embedding.numpy()
    if hasattr(policy, "goal_inputs"):
        if schema.GOAL not in info:
            raise RlpipeError(f"the policy needs a 'goal' observation in the info that {name_of(env)} gives on reset")
        inputs |= {key: value.numpy() for key, value in policy.goal_inputs(info[schema.GOAL]).items()}
    return inputs


def needs_a_task(policy: Any) -> bool:
    """Tell whether a policy is given an instruction or a goal."""
    return bool(getattr(policy, "language", None)) or hasattr(policy, "goal_inputs")


def find_wrapper(env: gymnasium.Env, kind: type[Wrapper]) -> Wrapper | None:
    while isinstance(env, gymnasium.Wrapper) and not isinstance(env, kind):
        env = env.env
    return env if isinstance(env, kind) else None


def robot_in(env: gymnasium.Env) -> Robot | None:
    return find_wrapper(env, Robot)


def offered_by(env: gymnasium.Env) -> dict[Key, Box]:
    """Return the spaces of the observation's parts, under every key that may ask for them. Cameras' are (H, W, 3)."""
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
    optional: Collection[str] = (),
) -> None:
    """Check the shapes of one observation and one action. A discrete action has the shape ().

    The environment may lack the `optional` cameras.
    """
    cameras = {camera: size for camera, size in cameras.items() if camera not in optional or _has_camera(env, camera)}
    name, actions = name_of(env), env.action_space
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
            one_hot = (
                key != schema.ACTION and tuple(shape) == (1,) and (space.low == 0).all() and (space.high == 1).all()
            )
            advice = ". If the data has a discrete observation's number, set env.one_hot=false" * bool(one_hot)
            raise DataError(
                f"{misfit}: its {what} {given}, and {name}'s {f'shape {space.shape}' if space.shape else space}{advice}"
            )
    if robot:
        for camera, size in cameras.items():
            _render(env, camera, size)  # a renderer's fault must show before training


def _has_camera(env: gymnasium.Env, camera: str) -> bool:
    return camera in robot.cameras if (robot := robot_in(env)) else schema.camera_key(camera) in offered_by(env)


def _render(env: gymnasium.Env, camera: str, size: Size) -> np.ndarray:
    with explaining(f"{name_of(env)} cannot render the camera {camera!r}"):
        return env.get_wrapper_attr("render_camera")(camera, size)


def _leaves(tree: Any, key: tuple[str, ...] = (schema.OBSERVATION,)) -> Iterator[tuple[Key, Any]]:
    """Yield the parts of an observation, or of its space. A frame is also a camera, with its channels last."""
    if isinstance(tree, Mapping | Dict):
        for name, branch in tree.items():
            yield from _leaves(branch, (*key, name))
    elif len(key) > 2 and schema.within(key, schema.IMAGES):
        yield key, channels_last(tree) if is_frame(tree) else tree
    else:
        # One array serves flat data, and a robot's data that has a state alone.
        keys: list[Key] = [key] if len(key) > 1 else [schema.OBSERVATION, schema.STATE]
        yield from ((each, tree) for each in keys)
        if is_frame(tree) and not schema.within(key, schema.IMAGES):
            yield schema.camera_key("_".join(key[1:]) or "image"), channels_last(tree)
