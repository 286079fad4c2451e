"""The robots' simulators."""

import runpy

import gymnasium
import numpy as np
import pytest

import rlpipe
from helpers import ROOT, fit, need
from rlpipe.envs.make import EnvSpec, make_env
from rlpipe.envs.observing import robot_in
from rlpipe.envs.sims.aloha import Aloha
from rlpipe.envs.sims.pusht import PushT
from rlpipe.tasks import TASKS


def simulator(task):
    need(TASKS[task].env.id.partition("/")[0])
    return make_env(TASKS[task].env)


def test_the_tasks_are_named_as_on_the_hub():
    aloha = {f"aloha_sim_{job}_{by}" for job in ("transfer_cube", "insertion") for by in ("human", "scripted")}
    xarm = {f"xarm_{job}_medium{more}" for job in ("lift", "push") for more in ("", "_replay")}
    expected = {name: f"lerobot/{name}" for name in (*aloha, *xarm, "pusht")}
    assert {name: task.hub_id for name, task in TASKS.items() if task.hub_id} == expected


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("task", "camera", "state_error", "pixel_error"),
    [("aloha_sim_transfer_cube_scripted", "top", 0.01, 5), ("xarm_lift_medium", "image", 0.15, 30)],
)
def test_a_start_looks_like_the_published_datas(real, task, camera, state_error, pixel_error):
    recorded = rlpipe.load(real(f"lerobot/v1_video/{task}"), image_size=84)[0]["observation"]
    with simulator(task) as env:
        state = env.reset(seed=0)[0]["state"]
        pixels = robot_in(env).render_camera(camera, tuple(recorded["images", camera].shape[1:]))
    np.testing.assert_allclose(state, recorded["state"], atol=state_error)
    assert np.abs(pixels.transpose(2, 0, 1) - recorded["images", camera].float().numpy()).mean() < pixel_error


@pytest.mark.parametrize(
    "task", ["aloha_sim_transfer_cube_human", "aloha_sim_insertion_human", "pusht", "xarm_lift_medium"]
)
def test_an_episode_does_not_depend_on_the_one_before(task):
    def roll_out(env):
        env.action_space.seed(1)
        return [env.reset(seed=1)[0], *(env.step(env.action_space.sample())[0] for _ in range(20))]

    with simulator(task) as env:
        np.testing.assert_equal(roll_out(env), roll_out(env))


def test_lifting_xarms_cube_succeeds_and_pays_as_in_the_published_data(real):
    published = rlpipe.load(real("lerobot/v1_video/xarm_lift_medium"), cameras=[])[:]["next", "reward"]
    scripted, rewards = runpy.run_path(ROOT / "benchmarks/xarm_lift_data.py")["scripted"], []
    with simulator("xarm_lift_medium") as env:
        observation, _ = env.reset(seed=0)
        for _ in range(90):
            observation, reward, terminal, _, info = env.step(scripted(observation["environment_state"]))
            rewards.append(reward)
            assert not terminal
    assert info["is_success"]
    beside_the_cube = [np.median([each for each in some if 1 < each < 1.2]) for some in (rewards, published.flatten())]
    assert beside_the_cube[0] == pytest.approx(beside_the_cube[1], abs=0.02)


def test_a_time_limit_among_the_arguments_holds_for_a_robot_too():
    need("gym_pusht")
    with make_env(EnvSpec("gym_pusht/PushT-v0", {"max_episode_steps": 2}), max_steps=300) as env:
        env.reset(seed=0)
        assert [env.step(np.full(2, 200, np.float32))[3] for _ in range(2)] == [False, True]


def test_pusht_is_the_packages_own_environment():
    with simulator("pusht") as ours, gymnasium.make("gym_pusht/PushT-v0", obs_type="pixels_agent_pos") as theirs:
        ours.reset(seed=3), theirs.reset(seed=3)
        for action in np.random.default_rng(0).uniform(100, 400, (20, 2)).astype(np.float32):
            (observation, reward, *_), (expected, expected_reward, *_) = ours.step(action), theirs.step(action)
            assert reward == expected_reward
        np.testing.assert_allclose(observation["state"], expected["agent_pos"], rtol=1e-6)
        assert np.array_equal(robot_in(ours).render_camera("image", (96, 96)), expected["pixels"])


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("task", "robot", "algo", "frames"),
    [("aloha_sim_transfer_cube_scripted", Aloha, "act_small", 4), ("pusht", PushT, "diffusion_small", 5)],
)
def test_only_the_frames_that_a_plan_uses_are_rendered(real, tmp_path, monkeypatch, task, robot, algo, frames):
    """ACT plans at steps 0, 5, 10 and 15. Diffusion plans at 0, 8 and 16, each time from two frames."""
    need(TASKS[task].env.id.partition("/")[0])
    taken, render_camera = [], robot.render_camera
    monkeypatch.setattr(robot, "render_camera", lambda *arguments: taken.append(1) or render_camera(*arguments))
    if robot is Aloha:
        monkeypatch.setattr("dm_control.mujoco.Physics.render", lambda _, *size, **__: np.zeros((*size, 3), np.uint8))
    options = ("train.steps=0", "eval.episodes=1", "eval.max_steps=20", "eval.video=false", f"out={tmp_path}")
    fit(f"task={task}", f"algo={algo}", f"data.path={real(f'lerobot/v1_video/{task}')}", *options)
    assert len(taken) == frames + 1  # and one before training, to try the renderer
    with rlpipe.make_env(task) as env:
        assert rlpipe.load_policy(tmp_path).act(env.reset(seed=0)[0]).shape == env.action_space.shape
