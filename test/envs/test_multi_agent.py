import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from tensordict.nn import TensorDictModule

import rlpipe
from helpers import fit, metrics, need, point_data, summary, write
from rlpipe.envs.evaluator import Evaluator
from rlpipe.envs.make import EnvSpec
from rlpipe.envs.multi_agent import AgentMapping
from rlpipe.envs.parallel import Copies
from rlpipe.runs.evaluate import evaluate_run

CPU = torch.device("cpu")


class Relay:
    """Each agent is paid its action. `runner_0` plays steps 0 and 1, `runner_1` joins for 1 to 3, `judge` plays all."""

    possible_agents = ("runner_0", "runner_1", "judge")

    def observation_space(self, agent):
        return Discrete(5)

    def action_space(self, agent):
        return Discrete(3, start=10)

    def reset(self, seed=None):
        self.time, self.agents = 0, ["runner_0", "judge"]
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        self.agents = {1: list(self.possible_agents), 4: []}.get(self.time, ["runner_1", "judge"])
        return dict.fromkeys([*actions, *self.agents], self.time), dict(actions), {}, {}, {}

    def close(self):
        pass


def constant(action):
    return TensorDictModule(lambda seen: torch.full(seen.shape[:1], action), ["observation"], ["action"])


@pytest.fixture
def relay(monkeypatch):
    monkeypatch.setattr("helpers.Relay", Relay, raising=False)

    def evaluate(policy, mapping, batch_size=2, **others):
        spec = AgentMapping("helpers:Relay", {}, None, mapping, others)
        return Evaluator([spec], episodes=3, batch_size=batch_size, seed=0)(policy, CPU)

    return evaluate


def test_each_policy_has_the_returns_of_its_own_agents(relay):
    results = relay(constant(1), {"runner": "main", "judge": "rival"}, rival=constant(2))
    assert {name: (own["return_mean"], own["episodes"]) for name, own in results["policies"].items()} == {
        "main": ((2 * 11 + 3 * 11) / 2, 6),
        "rival": (4 * 12, 3),
    }
    assert (results["return_mean"], results["episodes"]) == (27.5, 3)


def test_an_agent_that_joins_late_starts_its_own_episode(relay):
    calls = []

    def act(seen, is_init):
        calls.append((seen.argmax(1).tolist(), is_init.flatten().tolist()))
        return torch.zeros(len(seen), dtype=torch.int64)

    relay(TensorDictModule(act, ["observation", "is_init"], ["action"]), {"runner": "main"}, batch_size=1)
    assert calls[1:3] == [([1, 1], [False, True]), ([1, 2], [False, False])]


def test_results_do_not_depend_on_the_batch_size(relay):
    first, second = (relay(constant(0), {}, batch_size=size)["policies"] for size in (1, 3))
    assert first == second
    assert (first["main"]["return_mean"], first["random"]["return_std"] > 0) == (20, True)


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"runer": "main"}, "unknown agent 'runer'. Nearest: runner"),
        ({"judge": "best"}, r"unknown policy 'best'.*\+eval.policies.best=FOLDER"),
        ({"first": "random"}, "gives the policy main none of the agents"),
    ],
)
def test_a_wrong_mapping_is_named(relay, mapping, message):
    with pytest.raises(rlpipe.RlpipeError, match=message):
        relay(constant(0), mapping)


@pytest.mark.parametrize("method", ["__init__", "reset", "step"])
def test_a_fault_of_a_pettingzoo_environment_names_it_and_its_arguments(monkeypatch, method):
    faulty = type("Faulty", (Relay,), {"__init__": lambda _, laps: None, method: lambda *_, **__: 1 / 0})
    monkeypatch.setattr("helpers.Relay", faulty, raising=False)
    spec = AgentMapping("helpers:Relay", {"laps": 2}, None, {}, {})
    with pytest.raises(rlpipe.RlpipeError, match=r"'helpers:Relay' with eval.env_kwargs={'laps': 2}.*division by zero"):
        Evaluator([spec], episodes=1, batch_size=1, seed=0)(constant(0), CPU)


def test_copies_pass_pettingzoos_own_test_and_start_apart():
    need("pettingzoo")
    from pettingzoo.test import parallel_api_test

    env = Copies(EnvSpec("CartPole-v1"), 3)
    for number, agent in enumerate(env.possible_agents):
        env.action_space(agent).seed(number)
    parallel_api_test(env, num_cycles=60)
    assert len({tuple(each) for each in env.reset(seed=0)[0].values()}) == 3


def test_copies_that_reset_without_a_seed_follow_from_the_last_one():
    def starts():
        env = Copies(EnvSpec("CartPole-v1"), 2)
        return [tuple(each) for seed in (0, None, None) for each in env.reset(seed=seed)[0].values()]

    assert starts() == starts()
    assert len(set(starts())) == 6


@pytest.mark.heavy
def test_bc_on_rays_logs_stops_once_main_balances(real, tmp_path):
    data = f"data.path={real('rllib/cartpole/large.json')}"
    options = ("device=cpu", "eval.video=false", "eval.episodes=2", "algo.hidden=[64]", "algo.lr=0.003")
    result = rlpipe.fit("task=cartpole-multi-agent", data, f"out={tmp_path}", *options)
    main, random = (summary(tmp_path)["eval"]["policies"][name]["return_mean"] for name in ("main", "random"))
    assert (main >= 450, random < 50, result["steps"] < 5000) == (True, True, True)
    assert result["stopped_by"] == {"eval.policies.main.return_mean": main}
    assert metrics(tmp_path)[-1]["eval/policies/main/return_mean"] == main
    assert rlpipe.fit(f"resume={tmp_path}")["steps"] == result["steps"]
    more = result["steps"] + 1
    assert (
        rlpipe.fit(f"resume={tmp_path}", "stop.metric=null", f"train.steps={more}", "eval.episodes=0")["steps"] == more
    )


def test_the_task_makes_logs_of_its_own(tmp_path):
    result = fit("task=cartpole-multi-agent", "algo=bc", f"out={tmp_path}", "eval.episodes=1", "eval.max_steps=3")
    assert (result["dataset"]["episodes"], result["dataset"]["official"]) == (20, False)
    assert [path.name for path in (tmp_path / "videos").iterdir()] == ["step-000000020.mp4"]


def test_saved_runs_meet_in_one_of_pettingzoos_environments(tmp_path):
    need("pettingzoo")
    for name, move in (("rock", 0), ("paper", 1)):
        data = {"observations": np.eye(4), "actions": [move] * 4, "rewards": np.zeros(4), "terminals": np.ones(4)}
        options = ("algo=bc", "algo.lr=0.1", "action.count=3", "data.holdout=0")
        fit(f"data.path={write(tmp_path / f'{name}.hdf5', data)}", *options, f"out={tmp_path / name}")
    match = {"eval.env": "classic/rps-v2", "eval.env_kwargs.max_cycles": 5, "eval.video": False}
    match |= {"eval.policies.rock": str(tmp_path / "rock"), "eval.mapping.player_1": "rock"}
    results = evaluate_run({"run": str(tmp_path / "paper"), **match})["policies"]
    assert (results["main"]["return_mean"], results["rock"]["return_mean"]) == (5, -5)


def test_a_policy_that_does_not_fit_is_refused_before_training(train, tmp_path):
    with pytest.raises(rlpipe.DataError, match=r"the policy main does not fit the environment CartPole-v1 .*agent_0"):
        train("eval.env=CartPole-v1", "eval.agents=2", "eval.video=false")
    assert not (tmp_path / "run").exists()
    with pytest.raises(rlpipe.RlpipeError, match=r"add eval\.agents=N"):
        train("eval.env=CartPole-v1")


def test_a_run_folder_imports_no_environment_unasked(tmp_path, monkeypatch):
    monkeypatch.setattr("helpers.pair", lambda: Copies(EnvSpec("Point-v0"), 2), raising=False)
    fit("eval.env=helpers:pair", "eval.video=false", f"out={tmp_path}", data=rlpipe.load(point_data()))
    with pytest.raises(rlpipe.RlpipeError, match=r"If you trust it, add eval\.env=helpers:pair"):
        evaluate_run({"run": str(tmp_path)})
