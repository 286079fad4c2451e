"""What a run is given from Python, and what all of its seeds share."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torchrl.data import TensorDictReplayBuffer

from rlpipe.policies.profile import Profile
from rlpipe.runs.dataset import Dataset
from rlpipe.runs.objective import ObjectiveFactory
from rlpipe.training.distributed import Ranks
from rlpipe.training.hook import Hook
from rlpipe.training.precision import Precision


@dataclass(frozen=True)
class FitArguments:
    """The keyword arguments of `rlpipe.fit`, which no setting can hold."""

    data: TensorDictReplayBuffer | None = None
    objective: ObjectiveFactory | None = None
    hooks: Sequence[Hook] = ()


@dataclass(frozen=True)
class RunContext:
    precision: Precision
    ranks: Ranks
    profile: Profile
    dataset: Dataset | None
    held_out: Tensor
    """The episodes to validate on."""
    untrained: Tensor
    """The episodes that are never drawn."""
