"""IQL and TD3+BC from TorchRL's own losses, buffer and target updater."""

from collections.abc import Callable

import contender
import torch
from contender import BETA, EXPECTILE, LR, TAU
from tensordict import TensorDict
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torch import nn
from torchrl.data import TensorDictReplayBuffer, TensorStorage
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import IQLLoss, SoftUpdate, TD3BCLoss

WORK = contender.WORK[contender.arguments().algo]

Update = Callable[[TensorDict, bool], None]
"""Takes a batch, and whether the update is an even one."""


def network(inputs: int, outputs: int) -> MLP:
    return MLP(inputs, outputs, num_cells=list(WORK.hidden), activation_class=nn.ReLU)


def descend(loss: torch.Tensor, optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def iql(observed: int, acted: int) -> Update:
    head = nn.Sequential(network(observed, acted), nn.Tanh(), AddStateIndependentNormalScale(acted))
    actor = TensorDictModule(head, ["observation"], ["loc", "scale"])
    loss = IQLLoss(
        ProbabilisticActor(actor, ["loc", "scale"], distribution_class=IndependentNormal),
        ValueOperator(network(observed + acted, 1), ["observation", "action"]),
        ValueOperator(network(observed, 1), ["observation"]),
        loss_function="l2",
        temperature=BETA,
        expectile=EXPECTILE,
    )
    loss.make_value_estimator()
    targets, optimizer = SoftUpdate(loss, tau=TAU), torch.optim.Adam(loss.parameters(), lr=LR)

    def update(batch: TensorDict, _: bool) -> None:
        losses = loss(batch)
        descend(losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_value"], optimizer)
        targets.step()

    return update


def td3_bc(observed: int, acted: int) -> Update:
    actor = TensorDictModule(nn.Sequential(network(observed, acted), nn.Tanh()), ["observation"], ["action"])
    critic = ValueOperator(network(observed + acted, 1), ["observation", "action"])
    loss = TD3BCLoss(actor, critic, bounds=(-1.0, 1.0), loss_function="l2")
    loss.make_value_estimator()
    targets = SoftUpdate(loss, tau=TAU)
    actor_optimizer, critic_optimizer = (
        torch.optim.Adam(list(weights.values(include_nested=True, leaves_only=True)), lr=LR)
        for weights in (loss.actor_network_params, loss.qvalue_network_params)
    )

    def update(batch: TensorDict, even: bool) -> None:
        descend(loss.qvalue_loss(batch)[0], critic_optimizer)
        if even:
            descend(loss.actor_loss(batch)[0], actor_optimizer)
            targets.step()

    return update


def main() -> None:
    args = contender.arguments()
    data = {name: torch.from_numpy(array) for name, array in contender.read(args.data).items()}
    following = {
        "observation": data["next_observations"],
        "reward": data["rewards"][:, None],
        "terminated": data["terminals"][:, None],
        "done": (data["terminals"] | data["timeouts"])[:, None],
    }
    rows = {"observation": data["observations"], "action": data["actions"], "next": following}
    storage = TensorStorage(TensorDict(rows, [len(data["rewards"])]))
    buffer = TensorDictReplayBuffer(storage=storage, batch_size=WORK.batch_size)
    update = {"iql": iql, "td3_bc": td3_bc}[args.algo](data["observations"].shape[1], data["actions"].shape[1])
    update = torch.compile(update) if args.compiled else update

    def loop(updates: int) -> None:
        for step in range(updates):
            update(buffer.sample(), step % 2 == 1)

    contender.serve(loop)


if __name__ == "__main__":
    main()
