"""Make the environment that scores a named task."""

import os
from dataclasses import replace
from typing import Any

import gymnasium

from rlpipe.envs.make import build_env
from rlpipe.envs.observing import robot_in, with_cameras
from rlpipe.envs.renderer import choose_renderer, require_renderer
from rlpipe.errors import RlpipeError, unknown_name
from rlpipe.tasks.table import TASKS


def make_env(task: str, **kwargs: Any) -> gymnasium.Env:
    """Return the Gymnasium environment that scores a task, with the step limit and the observations of evaluation.

    A robot's observation is a dict of `state`, `environment_state` and `images`, which has a uint8 frame (H, W, 3)
    for each camera. `policy.act` takes it as it is.

    Args:
        task: A task's name, such as `hopper-medium-v2`.
        kwargs: Arguments for `gymnasium.make`, such as `render_mode`. A robot also takes `cameras` and `image_size`,
            which default to those of the published data. With `cameras=[]` nothing is rendered.
    """
    if (found := TASKS.get(str(task))) is None:
        hint = ". For a Gymnasium id, call gymnasium.make" * (str(task) in gymnasium.registry)
        raise RlpipeError(unknown_name("task", str(task), TASKS) + hint)
    if found.env is None:
        published = found.urls or found.hub_id
        why = "has no matching simulator" if published else "is scored in several environments, or by several agents"
        raise RlpipeError(f"the task {task} {why}, so there is no environment to make")
    if "MUJOCO_GL" in os.environ:
        choose_renderer()  # MuJoCo loads that back end on import
    frames = {name: kwargs.pop(name) for name in ("cameras", "image_size") if name in kwargs}
    env = build_env(replace(found.env, kwargs={**found.env.kwargs, **kwargs}), max_steps=found.step_limit)
    if robot_in(env):
        return with_cameras(env, **frames)
    if frames:
        raise RlpipeError(f"the task {task} has no cameras. Leave out {' and '.join(frames)}")
    if env.render_mode not in (None, "human") and hasattr(env.unwrapped, "mujoco_renderer"):
        require_renderer()
    return env
