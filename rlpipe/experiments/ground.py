"""What all seeds of a run have in common."""

from dataclasses import dataclass

from rlpipe.experiments.dataset import Dataset, Split
from rlpipe.policies.profile import Profile
from rlpipe.training.checkpoints import Fingerprints
from rlpipe.training.precision import Precision
from rlpipe.training.ranks import Ranks


@dataclass(frozen=True)
class Ground:
    precision: Precision
    dataset: Dataset | None
    profile: Profile
    recorded: Split | None
    ranks: Ranks
    capture: bool
    """The compiled update is to be recorded as a CUDA graph."""
    fingerprints: Fingerprints
