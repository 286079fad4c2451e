import math

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import GymEnv

import rlpipe
from helpers import fit, roll_out, write
from rlpipe.networks.actors import DeterministicActor


def make_policy(actor, low=(-2.0,), high=(2.0,)):
    profile = rlpipe.Profile(
        observation_mean=torch.tensor([1.0, 5.0]),
        observation_std=torch.tensor([1.999, 0.0]),
        action_low=torch.tensor(low),
        action_high=torch.tensor(high),
    )
    return rlpipe.Policy(profile, actor)


def test_actions_are_scaled_to_the_bounds_once():
    actor = DeterministicActor(inputs=2, hidden=[], outputs=1)
    nn.init.zeros_(actor.net.head.weight)
    nn.init.constant_(actor.net.head.bias, math.atanh(0.25))
    policy = make_policy(actor)
    assert isinstance(policy, TensorDictModule)
    assert policy(TensorDict(observation=torch.zeros(2)))["action"].item() == pytest.approx(0.5)
    assert policy.to_unit(torch.tensor([[0.5]])).item() == 0.25


def test_constant_columns_stay_finite_when_they_move():
    policy = make_policy(nn.Tanh(), low=(0.0, 7.0), high=(10.0, 7.0))
    assert policy.normalize(torch.tensor([5.0, 105.0])).tolist() == pytest.approx([2, 100])
    assert policy.to_unit(torch.tensor([10.0, 7.0])).tolist() == [1, 0]
    assert policy(torch.tensor([1.0, 105.0], dtype=torch.float64)).tolist() == [5, 7]


def test_other_input_is_refused_by_name():
    policy = make_policy(nn.Identity())
    with pytest.raises(rlpipe.DataError, match=r"'observation'.*\(2,\).*\(4, 3\)"):
        policy(TensorDict(observation=torch.zeros(4, 3)))
    with pytest.raises(rlpipe.DataError, match=r"'observation'.*state"):
        policy(TensorDict(state=torch.zeros(2)))


@pytest.mark.heavy
def test_actions_far_from_zero_are_learned_without_an_environment_and_outlive_the_data(tmp_path):
    rng = np.random.default_rng(0)
    actions = np.r_[0, 100, rng.normal(70, 1, 498)]
    data = {
        "observations": rng.normal(500, 50, (500, 3)),
        "actions": actions,
        "rewards": actions,
        "terminals": np.ones(500),
    }
    path = write(tmp_path / "data.hdf5", data)
    fit("algo=bc", f"data.path={path}", "train.steps=300", "algo.lr=3e-3", f"out={tmp_path / 'run'}")
    path.unlink()
    predicted = rlpipe.load_policy(tmp_path / "run")(torch.tensor(data["observations"])).numpy()
    assert predicted.shape == (500, 1)
    assert np.abs(predicted - 70).mean() < 2


@pytest.mark.heavy
def test_a_loaded_policy_steps_in_a_torchrl_environment(tmp_path):
    data = roll_out("Pendulum-v1", lambda _, rng: rng.uniform(-1, 1, 1).astype(np.float32), 1)
    fit("env.id=Pendulum-v1", "eval.episodes=0", f"out={tmp_path}", data=rlpipe.load(data))
    before = torch.get_rng_state()
    policy = rlpipe.load_policy(tmp_path)
    assert torch.equal(torch.get_rng_state(), before)
    assert (policy.inputs, policy.fps) == ({"observation": (3,)}, 30)
    assert policy.to_unit(torch.tensor([1.0])).item() == 0.5  # the environment's bounds, not the data's
    assert GymEnv("Pendulum-v1").rollout(5, policy)["action"].shape == (5, 1)
