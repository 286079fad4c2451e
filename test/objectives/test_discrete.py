"""Discrete IQL, and action masks in every discrete algorithm, against numbers that are worked out by hand."""

import math

import pytest
import torch
from tensordict import TensorDict

import rlpipe
from rlpipe import schema
from rlpipe.config.compose import compose
from rlpipe.runs.dataset import windows_for
from rlpipe.runs.objective import build_objective

# With these, normalising changes nothing.
UNIT = {"observation_mean": torch.zeros(1), "observation_std": torch.full((1,), 0.999)}
MASKED = rlpipe.Profile(**UNIT, action_count=3, has_action_mask=True)
# One episode of two steps. The second row forbids action 2.
LOGS = {"x": [1.0, 2.0], "a": [0, 1], "r": [1.0, 2.0], "id": [0, 0], "m": [[1, 0, 1], [1, 1, 0]]}
ROLES = {"observation": "x", "action": "a", "reward": "r", "episode": "id", "action_mask": "m"}


def linear(algo, values, **changes):
    """Return an objective with no hidden layers. Its weights are 0, but for `values`."""
    settings = compose(["task=custom", f"algo={algo}"]).algo | {"hidden": []} | changes
    objective = build_objective(settings, MASKED)
    for name, weight in objective.named_parameters():
        weight.data[:] = torch.tensor(values.pop(name, 0))
    assert not values
    return objective


def losses(objective):
    batch = windows_for(objective, MASKED, rlpipe.load(LOGS, columns=ROLES)._table).take(torch.arange(2))
    return {name: value.item() for name, value in objective(batch).items() if name.startswith("loss")}


def test_discrete_iql_by_hand():
    values = {
        "value.head.weight": 1,  # V = x
        "critic.head.bias": [[[1, 2, 0, 9]], [[0, 0, 5, 9]]],  # Q = (3, 1, 10) and (0, 5, 9)
        "critic_target.head.bias": [[[1, 3, 9, 0]], [[0, 5, 1, 0]]],  # the lower is 4 for action 0, and 1 for action 1
        "actor.net.head.bias": [0, math.log(3), math.log(4)],
    }
    found = losses(linear("discrete_iql", values, discount=0.5, expectile=0.75, beta=2, max_weight=10))
    # The advantages are 3 and -1, with a spread of 2. The targets are 1 + 0.5 * 2, and 2 at the terminal.
    expected = {
        "loss_value": (0.75 * 9 + 0.25 * 1) / 2,
        "loss_critic": ((3 - 2) ** 2 + (0 - 2) ** 2 + (1 - 2) ** 2 + (5 - 2) ** 2) / 4,
        "loss_actor": (min(math.exp(3), 10) * -math.log(1 / 5) + math.exp(-1) * -math.log(3 / 4)) / 2,
    }
    assert found == pytest.approx(expected, rel=1e-4)


def test_discrete_cql_leaves_forbidden_actions_out_of_its_target_and_its_gap():
    values = {"critic.net.head.bias": [0, 1, 2], "critic_target.net.head.bias": [10, 20, 30]}
    found = losses(linear("discrete_cql", values, discount=0.5, alpha=1))
    # The best allowed next action is 1, so the targets are 1 + 0.5 * 20 and 2.
    gaps = math.log(1 + math.e**2) - 0, math.log(1 + math.e) - 1
    assert found == pytest.approx({"loss_critic": (10.5 + 0.5) / 2, "loss_gap": sum(gaps) / 2})


@pytest.mark.parametrize("double", [True, False])
def test_dqn_leaves_forbidden_actions_out_of_its_target(double):
    values = {"critic.head.head.bias": [0, 1, 2], "critic_target.head.head.bias": [10, 20, 30]}
    objective = linear("dqn", values, head_hidden=[], dueling=False, double=double, n_step=1, discount=0.5)
    assert losses(objective) == pytest.approx({"loss_critic": (10.5 + 0.5) / 2})
    inputs = TensorDict({"observation": torch.ones(2, 1), schema.ACTION_MASK: torch.tensor(LOGS["m"]).bool()})
    assert objective.policy(inputs)["action"].tolist() == [2, 1]


def test_bc_imitates_among_the_allowed_actions():
    objective = linear("bc", {"actor.net.head.bias": [0, math.log(3), math.log(4)]})
    assert losses(objective) == pytest.approx({"loss_actor": -(math.log(1 / 5) + math.log(3 / 4)) / 2})


def test_a_users_own_actor_is_held_to_the_mask():
    class Last(torch.nn.Module):
        def forward(self, state):
            return torch.full(state.shape[:-1], 2)

    assert rlpipe.Policy(MASKED, Last()).act({"obs": [[1.0], [2.0]], "action_mask": LOGS["m"]}).tolist() == [2, 0]
