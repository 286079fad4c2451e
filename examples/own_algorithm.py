"""An algorithm and a hook of your own. It takes the overrides of `rlpipe.train`:

python examples/own_algorithm.py task=walker2d-demo train.steps=5000 out=runs/own

The algorithm imitates each action in proportion to how much better it turned out than the state's value. It reads
the state and any cameras. A command opens the run when it is told the class, which it must be able to import:

PYTHONPATH=examples rlpipe export runs/own policy.onnx algo._target_=own_algorithm.WeightedImitation
"""

import copy
import sys

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

import rlpipe
from rlpipe.objectives import Adam, Descend, Objective, ObservationEncoder, Stage, Track


def network(profile: rlpipe.Profile, outputs: int) -> nn.Sequential:
    encoder = ObservationEncoder(profile)
    hidden = nn.Linear(encoder.size, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
    return nn.Sequential(encoder, *hidden, nn.Linear(128, outputs))


class WeightedImitation(Objective):
    can_read_images = True

    def __init__(self, profile: rlpipe.Profile) -> None:
        super().__init__()
        self.in_keys = ["observation", "action", ("next", "observation"), ("next", "reward"), ("next", "terminal")]
        self.actor = network(profile, profile.action_size).append(nn.Tanh())
        self.value = network(profile, 1)
        self.value_target = copy.deepcopy(self.value).requires_grad_(False)
        self.policy = rlpipe.Policy(profile, self.actor)

    def stages(self) -> list[Stage]:
        return [
            Descend(self.losses, {self.value: Adam(1e-3), self.actor: Adam(1e-3, schedule="cosine")}, clip=10),
            Track(self.value, self.value_target, 0.02),
        ]

    def losses(self, batch: TensorDictBase) -> dict[str, Tensor]:
        state, action = self.policy.preprocess(batch["observation"]), self.policy.to_unit(batch["action"])
        next_value = self.value_target(self.policy.preprocess(batch["next", "observation"])).float()
        target = batch["next", "reward"] + 0.99 * next_value * ~batch["next", "terminal"]
        advantage = target - self.value(state).float()
        weights = (3 * advantage.detach()).exp().clamp(max=20)
        return {
            "loss_value": advantage.square().mean(),
            "loss_actor": (weights * (self.actor(state) - action).square()).mean(),
        }


class ClampGradients(rlpipe.Hook):
    """Pure, so the update can still be compiled."""

    pure = True

    def before_clip(self, stage: str, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: torch.clamp(gradient, -1, 1) for name, gradient in gradients.items()}


if __name__ == "__main__":
    print(rlpipe.fit(*sys.argv[1:], objective=WeightedImitation, hooks=[ClampGradients()]))
