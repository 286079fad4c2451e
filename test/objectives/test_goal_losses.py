"""The goal-conditioned losses, with networks that are simple enough to compute by hand."""

import math

import pytest
import torch
from tensordict import TensorDict

import rlpipe
from helpers import arrays


def objective_of(algo, **changes):
    objective = rlpipe.make_objective(algo, rlpipe.load(arrays([0, 1, 2])), hidden=[4], **changes)
    objective.policy.preprocess = objective.policy.to_unit = lambda values: values
    return objective


def batch_of(**goals):
    """The second row stands at its value goal. Both have the action 0.5, and lead 1 further."""
    columns = {
        "observation": [1.0, 2],
        "action": [0.5, 0.5],
        ("next", "observation"): [2.0, 3],
        ("next", "known"): [True] * 2,
    }
    columns |= {("goals", "value", "observation"): [5.0, 2], ("goals", "value", "reached"): [False, True]}
    columns |= {("goals", *name.split("_")): values for name, values in goals.items()}
    return TensorDict({key: torch.tensor(values)[:, None] for key, values in columns.items()}, [2])


def values_of(losses):
    return {name: value.item() for name, value in losses.items() if name.startswith("loss")}


def test_gcbc():
    objective = objective_of("gcbc")
    objective.actor.net.forward = lambda state, goal: goal - state
    assert values_of(objective(batch_of(actor_observation=[3.0, 1]))) == {"loss_actor": (1.5**2 + 1.5**2) / 4}


def test_gciql():
    objective = objective_of("gciql", discount=0.5, expectile=0.9, alpha=0.1)
    objective.value.forward = lambda state, goal: state - goal  # -4 and 0; at the successors -3 and 1
    objective.critic_target["q"].forward = lambda state, goal, action: torch.stack([-state, state])
    objective.critic["q"].forward = lambda state, goal, action: torch.stack([action - goal, action])
    objective.actor.net.forward = lambda state, goal: goal - state
    expected = {
        "loss_value": (0.9 * 3**2 + 0.1 * 2**2) / 2,
        "loss_critic": ((-4.5 + 2.5) ** 2 + (0.5 + 2.5) ** 2 + 1.5**2 + 0.5**2) / 2,  # the targets are -2.5 and 0
        "loss_actor": 0.1 * (1.5**2 + 1.5**2) / 4 + 1,  # the clipped actions 1 and -1 both have a Q of -2
    }
    assert values_of(objective(batch_of(actor_observation=[3.0, 1]))) == pytest.approx(expected, abs=1e-5)


def test_hiql():
    objective = objective_of("hiql", discount=0.5, expectile=0.7, beta=1.0, goal_size=1)
    for value, spread in ((objective.value, 1), (objective.value_target, 2)):
        value.represent = lambda state, goal: goal - state
        value.twins.forward = lambda state, way, spread=spread: torch.stack([-way.abs() - spread, -way.abs() + spread])
    objective.actor.net.forward = lambda state, way: way
    objective.actor.high.forward = lambda state, goal: goal
    batch = batch_of(low_observation=[3.0, 1], high_observation=[9.0, 4], high_subgoal=[7.0, 3])
    # Row 1: the targets are -3.5 and -1.5, above the old mean of -4, and the values -5 and -3.
    # Row 2: the targets are 0, equal to the old mean, and the values -1 and 1.
    expected = {
        "loss_value": (0.7 * 2 * 1.5**2 + 0.7 * 2) / 2,
        "loss_low": (math.e * 1.5**2 + 1.5**2 / math.e) / 4,
        "loss_high": (100 * (9 - 6) ** 2 + math.e * (4 - 1) ** 2) / 4,  # exp(6) is capped
    }
    assert values_of(objective(batch)) == pytest.approx(expected)
    batch["goals", "value", "observation"][0] = 0  # now row 1 leads away: -3 and -1 against -1, and values of -2 and 0
    batch["next", "known"][1] = False
    assert objective(batch)["loss_value"].item() == pytest.approx(0.3 * 2 / 2)
