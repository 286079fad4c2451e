import gc
import os

import av
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule

from helpers import command, need, summary, unavailable, write
from rlpipe.envs.evaluator import Evaluator
from rlpipe.envs.make import EnvSpec
from rlpipe.envs.renderer import choose_renderer
from rlpipe.envs.sims.xarm import XArm
from rlpipe.envs.video import make_video_env

SMALL = {"width": 64, "height": 64}


@pytest.mark.heavy
def test_videos_play_in_real_time_and_frames_vary_also_in_a_second_evaluator(tmp_path):
    if not choose_renderer():
        unavailable("no renderer")
    policy = TensorDictModule(lambda observation: torch.ones(len(observation), 6), ["observation"], ["action"])
    for name in ("first.mp4", "second.mp4"):
        spec = EnvSpec("Walker2d-v4", SMALL)
        evaluator = Evaluator([spec], episodes=2, batch_size=1, seed=0, max_steps=25, video=True)
        assert evaluator(policy, torch.device("cpu"), tmp_path / name) == evaluator(policy, torch.device("cpu"))
        evaluator.close()
        with av.open(tmp_path / name) as container:
            assert container.streams.video[0].average_rate == 25
            frames = [frame.to_ndarray(format="rgb24").astype(float) for frame in container.decode(video=0)]
        assert len(frames) == 6  # 25 steps of 8 ms, and how they ended
        assert min(frame.std() for frame in frames) > 10
        assert np.abs(frames[0] - frames[-1]).mean() > 0.5


@pytest.mark.parametrize("name", ["Walker2d-v4", "HalfCheetah-v4"])
def test_robot_and_floor_stay_in_view_far_from_the_start(name):
    if not choose_renderer():
        unavailable("no renderer")
    with make_video_env(EnvSpec(name)) as env:
        near, robot = env.render().astype(float), env.unwrapped
        robot.set_state(robot.data.qpos + 300 * np.eye(robot.model.nq)[0], robot.data.qvel)
        far = env.render().astype(float)
    assert np.abs(near[:230] - far[:230]).mean() < 0.1  # the sky and the robot's top
    assert far[400:].std() > 50  # the floor's squares


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["Hopper-v4", "gym_xarm/XarmLift-v0"])
def test_a_renderer_is_untouched_by_others_that_come_and_go(name, monkeypatch):
    if not choose_renderer():
        unavailable("no renderer")
    need("gym_xarm")
    monkeypatch.setattr(XArm, "render", lambda robot: robot.render_camera("image", (32, 32)))
    spec = EnvSpec(name, SMALL if name == "Hopper-v4" else {})
    closed = make_video_env(spec)
    closed.close()
    with make_video_env(spec) as env, make_video_env(EnvSpec("Walker2d-v4", SMALL)):
        before = env.render().copy()
        del closed
        gc.collect()
        assert before.std() > 10
        assert np.array_equal(env.render(), before)


@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_an_environment_that_cannot_render_costs_only_the_videos(train, caplog):
    folder = train("env.id=Point-v0", "eval.video=true")
    assert "No videos" in caplog.text
    assert summary(folder)["eval"]["episodes"] == 10


@pytest.mark.end_to_end
def test_a_missing_renderer_costs_only_the_videos_and_names_the_package(tmp_path):
    data = {
        "observations": np.zeros((4, 11)),
        "actions": np.zeros((4, 3)),
        "rewards": np.ones(4),
        "terminals": np.ones(4),
    }
    arguments = [f"data.path={write(tmp_path / 'hopper.hdf5', data)}", "train.steps=1", f"out={tmp_path / 'run'}"]
    arguments += ["eval.episodes=1", "eval.max_steps=5"]
    variables = os.environ | {"MUJOCO_GL": "absent"}
    result = command("rlpipe.train", "task=hopper-medium-v2", "algo=bc", *arguments, env=variables)
    assert result.returncode == 0, result.stderr
    assert "libegl1" in result.stderr
    assert "normalized score" in result.stdout
    assert not list((tmp_path / "run/videos").iterdir())
