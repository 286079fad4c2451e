"""What all seeds of a run have in common."""

from dataclasses import dataclass

from rlpipe.policies.profile import Profile
from rlpipe.runs.dataset import Dataset, Split
from rlpipe.training.checkpoints import Fingerprints
from rlpipe.training.distributed import Ranks
from rlpipe.training.precision import Precision


@dataclass(frozen=True)
class RunContext:
    precision: Precision
    dataset: Dataset | None
    profile: Profile
    recorded: Split | None
    ranks: Ranks
    capture: bool
    """The compiled update is to be recorded as a CUDA graph."""
    fingerprints: Fingerprints
