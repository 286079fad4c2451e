"""The base class of all algorithms."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar, Self, TypeVar

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import ExplorationType, set_exploration_type

from rlpipe.networks.encoders import encoders_in
from rlpipe.objectives.arguments import plain_arguments
from rlpipe.objectives.stages import Descend, Stage
from rlpipe.schema import ACTION, REWARD, Goals, Key

Module = TypeVar("Module", bound=nn.Module)


class Objective(TensorDictModuleBase):
    """An algorithm's networks and losses. Called on a batch of raw rows, it returns its losses and steps nothing.

    A subclass sets `in_keys` to the keys that it reads and `policy` to the module that acts, and declares its update
    in `stages`. If it reads `("next", "observation")`, it is given only rows that have a TD target.

    To be compiled, a loss keeps its shapes fixed and reads no value on the host (no `.item()`, no `if tensor`).
    """

    policy: TensorDictModuleBase
    out_keys: list[str] = []  # noqa: RUF012
    """`["priority"]` if a loss returns one per row for a batch that has `priority_weight`."""
    windows: Mapping[Key, Sequence[int]] = {}
    """Offsets in steps, for the keys that it reads over time. Batches then have them as `rlpipe.load` gives them."""
    goals: Mapping[str, Goals] = {}
    """The hindsight goals that it needs, by name. Batches have them under `("goals", NAME)`."""
    reads_images: ClassVar[bool] = False
    """If false, no camera is decoded for it, unless `can_read_images` is true."""
    can_read_images: ClassVar[bool] = False
    """If true, it gets cameras when `data.cameras` names some, or when the data has no state."""
    reads_instructions: ClassVar[bool] = False
    """If true, `encoder.language` is on by default wherever the data has more than one instruction."""
    stacks: ClassVar[bool] = False
    """Several seeds may train as one, with stacked parameters. Its noise must come from `torch.rand` or `randn`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        objective = super().__new__(cls)
        objective.__dict__["_arguments"] = plain_arguments(cls, args, kwargs)  # a run records them as its settings
        return objective

    def stages(self) -> list[Stage]:
        """Return the steps of one update, in order."""
        raise NotImplementedError

    def load_pretrained(self) -> None:
        """Fetch any weights that a new run starts from. A run that has its weights from a checkpoint skips this."""
        for encoder in encoders_in(self):
            encoder.load_pretrained()

    def explore(self, inputs: TensorDictBase) -> Tensor:
        """Return the actions to collect online, in the environment's units. By default, those of `policy`."""
        with ExitStack() as stack:
            stack.callback(self.policy.train, self.policy.training)
            stack.enter_context(set_exploration_type(ExplorationType.RANDOM))
            return self.policy.eval()(inputs)[ACTION]

    def epsilon(self, env_steps: int) -> float | None:
        """Return the share of actions to replace by random ones, `env_steps` after any random warm-up."""
        return None

    def tallies(self, batch: TensorDictBase) -> dict[str, tuple[Tensor, Tensor]]:
        """Return counts of successes and attempts by name. Validation reports their ratios over held-out rows."""
        return {}

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        outputs = TensorDict()
        scale = self.__dict__.get("_reward_scale", 1)  # the trainer's batches are scaled already, and skip this method
        if scale != 1 and (reward := batch.get(REWARD, None)) is not None:
            batch = batch.copy().set(REWARD, reward * scale)
        for stage in self.stages():
            if isinstance(stage, Descend):
                outputs.update(stage.evaluate(batch))
        return outputs


def frozen_copy(module: Module) -> Module:
    """Return a target network."""
    return copy.deepcopy(module).requires_grad_(False)
