"""Each loss against numbers worked out by hand, and against TorchRL's."""

import math
from unittest import mock

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import nn
from torchrl.modules import IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import BCLoss, IQLLoss, TD3BCLoss

import rlpipe
from helpers import arrays, point_data
from rlpipe.config.compose import compose
from rlpipe.runs.objective import build_objective

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")

# With these, normalising and scaling change nothing.
UNIT = {"observation_mean": torch.zeros(1), "observation_std": torch.full((1,), 0.999)}
CONTINUOUS = rlpipe.Profile(**UNIT, action_low=-torch.ones(1), action_high=torch.ones(1), return_span=500)
# A timeout, which bootstraps, and a terminal, which does not.
BATCH = TensorDict(
    {
        "observation": torch.tensor([[1.0], [2.0]]),
        "action": torch.tensor([[1.0], [-1.0]]),
        ("next", "observation"): torch.tensor([[3.0], [9.0]]),
        ("next", "reward"): torch.tensor([[1.0], [2.0]]),
        ("next", "terminal"): torch.tensor([[False], [True]]),
        ("next", "done"): torch.tensor([[True], [True]]),
    },
    [2],
)


def linear(algo, profile=CONTINUOUS, **changes):
    """An objective with no hidden layers: pi = 0.5, Q = s + a and s + a + 1, target Q = 2s + a and 5, V = s."""
    objective = build_objective(compose(["task=custom", f"algo={algo}"]).algo | {"hidden": []} | changes, profile)
    values = {
        "actor.net.head.weight": 0,
        "actor.net.head.bias": math.atanh(0.5),
        "actor_target.net.head.weight": 0,
        "actor_target.net.head.bias": math.atanh(-0.5),
        "critic.net.head.weight": 1,
        "critic.net.head.bias": [[[0]], [[1]]],
        "critic_target.net.head.weight": [[[2], [1]], [[0], [0]]],
        "critic_target.net.head.bias": [[[0]], [[5]]],
        "value.head.weight": 1,
        "value.head.bias": 0,
    }
    for name, parameter in objective.named_parameters():
        if name in values:
            parameter.data[:] = torch.tensor(values[name])
    return objective


def losses(objective, batch=BATCH):
    return {name: value.item() for name, value in objective(batch).items() if name.startswith("loss")}


def test_bc_by_hand():
    assert losses(linear("bc")) == pytest.approx({"loss_actor": (0.5**2 + 1.5**2) / 2})


def test_discrete_bc_by_hand():
    objective = linear("bc", rlpipe.Profile(**UNIT, action_count=2))
    objective.actor.net.head.bias.data[:] = torch.tensor([0, math.log(3)])
    batch = BATCH.clone().set("action", torch.tensor([0, 1]))
    assert losses(objective, batch) == pytest.approx({"loss_actor": -(math.log(0.25) + math.log(0.75)) / 2})
    assert objective.policy(batch)["action"].tolist() == [1, 1]


def test_iql_by_hand():
    objective = linear("iql", discount=0.5)
    objective.value.head.bias.data[:] = 1.5  # V = 2.5, 3.5 against target Q = 3, 3; V(s') = 4.5
    normaliser = math.log(2 * math.pi) / 2
    assert losses(objective) == pytest.approx(
        {
            "loss_value": (0.7 * 0.5**2 + 0.3 * 0.5**2) / 2,
            # Targets 1 + 0.5 * 4.5 and 2; Q = 2, 1 and 3, 2.
            "loss_critic": (1.25**2 + 1**2 + 0.25**2 + 0**2) / 4,
            "loss_actor": (math.exp(1.5) * (0.125 + normaliser) + math.exp(-1.5) * (1.125 + normaliser)) / 2,
        }
    )


def test_iql_variants_by_hand():
    found = losses(linear("iql", discount=0.5, deterministic=True, return_span=1000, reward_shift=-1))
    # Advantages 2 and 1, so the first weight is capped. Rewards become 1 and 3, and targets 2.5 and 3.
    assert found["loss_actor"] == pytest.approx((100 * 0.25 + math.exp(3) * 2.25) / 2)
    assert found["loss_critic"] == pytest.approx((0.5**2 + 2**2 + 0.5**2 + 1**2) / 4)


def test_td3_bc_by_hand():
    assert losses(linear("td3_bc", discount=0.5, policy_noise=0)) == pytest.approx(
        {
            # Targets 1 + 0.5 * min(5.5, 5) and 2; Q = 2, 1 and 3, 2.
            "loss_critic": (1.5**2 + 1**2) / 2 + (0.5**2 + 0**2) / 2,
            "loss_actor": -2.5 + (0.5**2 + 1.5**2) / 2,
        }
    )


@pytest.mark.parametrize(("noise_clip", "actions"), [(0.25, {-0.75, -0.25}), (0.75, {-1, 0.25})])
def test_td3_bc_clips_the_noise_and_then_the_action(noise_clip, actions):
    objective, seen = linear("td3_bc", policy_noise=1e6, noise_clip=noise_clip), []
    objective.critic_target.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[1].flatten().tolist()))
    objective(BATCH.repeat(20))
    assert {round(action, 5) for action in seen} == actions


def test_awac_by_hand():
    objective = linear("awac", discount=0.5, temperature=0.5, max_weight=2)
    objective.actor.net.head.bias.data[:] = 0.5  # this mean is not squashed
    with mock.patch("torch.randn", lambda shape, **_: torch.tensor([[0.25], [3.0]])):  # samples 0.75 and, clipped, 1
        found = losses(objective, BATCH.clone().set(("next", "observation"), torch.tensor([[1.0], [9.0]])))
    normaliser = math.log(2 * math.pi) / 2
    assert found == pytest.approx(
        {
            # Targets 1 + 0.5 * min(2.75, 5) and 2; Q = 2, 1 and 3, 2.
            "loss_critic": (0.375**2 + 1**2) / 2 + (0.625**2 + 0**2) / 2,
            # Advantages 0.25 and -2.
            "loss_actor": (math.exp(0.5) * (0.125 + normaliser) + math.exp(-4) * (1.125 + normaliser)) / 2,
        }
    )


@pytest.mark.parametrize(("has_next_action", "target"), [(True, 2 + 0.5 * (5 - 2 * 1.0**2)), (False, 2 + 0.5 * 5)])
def test_rebrac_by_hand(has_next_action, target):
    objective = linear("rebrac", discount=0.5, policy_noise=0, actor_beta=0.1, critic_beta=2, reward_scale=2)
    batch = BATCH.clone().set("action", torch.tensor([[[1.0], [0.5]], [[-1.0], [-1.0]]]))
    batch["mask", "action"] = torch.tensor([[True, has_next_action], [True, False]])
    assert losses(objective, batch) == pytest.approx(
        {
            # The target actor gives -0.5 where 0.5 was recorded. The terminal's target is 4; Q = 2, 1 and 3, 2.
            "loss_critic": ((target - 2) ** 2 + 3**2) / 2 + ((target - 3) ** 2 + 2**2) / 2,
            "loss_actor": 0.1 * (0.5**2 + 1.5**2) / 2 - 1,
        }
    )


def test_rebrac_leaves_observations_raw_and_normalises_after_each_relu():
    objective = rlpipe.make_objective("rebrac", rlpipe.load(point_data()), hidden=[8])
    state, net = torch.randn(5, 2), objective.critic.net
    assert torch.equal(objective.policy.normalize(state), state)
    inner = (torch.cat([state, torch.ones(5, 1)], 1) @ net.hidden[0].weight + net.hidden[0].bias).relu()
    expected = nn.functional.layer_norm(inner, (8,)) @ net.head.weight + net.head.bias
    torch.testing.assert_close(objective.critic(state, torch.ones(5, 1)), expected)


def test_iqls_actor_drops_units_only_in_training_and_keeps_their_mean():
    objective = rlpipe.make_objective("iql", rlpipe.load(point_data()), hidden=[1], actor_dropout=0.25)
    net, states = objective.actor.net, torch.zeros(4000, 2)
    with torch.no_grad():
        net.hidden[0].bias.fill_(3), net.head.weight.fill_(1), net.head.bias.zero_()
    assert net(states).unique().tolist() == [0, 4]
    assert net(states).mean().item() == pytest.approx(3, abs=0.1)
    objective.eval()
    assert net(states).unique().tolist() == [3]


def test_rebrac_starts_with_small_last_layers_and_positive_hidden_biases():
    objective = rlpipe.make_objective("rebrac", rlpipe.load(point_data()))
    for name, bound in {"actor": 0.001, "actor_target": 0.001, "critic": 0.003, "critic_target": 0.003}.items():
        net = objective.get_submodule(name).net
        assert 0.9 * bound < net.head.weight.abs().max() <= bound
        assert 0 < net.head.bias.abs().max() <= bound
        assert all((layer.bias == 0.1).all() for layer in net.hidden)
        assert net.hidden[1].weight.abs().max().item() == pytest.approx(256**-0.5, rel=0.01)


def test_discrete_cql_by_hand():
    objective = build_objective(
        compose(["task=custom", "algo=discrete_cql", "algo.hidden=[]", "algo.discount=0.5", "algo.alpha=2"]).algo,
        rlpipe.Profile(**UNIT, action_count=2),
    )
    objective.critic.net.head.weight.data[:], objective.critic.net.head.bias.data[:] = torch.tensor([[1], [0]]), 1.5
    objective.critic_target.net.head.weight[:], objective.critic_target.net.head.bias[:] = 0, torch.tensor([4, 100])
    # Q = (2.5, 1.5) and (3.5, 1.5). The critic picks the next action, 0, so the targets are 1 + 0.5 * 4 and 2.
    assert losses(objective, BATCH.clone().set("action", torch.tensor([1, 0]))) == pytest.approx(
        {"loss_critic": 1.5 - 0.5, "loss_gap": 2 * (math.log(1 + math.e) + math.log(1 + math.exp(-2))) / 2}
    )


def test_return_scaling_needs_returns_that_differ():
    with pytest.raises(rlpipe.DataError, match="returns differ"):
        rlpipe.make_objective("iql", rlpipe.load(arrays(range(3))), return_span=1000)


def plain(network, copy=None):
    """The same function as an nn.Sequential, so that TorchRL runs none of our network code."""
    layers = []
    for layer in [*network.hidden, network.head]:
        weight, bias = (layer.weight, layer.bias) if copy is None else (layer.weight[copy].T, layer.bias[copy, 0])
        layers += [nn.Linear(*reversed(weight.shape)), nn.ReLU()]
        layers[-2].load_state_dict({"weight": weight, "bias": bias})
    return nn.Sequential(*layers[:-1])


class Critic(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, observation, action):
        return self.net(torch.cat([observation, action], -1))


def critics(objective):
    return [ValueOperator(Critic(plain(objective.critic.net, copy)), ["observation", "action"]) for copy in (0, 1)]


def gaussian(actor, std):
    mean = TensorDictModule(nn.Sequential(plain(actor.net), nn.Tanh()), ["observation"], ["loc"])
    spread = TensorDictModule(lambda loc: std.expand_as(loc), ["loc"], ["scale"])
    modules = TensorDictSequential(mean, spread)
    return ProbabilisticActor(modules, ["loc", "scale"], distribution_class=IndependentNormal)


def against_torchrl(algo, **changes):
    """Return an objective, a raw batch with both kinds of end, and that batch in the networks' units."""
    data = point_data() | {"terminals": point_data()["rewards"] < -1}
    buffer = rlpipe.load(data)
    objective, batch = rlpipe.make_objective(algo, buffer, hidden=[32, 32], **changes), buffer.sample()
    assert isinstance(objective, TensorDictModuleBase)
    assert batch["next", "terminal"].any()
    assert (batch["next", "timeout"] & ~batch["next", "terminal"]).any()
    scaled = batch.clone().set("action", objective.policy.to_unit(batch["action"]))
    for key in ("observation", ("next", "observation")):
        scaled[key] = objective.policy.normalize(batch[key])
    return objective, batch, scaled


def test_iql_against_torchrl():
    objective, batch, scaled = against_torchrl("iql")
    objective.actor.log_std.data[:] = -0.3
    value = ValueOperator(plain(objective.value), ["observation"])
    actor = gaussian(objective.actor, torch.tensor(math.exp(-0.3)))
    oracle = IQLLoss(actor, critics(objective), value, loss_function="l2", temperature=3, expectile=0.7)
    theirs = oracle(scaled)
    assert losses(objective, batch) == pytest.approx(
        {
            "loss_value": theirs["loss_value"].item(),
            "loss_critic": theirs["loss_qvalue"].item() / 2,  # TorchRL sums over the two critics
            "loss_actor": theirs["loss_actor"].item(),
        },
        rel=1e-5,
    )


def test_td3_bc_against_torchrl():
    objective, batch, scaled = against_torchrl("td3_bc")
    actor = TensorDictModule(nn.Sequential(plain(objective.actor.net), nn.Tanh()), ["observation"], ["action"])
    oracle = TD3BCLoss(actor, critics(objective), bounds=(-1, 1), loss_function="l2", alpha=2.5)
    torch.manual_seed(1)
    critic_loss, actor_loss = oracle.qvalue_loss(scaled)[0], oracle.actor_loss(scaled)[0]
    torch.manual_seed(1)
    assert losses(objective, batch) == pytest.approx(
        {"loss_critic": critic_loss.item(), "loss_actor": actor_loss.item()}, rel=1e-5
    )
    ours = torch.autograd.grad(objective.actor_loss(batch), objective.actor.net.head.weight)
    torch.testing.assert_close(ours, torch.autograd.grad(actor_loss, actor.module[0][-1].weight))


def test_bc_against_torchrl():
    objective, batch, scaled = against_torchrl("bc")
    actor = TensorDictModule(nn.Sequential(plain(objective.actor.net), nn.Tanh()), ["observation"], ["action"])
    expected = BCLoss(actor, loss_function="l2")(scaled)["loss_bc"].item()
    assert losses(objective, batch) == pytest.approx({"loss_actor": expected}, rel=1e-5)
