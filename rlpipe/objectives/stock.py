"""Train one of TorchRL's own losses."""

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.objectives import LossModule

from rlpipe import schema
from rlpipe.objectives.base import Objective
from rlpipe.objectives.losses import TRANSITION_KEYS
from rlpipe.objectives.stages import Adam, Descend, Stage, Track
from rlpipe.schema import Key
from rlpipe.torch_private import declare_targets_updated

_ROW_KEYS = (*TRANSITION_KEYS, schema.DONE, schema.TERMINATED, schema.TRUNCATED)


class TorchRLLoss(Objective):
    """A stock `LossModule` as an objective: one step on the sum of its losses, then its targets move by `tau`.

    Args:
        loss: The loss, built around `policy`'s parameters.
        policy: The module to evaluate and save.
        in_keys: The keys of a batch. By default, those of a transition with TorchRL's flags.
    """

    def __init__(
        self,
        loss: LossModule,
        *,
        policy: TensorDictModuleBase,
        optimizer: Adam,
        tau: float = 0.005,
        in_keys: list[Key] | None = None,
    ) -> None:
        super().__init__()
        self.in_keys = in_keys or list(_ROW_KEYS)
        self.loss = loss
        self.policy = policy
        self.optimizer = optimizer
        self.tau = tau
        declare_targets_updated(loss)  # the stages below move them

    def stages(self) -> list[Stage]:
        stages: list[Stage] = [Descend(self.losses, self.loss, self.optimizer)]
        for name, target in self.loss.named_children():
            if name.startswith("target_") and name.endswith("_params"):
                source = getattr(self.loss, name.removeprefix("target_"))
                keys = list(target.keys(include_nested=True, leaves_only=True))
                stages.append(Track([source[key] for key in keys], [target[key] for key in keys], self.tau))
        return stages

    def losses(self, batch: TensorDictBase) -> dict[str, Tensor]:
        # A copy, because TorchRL's losses write into their input.
        return {name: value.float().mean() for name, value in self.loss(batch.copy()).items()}
