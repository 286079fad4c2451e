"""Collected rows, other kinds of spaces, and highway-env."""

import av
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

import rlpipe
from helpers import collected, column, fit, learned, metrics, need, read
from rlpipe.envs.collector import Collector
from rlpipe.envs.make import EnvSpec, make_env
from rlpipe.runs.collect import record
from rlpipe.runs.evaluate import evaluate_run

ONLINE = ("train.steps=0", "eval.episodes=1", "eval.video=false")


class Counter(gymnasium.Env):
    """Counts up in one array that it reuses. Action 1 ends the episode."""

    observation_space, action_space = Box(0, 99, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = getattr(self, "count", np.zeros(1, np.float32))
        self.count[:] = 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        return self.count, 10 * self.count[0], action == 1, False, {}


class Spaces(gymnasium.Env):
    """Any spaces, by their place in `SPACES`."""

    def __init__(self, number):
        self.observation_space, self.action_space = SPACES[number]

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observation_space.sample(), 1.0, False, False, {}


FRAME = Box(0, 255, (20, 24, 3), np.uint8)
SPACES = [
    (Discrete(5), Discrete(3, start=-1)),
    (Tuple([Discrete(2), Box(-1, 1, (2,))]), MultiDiscrete([2, 3])),
    (Dict(goal=Box(-1, 1, (2,)), inner=Dict(flag=Discrete(2), height=Box(0, 1, ()))), MultiBinary(2)),
    (Box(-1, 1, (2, 3)), Box(0, 5, (2, 2))),
    (FRAME, Box(-1, 1, (1,))),
    (Dict(pixels=FRAME, joints=Box(-1, 1, (2,))), Box(-1, 1, (1,))),
    (Box(-1, 1, (1,)), Box(-np.inf, np.inf, (1,))),
    (Box(-1, 1, (1,)), Text(3)),
    (Dict(pixels=Box(0, 255, (3, 20, 24), np.uint8)), Box(-1, 1, (1,))),
]
gymnasium.register("Counter-v0", Counter, max_episode_steps=3, disable_env_checker=True)
gymnasium.register("Spaces-v0", Spaces, max_episode_steps=4, disable_env_checker=True)


def test_rows_by_hand_with_the_final_observation_of_every_environment():
    collector = Collector([EnvSpec("Counter-v0")], vectors=["observation"], cameras={}, seed=0, num_envs=2)
    steps = [collector.step(np.array(actions)) for actions in ([0, 0], [0, 1], [0, 0], [0, 0])]
    rows = {key: np.stack([step[key].reshape(2) for step in steps]).T.tolist() for key in steps[0]}
    assert rows["observation"] == rows["step"] == [[0, 1, 2, 0], [0, 1, 0, 1]]
    assert rows["next", "observation"] == [[1, 2, 3, 1], [1, 2, 1, 2]]
    assert rows["next", "reward"] == [[10, 20, 30, 10], [10, 20, 10, 20]]
    assert rows["episode"] == [[0, 0, 0, 3], [1, 1, 2, 2]]
    assert rows["next", "timeout"] == rows["next", "truncated"] == [[0, 0, 1, 0], [0, 0, 0, 0]]
    assert rows["next", "terminal"] == rows["next", "terminated"] == [[0, 0, 0, 0], [0, 1, 0, 0]]
    assert rows["next", "done"] == [[0, 0, 1, 0], [0, 1, 0, 0]]
    assert collector.finished == [(30, 2), (60, 3)]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("number", "algo", "inputs"),
    [
        (0, "dqn", [(5,)]),
        (1, "dqn", [(4,)]),
        (2, "dqn", [(2,), (2,), (1,)]),
        (3, "sac", [(2, 3)]),
        (4, "sac", [(20, 24, 3)]),
        (4, "tdmpc", [(3, 20, 24)]),
        (5, "tdmpc", [(2,), (3, 20, 24)]),
    ],
)
def test_any_usual_space_trains_online_and_reloads(tmp_path, number, algo, inputs):
    fit(
        "env.id=Spaces-v0",
        f"+env.kwargs.number={number}",
        f"algo={algo}",
        "online.steps=10",
        f"out={tmp_path}",
        *ONLINE,
    )
    assert list(rlpipe.load_policy(tmp_path).inputs.values()) == inputs
    assert evaluate_run({"run": tmp_path})["return_mean"] == 4


@pytest.mark.parametrize(("number", "message"), [(6, "no bounds.*action.low"), (7, "needs a Box, or a Discrete")])
def test_other_action_spaces_are_refused_by_name(tmp_path, number, message):
    with pytest.raises(rlpipe.RlpipeError, match=f"Spaces-v0.*{message}"):
        fit("env.id=Spaces-v0", f"+env.kwargs.number={number}", "online.steps=9", f"out={tmp_path}", *ONLINE)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["highway-fast-v0", "merge-v0", "roundabout-v0"])
def test_on_the_road_only_a_crash_is_terminal(name):
    need("highway_env")
    endings = set()
    with make_env(EnvSpec(name)) as env:
        for seed, action in [(seed, action) for seed in range(6) for action in (3, 4)]:  # faster, slower
            env.reset(seed=seed)
            terminal = timeout = False
            while not (terminal or timeout):
                _, _, terminal, timeout, info = env.step(action)
            assert terminal == info["crashed"]
            if len(endings := endings | {terminal}) == 2:
                break
    assert endings == {True, False}


@pytest.mark.heavy
@pytest.mark.pictures
def test_highway_multi_has_a_head_results_and_a_video_for_each_environment(tmp_path):
    need("highway_env")
    names = ["highway-fast-v0", "merge-v0", "roundabout-v0"]
    short = ("train.steps=0", "online.steps=12", "online.max_steps=2", "eval.episodes=1", "eval.max_steps=3")
    results = fit("task=highway-multi", "algo=dqn", *short, f"out={tmp_path}")["eval"]
    assert list(results["envs"]) == names
    rows = collected(tmp_path)
    assert column(rows, "info", "env_index") == (rows["episode"] % 3).tolist()
    for name in names:
        assert metrics(tmp_path)[-1][f"eval/envs/{name}/crash_rate"] == results["envs"][name]["crash_rate"]
        with av.open(next((tmp_path / "videos").glob(f"*-{name}.mp4"))) as container:
            assert next(container.decode(video=0)).to_ndarray(format="rgb24").std() > 5
    assert (
        evaluate_run({"run": tmp_path, "env.id": names[1], "eval.video": False}).items()
        > results["envs"][names[1]].items()
    )
    with pytest.raises(rlpipe.DataError, match="1 for merge-v0"):
        rlpipe.load_policy(tmp_path, "best")(TensorDict(observation=torch.zeros(5, 5)))
    with pytest.raises(rlpipe.RlpipeError, match="no head for highway-v0"):
        evaluate_run({"run": tmp_path, "env.id": "highway-v0", "eval.video": False})


@pytest.mark.heavy
def test_recorded_frames_load_as_the_policy_saw_them(tmp_path):
    options = ("env.id=Spaces-v0", "+env.kwargs.number=8", "algo=tdmpc", "online.steps=10")
    fit(*options, f"out={tmp_path / 'run'}", *ONLINE)
    record({"run": str(tmp_path / "run"), "out": str(tmp_path / "rows.hdf5"), "episodes": 1})
    frames = rlpipe.load(tmp_path / "rows.hdf5")[:]["observation", "images", "pixels"]
    assert (frames.shape, frames.dtype) == ((4, 3, 20, 24), torch.uint8)
    assert frames[0].tolist() == read(tmp_path / "rows.hdf5")["observations/images/pixels"][0].tolist()


class Gains(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(2, 1))

    def forward(self, observation):
        return observation @ self.weight


class Linear(rlpipe.objectives.Objective):
    """Its policy is a plain module, which declares nothing but its keys."""

    in_keys = ("observation", "action")

    def __init__(self, profile, **_):
        super().__init__()
        self.policy = TensorDictModule(Gains(), ["observation"], ["action"])

    def loss(self, batch):
        return (self.policy.module(batch["observation"]) - batch["action"]).square().mean()

    def stages(self):
        return [rlpipe.objectives.Descend(self.loss, self.policy, rlpipe.objectives.Adam(0.01))]


def test_an_algorithm_of_the_users_own_is_recorded_once_its_class_is_named(train, tmp_path, monkeypatch):
    monkeypatch.setattr("helpers.Linear", Linear, raising=False)
    run = train("algo=bc", "algo._target_=helpers.Linear", "env.id=Point-v0", "eval.episodes=0")
    options = {"run": str(run), "out": str(tmp_path / "rows.hdf5"), "episodes": 1}
    with pytest.raises(rlpipe.RlpipeError, match=r"algo\._target_=helpers\.Linear"):
        record(options)
    record(options | {"algo._target_": "helpers.Linear"})
    rows, weight = read(tmp_path / "rows.hdf5"), learned(run)["objective"]["policy.module.weight"].numpy()
    assert weight.all()
    np.testing.assert_allclose(rows["actions"], rows["observations"] @ weight, atol=1e-6)
