"""`rlpipe.make_env`."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule

import rlpipe
from helpers import need
from rlpipe.envs.evaluator import Evaluator
from rlpipe.tasks import TASKS


def test_an_episode_has_the_return_that_evaluation_gives():
    task = TASKS["hopper-medium-v2"]
    evaluator = Evaluator([task.env], episodes=1, batch_size=1, seed=0, max_steps=task.step_limit)
    policy = TensorDictModule(lambda observation: torch.ones(len(observation), 3), ["observation"], ["action"])
    with rlpipe.make_env(task.name) as env:
        env.reset(seed=evaluator.seeds[0])
        steps = [env.step(np.ones(3, np.float32))]
        while not steps[-1][2]:
            steps.append(env.step(np.ones(3, np.float32)))
    assert sum(step[1] for step in steps) == evaluator(policy, torch.device("cpu"))["return_mean"]


def test_it_has_the_tasks_padding_and_step_limit_and_takes_arguments():
    need("gymnasium_robotics")
    assert rlpipe.make_env("ant-medium-v2").reset(seed=0)[0].shape == (111,)
    assert rlpipe.make_env("pen-human-v1").spec.max_episode_steps == 100  # Gymnasium's own is 200
    assert rlpipe.make_env("skills-demo", render_mode="rgb_array").render_mode == "rgb_array"


@pytest.mark.parametrize(
    ("options", "frames"),
    [({}, {"image": (96, 96, 3)}), ({"image_size": (8, 12)}, {"image": (8, 12, 3)}), ({"cameras": []}, {})],
)
def test_a_robots_observation_has_its_cameras(options, frames):
    need("gym_pusht")
    with rlpipe.make_env("pusht", **options) as env:
        for observation in (env.reset(seed=0)[0], env.step(np.full(2, 200, np.float32))[0]):
            assert env.observation_space.contains(observation)
            assert {name: frame.shape for name, frame in observation.get("images", {}).items()} == frames


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("hoper-medium-v2", {}, "unknown task 'hoper-medium-v2'. Nearest: hopper-medium-v2"),
        ("CartPole-v1", {}, "For a Gymnasium id, call gymnasium.make"),
        ("kitchen-mixed-v0", {}, "has no matching simulator"),
        ("highway-multi", {}, "is scored in several environments"),
        ("skills-demo", {"colour": 1}, "cannot make the environment.*colour"),
        ("skills-demo", {"cameras": ["top"]}, "has no cameras"),
        ("pusht", {"cameras": ["top"]}, "no camera 'top'. It has: image"),
        ("pusht", {"image_size": 0}, "image_size must be"),
    ],
)
def test_a_mistake_is_named(task, options, message):
    if task == "pusht":
        need("gym_pusht")
    with pytest.raises(rlpipe.RlpipeError, match=message):
        rlpipe.make_env(task, **options)


@pytest.mark.end_to_end
def test_it_needs_no_torch_and_survives_a_missing_renderer():
    program = """
import sys, rlpipe.tasks, rlpipe.envs.make
assert not {"torch", "mujoco", "h5py"} & set(sys.modules)
rlpipe.make_env("hopper-medium-v2").reset()
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"MUJOCO_GL": "absent"}, check=True)
