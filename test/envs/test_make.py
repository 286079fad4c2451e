"""Making environments from a user's settings or function, and reporting their faults."""

import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from tensordict.nn import TensorDictModule

import rlpipe
from helpers import Point, need
from rlpipe.envs import guard
from rlpipe.envs.collector import Collector
from rlpipe.envs.evaluator import Evaluator
from rlpipe.envs.make import EnvSpec, check_env, make_env
from rlpipe.envs.observing import offered_by
from rlpipe.envs.policy_runner import PolicyRunner, TimeStep

CPU = torch.device("cpu")
STILL = TensorDictModule(lambda observation: torch.zeros(len(observation), 1), ["observation"], ["action"])


def evaluate(spec, path=None, **options):
    return Evaluator([spec], episodes=2, batch_size=2, seed=0, **options)(STILL, CPU, path)


def collect(spec, **options):
    collector = Collector([spec], vectors=["observation"], cameras={}, seed=0, **options)
    while not collector.finished:
        collector.step(np.zeros((1, 1), np.float32))
    return collector.finished[0]


def point_with(**members):
    return EnvSpec("mine", factory=type("Changed", (Point,), members))


@pytest.mark.parametrize(
    "spec",
    [
        EnvSpec("FrozenLake-v1", {"map_name": "9x9"}),
        EnvSpec("CartPole-v1", {"max_episode_steps": 0}),
        EnvSpec("CartPole-v1", {"colour": "red"}),
        EnvSpec("a:b:c"),
        EnvSpec("mine", factory=lambda: 1 / 0),
        EnvSpec("spaceless", factory=gymnasium.Env),
    ],
)
def test_whatever_an_environment_raises_for_its_settings_names_it(spec):
    with pytest.raises(rlpipe.RlpipeError, match=f"cannot make the environment '{spec.id}'") as caught:
        make_env(spec)
    assert str(caught.value.__cause__) in str(caught.value)


def test_padding_appends_zeros_to_one_vector_and_refuses_other_observations():
    padded, plain = make_env(EnvSpec("CartPole-v1", pad_observation=2)), gymnasium.make("CartPole-v1")
    assert padded.observation_space.shape == (6,)
    assert padded.reset(seed=0)[0].tolist() == [*plain.reset(seed=0)[0].tolist(), 0, 0]
    with pytest.raises(rlpipe.RlpipeError, match="pad_observation needs observations that are one vector, not Dict"):
        make_env(EnvSpec("Blackjack-v1", pad_observation=2, one_hot=False))


def test_a_function_gives_the_results_of_the_id_and_takes_kwargs_and_max_steps():
    spec = EnvSpec("mine", {"name": "Point-v0"}, factory=lambda name: gymnasium.make(name))
    assert (evaluate(spec), collect(spec)) == (evaluate(EnvSpec("Point-v0")), collect(EnvSpec("Point-v0")))
    assert evaluate(spec, max_steps=3)["length_mean"] == collect(spec, max_steps=3)[1] == 3


def test_a_function_may_return_torchrls_wrapper_unless_that_changes_the_steps():
    from torchrl.envs import GymEnv

    assert evaluate(EnvSpec("mine", factory=lambda: GymEnv("Point-v0"))) == evaluate(EnvSpec("Point-v0"))
    with pytest.raises(rlpipe.RlpipeError, match=r"must return a gymnasium\.Env, but it returned a torchrl"):
        make_env(EnvSpec("mine", factory=lambda: GymEnv("Point-v0", frame_skip=2)))


def test_a_function_must_return_a_new_gymnasium_environment():
    shared = Point()
    with pytest.raises(rlpipe.RlpipeError, match="the function mine returned the same environment twice"):
        evaluate(EnvSpec("mine", factory=lambda: gymnasium.Wrapper(shared)))
    with pytest.raises(rlpipe.RlpipeError, match=r"must return a gymnasium\.Env, but it returned a str"):
        make_env(EnvSpec("mine", factory=lambda: "Point-v0"))


def test_a_long_episode_with_no_time_limit_gets_one_warning_and_a_functions_is_cut(monkeypatch, caplog):
    monkeypatch.setattr(guard, "LONG_EPISODE", 7)
    assert evaluate(EnvSpec("Point-v0"))["length_mean"] == evaluate(point_with(), max_steps=20)["length_mean"] == 20
    assert not caplog.text
    assert evaluate(point_with())["length_mean"] == collect(point_with())[1] == 7
    assert caplog.text.count("'mine' has lasted 7 steps. It is cut there. Set a time limit with eval.max_steps") == 1

    monkeypatch.setitem(gymnasium.registry, "Endless-v0", gymnasium.envs.registration.EnvSpec("Endless-v0", Point))
    (env := make_env(EnvSpec("Endless-v0"))).reset(seed=0)
    assert not any(env.step(np.zeros(1, np.float32))[3] for _ in range(8))
    assert "'Endless-v0' has lasted 7 steps. It may never end" in caplog.text


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ({"render_mode": "rgb_array", "render": lambda _: np.zeros((8, 8, 3), np.uint8)}, None),
        ({"metadata": {"render_modes": ["rgb_array"]}}, 'with render_mode="rgb_array"'),
        ({"render": lambda _: "text"}, "gives no uint8 frames"),
        ({"render": lambda _: 1 / 0}, "'mine' cannot render: ZeroDivisionError"),
    ],
)
def test_a_function_gives_a_video_or_one_line_that_says_why_not(tmp_path, caplog, members, reason):
    evaluate(point_with(**members), tmp_path / "video.mp4", max_steps=2, video=True)
    assert (tmp_path / "video.mp4").exists() == (reason is None)
    assert [reason in line for line in caplog.messages] == [True] * bool(reason)


@pytest.mark.parametrize("use", [evaluate, collect, lambda spec: check_env(make_env(spec), spec)])
@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (
            EnvSpec("Pendulum-v1", {"g": "abc"}),
            "'Pendulum-v1' with env.kwargs={'g': 'abc'} failed in step 0.*TypeError",
        ),
        (point_with(reset=lambda _, **__: 1 / 0), "'mine' failed in reset: ZeroDivisionError"),
        (point_with(step=lambda env, _: (env.observe(), 0, False, {})), "'mine' failed in step 0.*not enough values"),
        (point_with(step=lambda env, _: (env.observe(), np.nan, True, False, {})), "'mine' gave a NaN or infinite rew"),
        (point_with(observe=lambda _: np.array([0, np.inf])), r"mine gave a NaN or infinite observation: \[ *0. +inf"),
        (point_with(observe=lambda _: "text"), "mine gave an observation outside Box"),
    ],
)
def test_a_fault_of_a_running_environment_names_it_and_the_cause(use, spec, message):
    with pytest.raises(rlpipe.RlpipeError, match=message):
        use(spec)


def test_a_non_finite_action_is_blamed_on_the_policy():
    (env := make_env(EnvSpec("Pendulum-v1"))).reset(seed=0)
    with pytest.raises(rlpipe.RlpipeError, match="the policy gave a NaN or infinite action in step 0"):
        env.step(np.full(1, np.nan))


def test_the_check_repeats_an_allowed_action_and_leaves_random_states_alone():
    taken = []

    def step(env, action):
        taken.append(action.tolist())
        return env.observe(), 0, False, False, {}

    for _ in range(2):
        env = make_env(spec := point_with(step=step))
        before = env.action_space.np_random.bit_generator.state
        check_env(env, spec)
        assert env.action_space.np_random.bit_generator.state == before
    masked = Point()
    masked.action_space, masked.step = Discrete(9), lambda action: step(masked, action)
    masked.reset, masked.position = lambda **_: (masked.observe(), {"action_mask": np.eye(9)[2]}), 0
    check_env(masked, spec)
    assert taken == [taken[0], taken[0], 2]
    with pytest.raises(rlpipe.RlpipeError, match=r"mine declares observation in Box.*, but gave the shape \(3,\)"):
        check_env(make_env(spec := point_with(observe=lambda _: np.zeros(3))), spec)


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2, 0)], ids=["channels first", "channels last"])
@pytest.mark.parametrize(("path", "camera"), [((), "image"), (("pixels",), "pixels"), (("images", "top"), "top")])
def test_a_policy_gets_uint8_frames_with_channels_first(axes, path, camera):
    frame, key = np.arange(60, dtype=np.uint8).reshape(3, 4, 5), ("observation", "images", camera)
    observation = frame.transpose(axes)
    space = Box(0, 255, observation.shape, np.uint8)
    for name in reversed(path):
        observation, space = {name: observation}, Dict({name: space})
    env = make_env(spec := point_with(observation_space=space, observe=lambda _: observation))
    check_env(env, spec)
    assert offered_by(env)[key].shape == (4, 5, 3)

    collector = Collector([spec], vectors=[], cameras={camera: ((4, 5), (4, 5))}, seed=0)
    row = collector.step(np.zeros((1, 1), np.float32))
    policy = TensorDictModule(lambda frames: frames, [key], ["action"])
    evaluated = PolicyRunner(policy, CPU, "mine", 1).act({0: TimeStep(env, observation, {})})
    for found in (collector.inputs()[key].numpy(), row[key], row["next", *key], evaluated):
        np.testing.assert_array_equal(found, frame[None], strict=True)


@pytest.mark.heavy
def test_fetch_works_beside_a_broken_mujoco_py_and_prints_no_notice(tmp_path):
    need("gymnasium_robotics")
    (tmp_path / "mujoco_py.py").write_text("raise Exception('You appear to be missing MuJoCo')")
    program = "from rlpipe.envs.make import *; print(make_env(EnvSpec('FetchReach-v4', {})).action_space.shape)"
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("(4,)\n", "")
