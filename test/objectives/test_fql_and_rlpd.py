import copy
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import FlowMatchingPolicy, OneStepPolicy
from torchrl.objectives import FQLLoss

import rlpipe
from helpers import arrays, fit, point_data, sloppy_data
from rlpipe.networks.mlp import MLP


def fixed_noise(value):
    """Make every draw the same, so that two implementations may draw in any order."""
    like = {
        "randn_like": lambda each: torch.full_like(each, value),
        "rand_like": lambda each: torch.full_like(each, 0.25),
    }

    def full(number):
        return lambda *shape, **_: torch.full(shape if isinstance(shape[0], int) else shape[0], number)

    return mock.patch.multiple(torch, randn=full(value), rand=full(0.25), **like)


def one_critic(stacked, member):
    single = MLP(3, [8], 1, layer_norm="after", gelu=True)
    weights = {
        name: value[member].T.squeeze(-1) if value.shape[1] == 1 else value[member].T
        for name, value in stacked.state_dict().items()
    }
    single.load_state_dict(weights)
    return TensorDictModule(single, ["observation", "action"], ["state_action_value"])


@pytest.mark.parametrize(("aggregate", "normalize"), [("mean", False), ("min", True)])
def test_fql_is_torchrls(aggregate, normalize):
    data = point_data() | {"terminals": np.arange(2000) % 7 == 0}
    ours = rlpipe.make_objective("fql", rlpipe.load(data), hidden=[8], aggregate=aggregate, normalize_q=normalize)
    theirs = FQLLoss(
        FlowMatchingPolicy(copy.deepcopy(ours.flow).requires_grad_(), 1),
        OneStepPolicy(copy.deepcopy(ours.actor.net), 1),
        [one_critic(ours.critic, member) for member in range(2)],
        alpha=10,
        q_aggregation=aggregate,
        normalize_q_loss=normalize,
    )
    theirs.make_value_estimator(gamma=0.99)
    rows = rlpipe.load(data)[:50]
    for key in ("observation", ("next", "observation")):
        rows[key] = ours.policy.normalize(rows[key])
    rows["action"] = ours.policy.to_unit(rows["action"])
    with (
        fixed_noise(0.7),
        mock.patch.object(torch.Tensor, "normal_", lambda each: each.fill_(0.7)),
        pytest.warns(UserWarning, match="updater"),
    ):
        found, expected = ours(rlpipe.load(data, windows=ours.windows)[:50]), theirs(rows)
    torch.testing.assert_close(found["loss_flow"], expected["loss_flow"])
    torch.testing.assert_close(found["loss_critic"], expected["loss_qvalue"])
    torch.testing.assert_close(found["loss_distillation"] + found["loss_q"], expected["loss_actor"])


def test_chunked_targets_at_terminals_and_timeouts():
    """Rewards count the rows from 1. Row 1 is a terminal inside the first episode, which times out at row 5."""
    data = arrays(range(8), terminals=[1, 7], timeouts=[5], successors=[1, 2, 3, 4, 5, 60, 7, 80])
    data["metadata/rlpipe_terminal_resets"] = False
    objective = rlpipe.make_objective("fql", rlpipe.load(data), hidden=[4], chunk=3, discount=0.5, reward_shift=-1.0)
    objective.policy.preprocess = lambda values: values
    objective.critic.forward = lambda state, action: torch.zeros(2, len(state), 1)
    objective.critic_target.forward = lambda state, action: torch.stack([state - 1, state + 1])
    batch = rlpipe.load(data, windows=objective.windows)[:].set("priority_weight", torch.ones(8))
    cut_short = 0
    expected = [0 + 1 / 2, 1, 2 + 3 / 2 + 4 / 4 + 5 / 8, 3 + 4 / 2 + 5 / 4 + 60 / 8, cut_short, cut_short, 6 + 7 / 2, 7]
    assert objective(batch)["priority"].tolist() == expected


@pytest.mark.heavy
def test_fql_takes_the_mode_that_pays(tmp_path):
    rng = np.random.default_rng(0)
    actions = rng.normal(rng.choice([-0.6, 0.6], 2000), 0.05)[:, None].astype(np.float32)
    data = {
        "observations": rng.normal(size=(2000, 1)),
        "actions": actions,
        "rewards": 1.0 * (actions[:, 0] > 0),
    }
    small = ("algo.hidden=[32,32]", "algo.chunk=1", "algo.flow_steps=5", "algo.lr=3e-3", "train.batch_size=128")
    fit(
        "algo=fql",
        "algo.alpha=0.1",
        *small,
        "train.steps=300",
        f"out={tmp_path}",
        data=data | {"terminals": np.ones(2000, bool)},
    )
    chosen = rlpipe.load_policy(tmp_path).act(rng.normal(size=(1000, 1)))
    assert (chosen > 0).mean() > 0.9


def test_rlpds_losses_by_hand():
    data = arrays([0, 1], terminals=[1], successors=[1, 2])
    objective = rlpipe.make_objective("rlpd", rlpipe.load(data), hidden=[4], critics=3, discount=0.5, temperature=2.0)
    values = torch.tensor([4.0, 8, 6]).view(3, 1, 1).expand(-1, 2, -1)
    objective.actor.sample = lambda state: (torch.zeros(2, 1), torch.full((2, 1), -1.0))
    objective.critic.forward = lambda state, action: values
    objective.critic_target.forward = lambda state, action, members: values[members]
    with mock.patch("torch.rand", lambda *_, **__: torch.tensor([0.1, 0.9, 0.5])):
        found = objective(rlpipe.load(data)[:])
    targets = torch.tensor([[1 + 0.5 * (6 + 2)], [2]])
    assert found["loss_critic"].item() == pytest.approx((values - targets).square().mean().item())
    assert (found["loss_actor"].item(), found["loss_temperature"].item()) == pytest.approx((-2 - 6, 2 * 1.5))


def test_some_members_of_an_ensemble_give_their_own_values():
    ensemble, inputs = MLP(2, [4], 1, copies=5, layer_norm=True), torch.randn(3, 2)
    for parameter in ensemble.parameters():
        nn.init.normal_(parameter)
    torch.testing.assert_close(ensemble(inputs, members=torch.tensor([4, 1])), ensemble(inputs)[[4, 1]])


def test_each_of_rlpds_critic_steps_has_a_batch_of_its_own_that_is_half_recorded(tmp_path):
    seen, targets = [], []

    class Look(rlpipe.Hook):
        def on_start(self, trainer):
            self.target = trainer.objective.critic_target.head.bias

        def before_forward(self, stage, batch):
            seen.append((stage, batch["observation"]))
            targets.append(self.target.sum().item())

    data = point_data() | {name: point_data()[name] * [1, -1] for name in ("observations", "next_observations")}
    options = ("algo=rlpd", "algo.critic_updates=3", "train.steps=0", "online.steps=21", "online.warmup=20")
    result = fit(*options, "env.id=Point-v0", "eval.episodes=0", f"out={tmp_path}", data=data, hooks=[Look()])
    assert (result["steps"], [stage for stage, _ in seen]) == (1, ["critic_loss"] * 3 + ["actor_loss"])
    assert [(len(rows), int((rows[:, 1] < 0).sum())) for _, rows in seen] == [(32, 16)] * 4
    assert len({tuple(rows[:, 0].tolist()) for _, rows in seen[:3]}) == 3
    assert len(set(targets)) == 4  # the target moves after each


@pytest.mark.heavy
def test_rlpd_learns_in_a_few_steps(tmp_path):
    options = (
        "algo=rlpd",
        "algo.critic_updates=4",
        "algo.lr=0.01",
        "algo.temperature=0.02",
        "algo.discount=0.8",
        "algo.tau=0.1",
    )
    steps = ("train.steps=0", "online.steps=80", "online.warmup=20", "eval.video=false")
    result = fit(*options, *steps, f"out={tmp_path}", data=sloppy_data(), env=lambda: gymnasium.make("Point-v0"))
    assert result["eval"]["return_mean"] > -3  # standing still returns about -10
