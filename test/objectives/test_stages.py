"""The contract of what a loss returns."""

import pytest
import torch
from tensordict import TensorDict
from torch import nn

import rlpipe
from helpers import summary
from rlpipe.objectives import Adam, Descend, Objective

ONE, ROWS = torch.tensor(1.0), torch.ones(4, 1)


def evaluate(outputs):
    def my_loss(batch):
        return outputs

    return Descend(my_loss, nn.Linear(1, 1), Adam(1)).evaluate(TensorDict(batch_size=[4]))


def test_entries_are_scalars_except_for_the_priorities():
    entries = evaluate({"loss_a": torch.ones(1, 1), "size": ONE, "priority": ROWS})
    assert {name: value.shape for name, value in entries.items()} == {"loss_a": (), "size": (), "priority": (4, 1)}
    assert evaluate(ONE) == {"loss_my": 1}


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (None, "must return a tensor or a dict of tensors, not NoneType"),
        ((ONE, {}), "must return a tensor or a dict of tensors, not tuple"),
        (ROWS, r"returned 'loss_my' with the shape \(4, 1\). It must be a scalar"),
        ({"loss": ONE, "q": ROWS}, r"returned 'q' with the shape \(4, 1\). It must be a scalar"),
        ({"loss": ONE, "q": 0.5}, "returned 'q' as float. It must be a tensor"),
        ({"loss": ONE, "priority": ONE}, r"returned 'priority' with the shape \(\). It must have one value per row"),
        ({"actor_loss": ONE}, r"returned \['actor_loss'\], and none of those names starts with 'loss'"),
        ({("loss", "a"): ONE}, "returned .* as a name, which must be a string"),
    ],
)
def test_anything_else_is_refused_by_name(outputs, message):
    with pytest.raises(rlpipe.RlpipeError, match=f"my_loss {message}"):
        evaluate(outputs)


def test_a_loss_that_takes_gradients_is_validated(train):
    class Penalised(Objective):
        def __init__(self, profile):
            super().__init__()
            self.in_keys, self.actor = ["observation"], nn.Linear(2, 1)
            self.policy = rlpipe.Policy(profile, self.actor)

        def stages(self):
            return [Descend(self.loss, self.actor, Adam(0.1))]

        def loss(self, batch):
            state = batch["observation"].clone().requires_grad_()
            (slope,) = torch.autograd.grad(self.actor(state).sum(), state, create_graph=True)
            return slope.square().sum(-1).mean()

    built = []
    folder = train("train.steps=2", objective=lambda profile: built.append(Penalised(profile)) or built[-1])
    assert summary(folder)["validation"]["loss"] == pytest.approx(built[-1].actor.weight.square().sum().item())
