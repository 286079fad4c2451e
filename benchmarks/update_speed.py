"""IQL updates per second: rlpipe against TorchRL's eager `IQLLoss` loop, in interleaved rounds.

Both use fp32, batches of 256, two hidden layers of 256 and the same threads. Sampling is included.
"""

import argparse
import contextlib
import io

import torch
from made_data import ACTION_SIZE, OBSERVATION_SIZE, made_data
from rounds import Loop, compare
from tensordict import TensorDictBase
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torch import nn
from torchrl.data import TensorDictReplayBuffer, TensorStorage
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import IQLLoss, SoftUpdate

import rlpipe
from rlpipe.buffers.batches import Batches, Pool, usable_rows
from rlpipe.buffers.windows import Windows
from rlpipe.training.phases import Phase
from rlpipe.training.precision import Precision
from rlpipe.training.trainer import Trainer

BATCH_SIZE = 256


def rlpipe_loop(buffer: TensorDictReplayBuffer, device: torch.device, *, compiled: bool) -> Loop:
    objective = rlpipe.make_objective("iql", buffer)
    windows = Windows(buffer.storage, objective.in_keys, {})
    pool = Pool(windows, usable_rows(windows))
    batches = Batches({pool: BATCH_SIZE}, seed=0)
    trainer = Trainer(objective, [Phase(pool, batches, 10**6)], Precision(device))
    if compiled:
        trainer.updater.compile(batches[0])

    def loop(updates: int) -> None:
        trainer.steps = trainer.step + updates
        with contextlib.redirect_stderr(io.StringIO()):  # the progress bar
            trainer.run()

    return loop


def torchrl_loop(rows: TensorDictBase, device: torch.device) -> Loop:
    def network(inputs: int, outputs: int) -> MLP:
        return MLP(inputs, outputs, num_cells=[256, 256], activation_class=nn.ReLU)

    head = nn.Sequential(network(OBSERVATION_SIZE, ACTION_SIZE), nn.Tanh(), AddStateIndependentNormalScale(ACTION_SIZE))
    actor = TensorDictModule(head, ["observation"], ["loc", "scale"])
    loss = IQLLoss(
        ProbabilisticActor(actor, ["loc", "scale"], distribution_class=IndependentNormal),
        ValueOperator(network(OBSERVATION_SIZE + ACTION_SIZE, 1), ["observation", "action"]),
        ValueOperator(network(OBSERVATION_SIZE, 1), ["observation"]),
        loss_function="l2",
        temperature=3,
        expectile=0.7,
    ).to(device)
    targets = SoftUpdate(loss, tau=0.005)
    optimizer = torch.optim.Adam(loss.parameters(), lr=3e-4)
    needed = rows.select(
        "observation", "action", *(("next", k) for k in ("observation", "reward", "done", "terminated"))
    )
    buffer = TensorDictReplayBuffer(storage=TensorStorage(needed), batch_size=BATCH_SIZE)

    def loop(updates: int) -> None:
        for _ in range(updates):
            losses = loss(buffer.sample().to(device))
            optimizer.zero_grad()
            (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_value"]).backward()
            optimizer.step()
            targets.step()
        losses["loss_actor"].item()  # wait for the device

    return loop


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--updates", type=int, default=300, help="per round")
    args = parser.parse_args()

    buffer = rlpipe.load(made_data(1_000_000))
    loops = {
        "TorchRL, eager": torchrl_loop(buffer[:], args.device),
        "rlpipe, eager": rlpipe_loop(buffer, args.device, compiled=False),
        "rlpipe, compiled": rlpipe_loop(buffer, args.device, compiled=True),
    }
    compare(f"Updates/s on {args.device}", loops, rounds=args.rounds, count=args.updates)


if __name__ == "__main__":
    main()
