"""SAC, DQN and TD-MPC against numbers worked out by hand, and against PyTorch's distributions."""

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import rlpipe
from helpers import arrays, learned, point_data, tiny
from rlpipe.config.compose import compose
from rlpipe.networks.actors import SquashedActor
from rlpipe.networks.vision import shift
from rlpipe.runs.objective import build_objective

UNIT = {"observation_mean": torch.zeros(1), "observation_std": torch.zeros(1)}
BOUNDS = {"action_low": -torch.ones(1), "action_high": torch.ones(1)}


def build(algo, fields, **changes):
    return build_objective(compose(["task=custom", f"algo={algo}"]).algo | changes, rlpipe.Profile(**UNIT, **fields))


def set_layer(layer, weight, bias):
    layer.weight.data[:], layer.bias.data[:] = torch.tensor(weight), torch.tensor(bias)


def test_squashed_densities_are_pytorchs_and_stay_finite_at_the_bounds():
    actor = SquashedActor(inputs=1, hidden=[], outputs=2)
    set_layer(actor.net.head, 0, [0.3, -1, 0, 0])
    action, log_density = actor.sample(torch.zeros(500, 1))
    oracle = TransformedDistribution(Normal(torch.tensor([0.3, -1]), torch.tensor(-1.5).exp()), TanhTransform())
    torch.testing.assert_close(log_density[:, 0], oracle.log_prob(action).sum(-1), atol=1e-3, rtol=0)
    set_layer(actor.net.head, 0, [50, -50, 9, 9])
    assert actor.sample(torch.zeros(9, 1))[1].isfinite().all()


def test_sac_by_hand():
    """pi = 0.5 with log density -2, Q = s + a and s + a + 1, target Q = 2s + a and 5."""
    sac = build("sac", BOUNDS, hidden=[], discount=0.5, temperature=0.25)
    sac.actor.sample = lambda state: (torch.full_like(state, 0.5), torch.full_like(state, -2))
    set_layer(sac.critic.net.head, 1, [[[0]], [[1]]])
    set_layer(sac.critic_target.net.head, [[[2], [1]], [[0], [0]]], [[[0]], [[5]]])
    data = arrays([1, 2], timeouts=[0], terminals=[1], successors=[3, 9])  # actions 0 and -1, rewards 1 and 2
    batch = rlpipe.load(data)[:].set("priority_weight", torch.tensor([1, 0.5]))
    outputs = sac(batch)
    # The targets are 1 + 0.5 * (5 + 0.25 * 2) = 3.75 at the timeout, and 2 at the terminal.
    assert outputs["loss_critic"].item() == pytest.approx((2.75**2 + 1.75**2 + 0.5 * (1**2 + 0**2)) / 2)
    assert outputs["priority"].tolist() == [2.25, 0.5]
    assert outputs["loss_actor"].item() == pytest.approx(0.25 * -2 - (1.5 + 2.5) / 2)
    assert outputs["loss_temperature"].item() == pytest.approx(0.25 * (2 + 1))


def dqn_targets(data, **changes):
    """Q = (-s, -2s), so that the online network picks action 0. The target network has (s, 10s)."""
    dqn = build("dqn", {"action_count": 2}, hidden=[], head_hidden=[], dueling=False, discount=0.5, **changes)
    set_layer(dqn.critic.head.head, [-1, -2], 0)
    set_layer(dqn.critic_target.head.head, [1, 10], 0)
    rows = rlpipe.load(data | {"actions": 0 * data["rewards"].astype(int)}, windows=dqn.windows)[:]
    errors = dqn(rows.set("priority_weight", torch.ones(len(rows))))["priority"]
    return (errors - torch.tensor(data["observations"][:, 0])).tolist()


def test_dqns_returns_stop_at_a_terminal_and_bootstrap_at_a_timeout():
    data = arrays([1, 2, 3, 4, 20, 21], timeouts=[3], terminals=[5], successors=[2, 3, 4, 8, 21, 99])
    three_steps = [1 + 2 / 2 + 3 / 4 + 4 / 8, 2 + 3 / 2 + 4 / 4 + 8 / 8, 3 + 4 / 2 + 8 / 4, 4 + 8 / 2, 5 + 6 / 2, 6]
    assert dqn_targets(data, n_step=3) == three_steps
    assert dqn_targets(data, n_step=1, double=False) == [1 + 10, 2 + 15, 3 + 20, 4 + 40, 5 + 105, 6]


def test_dqn_bootstraps_from_the_last_recorded_observation():
    assert dqn_targets(arrays([1, 2, 4], timeouts=[2]), n_step=3)[:2] == [1 + 2 / 2 + 4 / 4, 2 + 4 / 2]


def test_dueling_heads_by_hand_and_each_row_reaches_its_own():
    network = build("dqn", {"action_count": 2, "envs": ["a", "b", "c"]}, hidden=[], head_hidden=[]).critic
    set_layer(network.head.head, [[[10, 1, 3]], [[20, 0, 0]], [[30, 4, 0]]], 0)
    assert network.values(torch.tensor([[1.0], [2.0]]), torch.tensor([2, 0])).tolist() == [[32, 28], [18, 22]]


def test_dqns_target_network_is_copied_on_schedule(train):
    def copied(steps):
        state = learned(train("algo=dqn", f"train.steps={steps}", "algo.target_every=3", name=str(steps)))["objective"]
        return torch.equal(state["critic.head.head.weight"], state["critic_target.head.head.weight"])

    assert [copied(steps) for steps in (2, 3, 4)] == [False, True, False]


def test_tdmpcs_losses_by_hand():
    """With constant networks: latents 0.5, rewards 0, Q = 0, target Q = 3, V = 2 and pi = 0."""
    tdmpc = build("tdmpc", BOUNDS, **tiny("tdmpc"), horizon=3, discount=0.5, beta=1)
    for parameter in tdmpc.parameters():
        parameter.data.zero_()
    tdmpc.critic_target.last.bias.data[:], tdmpc.value.last.bias.data[:] = 3, 2
    tdmpc.model.dynamics[-2].bias.data[:] = 99  # predicts latents of 1
    data = arrays([0, 1, 7], terminals=[1], successors=[1, 2, 8])  # actions 0 and -1, rewards 1 and 2, then the end
    outputs = tdmpc(rlpipe.load(data, windows=tdmpc.windows)[:1].set("priority_weight", torch.ones(1)))
    expected = {
        "loss_consistency": 20 * (0.25 + 0.25 / 2),
        "loss_reward": 0.5 * (1 + 4 / 2),
        "loss_critic": 0.1 * 2 * ((1 + 0.5 * 2) ** 2 + 2**2 / 2),
        "loss_value": 0.1 * 0.9 * (1 + 1 / 2),
        "loss_actor": 0.5 * torch.e * (0 + 1 / 2) / 3,
        "priority": 2 * (2 + 2 / 2),
    }
    assert {name: outputs[name].item() for name in expected} == pytest.approx(expected)


class Critics(nn.Module):
    """They agree on 0, but the less the larger an action is."""

    def forward(self, latent, action):
        return torch.stack([action + 1, -action - 1]) * 0.4 / 2**0.5


@pytest.mark.parametrize(("uncertainty", "prior", "best"), [(0, 0, 0.5), (1, 0, 0.3), (0, 1, 0.25)])
def test_planning_finds_the_best_action_less_the_penalty_in_the_environments_units(uncertainty, prior, best):
    bounds = {"action_low": torch.tensor([0.0]), "action_high": torch.tensor([10.0])}
    search = {"horizon": 1, "discount": 0, "temperature": 100, "uncertainty": uncertainty, "prior": prior}
    policy = build("tdmpc", bounds, width=8, **search).policy
    policy.module.actor.reward = lambda latent, action: -(action - 0.5).square()
    policy.module.actor.critic = Critics()
    policy.module.actor.forward = lambda latent: torch.zeros(len(latent), 1)
    assert policy(torch.zeros(4, 1))[:, 0].tolist() == pytest.approx([5 + 5 * best] * 4, abs=0.2)


def test_a_plan_starts_from_the_last_one_unless_its_environment_was_reset():
    policy = rlpipe.make_objective("tdmpc", rlpipe.load(point_data()), **tiny("tdmpc")).policy

    def plans(is_init):
        torch.manual_seed(0)
        policy(TensorDict(observation=torch.zeros(2, 2), is_init=torch.tensor(is_init), batch_size=[2]))
        return policy.memory

    first, second = plans([[True], [True]]), plans([[False], [True]])
    assert not torch.equal(first[:, 0], second[:, 0])
    assert torch.equal(first[:, 1], second[:, 1])


def test_a_shift_is_a_crop_of_the_frame_padded_with_its_edges():
    frame = torch.rand(1, 3, 5, 6)
    padded = nn.functional.pad(frame, [1] * 4, mode="replicate")[0]
    crops = {tuple(padded[:, y : y + 5, x : x + 6].flatten().tolist()) for y in range(3) for x in range(3)}
    assert {tuple(each.flatten().tolist()) for each in shift(frame.expand(200, -1, -1, -1), 1)} == crops
