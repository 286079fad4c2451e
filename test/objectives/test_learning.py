"""On the point task a random policy gets about -13, standing still -10, and the best policy about -1."""

import functools

import numpy as np
import pytest

import rlpipe
from helpers import fit, point_env, roll_out, summary
from rlpipe.runs.evaluate import evaluate_run

pytestmark = pytest.mark.heavy

RUN = ("eval.episodes=30", "eval.video=false", "train.batch_size=128", "algo.hidden=[32,32]")


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("sac", "algo.actor_lr=3e-3 algo.critic_lr=3e-3 algo.tau=0.05 algo.temperature=0.05 algo.layer_norm=true"),
        ("dqn", "algo.lr=3e-3 algo.target_every=20 algo.epsilon_steps=300 replay.prioritized=true"),
        pytest.param(
            "td3_bc", "algo.actor_lr=3e-3 algo.critic_lr=3e-3 algo.tau=0.05 online.warmup=300", marks=pytest.mark.slow
        ),
    ],
)
def test_online_rl_finds_a_good_policy_with_no_data(tmp_path, algo, settings):
    online = (f"env.id={point_env(algo)}", "train.steps=0", "online.steps=700", "algo.discount=0.8")
    assert fit(f"algo={algo}", *online, *RUN, *settings.split(), f"out={tmp_path}")["eval"]["return_mean"] > -4


@functools.cache
def mixed_data():
    """A quarter of the episodes head for 0, and the others away from it. Their actions average to standing still."""
    good = roll_out("Point-v0", lambda state, _: np.clip(-10 * state[:1], -1.5, 1.5), 20)
    bad = roll_out("Point-v0", lambda state, _: 0.5 * np.sign(state[:1]), 60)
    return {name: np.concatenate([bad[name], good[name]]) for name in good}


def test_bc_on_the_best_episodes_beats_bc_on_all(tmp_path):
    def score(algo):
        options = ("env.id=Point-v0", "train.steps=300", "algo.lr=3e-3", f"out={tmp_path / algo}")
        return fit(f"algo={algo}", *options, *RUN, data=rlpipe.load(mixed_data()))["eval"]["return_mean"]

    assert score("bc_best") > -4 > -7 > score("bc")


def test_dt_earns_about_what_it_is_asked_for(tmp_path):
    def hovering(goal):
        return roll_out("Point-v0", lambda state, rng: np.clip(5 * (goal - state[:1]) + rng.normal(), -2, 2), 50)

    near, far = hovering(0), hovering(1)  # returns of about -2 and -17
    data = rlpipe.load({name: np.concatenate([near[name], far[name]]) for name in near})
    options = ("algo=dt", "env.id=Point-v0", "train.steps=500", "algo.lr=5e-3", "algo.dropout=0", f"out={tmp_path}")
    result = fit(*options, *RUN[:2], "train.schedule=cosine", "algo.target_return=-3", data=data)
    assert result["eval"]["return_mean"] > -4
    assert -20 < evaluate_run({"run": tmp_path, "algo.target_return": -17})["return_mean"] < -14


def test_tdmpc_learns_a_model_that_plans_and_a_policy_that_acts_alone(train):
    model = ("algo.width=32", "algo.latent_size=8", "algo.lr=3e-3", "algo.tau=0.1", "algo.samples=64", "algo.elites=8")
    folder = train("algo=tdmpc_small", "env.id=Point-v0", "train.steps=400", *RUN[:3], *model)
    assert summary(folder)["eval"]["return_mean"] > -4
    assert evaluate_run({"run": folder, "algo.plan": False})["return_mean"] > -6


@pytest.mark.parametrize(
    ("env", "expert"),
    [
        ("Point-v0", lambda observation, _: np.clip(-10 * observation[:1], -2, 2)),
        ("PointDiscrete-v0", lambda observation, _: int(observation[0] < 0)),
    ],
)
def test_bc_matches_an_expert(tmp_path, env, expert):
    data = roll_out(env, expert, 50)
    result = fit(
        "algo=bc", f"env.id={env}", "train.steps=400", "algo.lr=3e-3", f"out={tmp_path}", *RUN, data=rlpipe.load(data)
    )
    assert result["eval"]["return_mean"] > data["rewards"].sum() / 50 - 0.7
