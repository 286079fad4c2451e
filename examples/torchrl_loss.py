"""Train TorchRL's own `TD3BCLoss` in rlpipe's trainer. It takes the overrides of `rlpipe.train`:

python examples/torchrl_loss.py task=walker2d-demo train.steps=5000
"""

import sys

from torch import nn
from torchrl.modules import MLP, ValueOperator
from torchrl.objectives import TD3BCLoss

import rlpipe
from rlpipe.objectives import Adam, TorchRLLoss


def td3_bc(profile: rlpipe.Profile) -> TorchRLLoss:
    observations, actions = profile.observation_size, profile.action_size
    actor = nn.Sequential(MLP(observations, actions, num_cells=[256, 256], activation_class=nn.ReLU), nn.Tanh())
    policy = rlpipe.Policy(profile, actor)  # adds the normaliser and the action bounds
    critic = MLP(observations + actions, 1, num_cells=[256, 256], activation_class=nn.ReLU)
    loss = TD3BCLoss(
        policy,
        ValueOperator(critic, in_keys=["observation", "action"]),
        bounds=(profile.action_low, profile.action_high),
        loss_function="l2",
    )
    return TorchRLLoss(loss, policy=policy, optimizer=Adam(3e-4), tau=0.005)


if __name__ == "__main__":
    print(rlpipe.fit(*sys.argv[1:], objective=td3_bc))
