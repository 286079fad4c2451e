"""Offline RL must join pieces of episodes into a path that the data never shows, and imitation cannot.

A point starts at 0, with a pit at -0.5 and a goal at 1. A step moves it by up to 0.25, and each step to the right
costs a little. The recorded episodes start anywhere, last two steps and mostly go left. So the goal's reward reaches
the start only through the critics' bootstrap, and both the recorded actions and their own rewards point to the pit.
"""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import rlpipe
from helpers import fit, roll_out, slow_but
from rlpipe.objectives import losses

pytestmark = pytest.mark.heavy

PIT, GOAL, STRIDE = -0.5, 1.0, 0.25


class Corridor(gymnasium.Env):
    observation_space = Box(-1, 1.5, (1,))

    def __init__(self, discrete, starts):
        self.discrete, self.starts = discrete, starts
        self.action_space = Discrete(2) if discrete else Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(*self.starts)
        return np.array([self.position], np.float32), {}

    def step(self, action):
        push = 2 * int(action) - 1 if self.discrete else float(action[0])
        self.position += STRIDE * push
        reward = float(self.position >= GOAL) - 0.02 * push
        return np.array([self.position], np.float32), reward, not PIT < self.position < GOAL, False, {}


for kind, discrete in {"": False, "Discrete": True}.items():
    for name, steps, starts in [("Corridor", 12, (-0.05, 0.05)), ("CorridorPieces", 2, (PIT, GOAL))]:
        arguments = {"discrete": discrete, "starts": starts}
        gymnasium.register(f"{name}{kind}-v0", Corridor, max_episode_steps=steps, kwargs=arguments)


@functools.cache
def pieces(kind):
    def mostly_left(_, rng):
        right = rng.random() < 0.4
        return int(right) if kind else np.array([rng.uniform(0, 1) * (1 if right else -1)], np.float32)

    return roll_out(f"CorridorPieces{kind}-v0", mostly_left, 600)


FAST = "algo.actor_lr=3e-3 algo.critic_lr=3e-3 algo.tau=0.2"
SETTINGS = {
    "iql": f"{FAST} algo.value_lr=3e-3 algo.expectile=0.9 algo.beta=30",
    "td3_bc": f"{FAST} algo.alpha=10",
    "rebrac": FAST,
    "awac": f"{FAST} algo.temperature=0.03",
    "cql": f"{FAST} algo.alpha=0.01 algo.temperature=0.01",
    "fql": "algo.lr=5e-3 algo.tau=0.2 algo.alpha=0.03 algo.chunk=1",
    "discrete_iql": f"{FAST} algo.value_lr=3e-3 algo.expectile=0.9",
    "discrete_cql": "algo.lr=1e-2 algo.tau=0.2 algo.alpha=0.02",
    "dqn": "algo.lr=1e-2 algo.target_every=10 algo.n_step=1",
}


def mean_return(folder, algo, kind, *settings):
    """Reaching the goal pays about 0.9, and anything else less than 0.1."""
    run = ("train.steps=250", "train.batch_size=128", "algo.hidden=[32,32]", "eval.video=false", f"out={folder}")
    result = fit(f"algo={algo}", f"env.id=Corridor{kind}-v0", *run, *settings, data=rlpipe.load(pieces(kind)))
    return result["eval"]["return_mean"]


def offline_rl(folder, algo, *more):
    kind = "Discrete" * algo.startswith(("discrete", "dqn"))
    return mean_return(folder, algo, kind, "algo.discount=0.8", *SETTINGS[algo].split(), *more)


@pytest.mark.parametrize("algo", SETTINGS)
def test_offline_rl_reaches_the_goal(tmp_path, algo):
    assert offline_rl(tmp_path, algo) > 0.8


@pytest.mark.parametrize("kind", ["", "Discrete"])
def test_imitation_does_not(tmp_path, kind):
    assert mean_return(tmp_path, "bc", kind, "algo.lr=3e-3") < 0.1


@pytest.mark.parametrize("algo", slow_but(["iql"], SETTINGS))
def test_nor_does_a_critic_whose_target_lacks_the_next_value(tmp_path, monkeypatch, algo):
    monkeypatch.setattr(losses, "td_target", lambda reward, *_: reward)
    assert offline_rl(tmp_path, algo) < 0.1


class WithGoal(gymnasium.Wrapper):
    def reset(self, **options):
        return self.env.reset(**options)[0], {"goal": [GOAL + STRIDE / 2]}


@pytest.mark.parametrize("algo", ["gciql", "hiql"])
def test_goal_conditioned_rl_reaches_a_goal_further_than_any_episode_goes(tmp_path, algo):
    own = {
        "gciql": ["algo.alpha=0.003", "algo.lr=0.01", "algo.tau=0.5", "train.steps=400"],
        "hiql": ["algo.subgoal_steps=1"],
    }[algo]
    settings = ("algo.lr=3e-3", "algo.tau=0.2", "algo.discount=0.8", "algo.actor_random_goals=0.5", *own)
    run = ("train.steps=300", "train.batch_size=128", "algo.hidden=[32,32]", "eval.video=false", f"out={tmp_path}")
    result = fit(f"algo={algo}", *run, *settings, data=pieces(""), env=lambda: WithGoal(gymnasium.make("Corridor-v0")))
    assert result["eval"]["return_mean"] > 0.8
