"""On the point task a random policy gets about -13, standing still -10, and the best policy about -1."""

import numpy as np
import pytest

import rlpipe
from helpers import fit, roll_out, summary

RUN = ("eval.episodes=30", "eval.video=false", "train.batch_size=128", "algo.hidden=[32,32]")


@pytest.mark.parametrize("algo", ["iql", "td3_bc"])
def test_offline_rl_finds_a_good_policy_in_random_data(train, algo):
    fast = ("algo.actor_lr=3e-3", "algo.critic_lr=3e-3", "algo.tau=0.05", "algo.discount=0.8")
    folder = train(f"algo={algo}", "env.id=Point-v0", "train.steps=600", *RUN, *fast)
    assert summary(folder)["eval"]["return_mean"] > -4


def test_imitating_that_data_does_not(train):
    folder = train("algo=bc", "env.id=Point-v0", "train.steps=600", "algo.lr=3e-3", *RUN)
    assert summary(folder)["eval"]["return_mean"] < -7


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
