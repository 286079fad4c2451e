"""Load recorded experience into a TorchRL replay buffer, and train policies on it.

The public interface is what `__all__` lists here, in `rlpipe.buffers` and in `rlpipe.objectives`.
"""

# ruff: noqa: E402
from rlpipe.envs import renderer as _renderer

_renderer.survive_a_missing_renderer()  # before anything imports TorchRL

from rlpipe import buffers, objectives
from rlpipe.buffers.sources import load
from rlpipe.errors import DataError, RlpipeError
from rlpipe.experiments.algorithms import make_objective
from rlpipe.experiments.fit import fit
from rlpipe.policies.policy import Policy
from rlpipe.policies.profile import Profile
from rlpipe.schema import Recording
from rlpipe.training.checkpoints import load_policy
from rlpipe.training.hook import Hook

__version__ = "0.1.0"

__all__ = [
    "DataError",
    "Hook",
    "Policy",
    "Profile",
    "Recording",
    "RlpipeError",
    "buffers",
    "fit",
    "load",
    "load_policy",
    "make_objective",
    "objectives",
]
