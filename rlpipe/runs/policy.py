"""Load the policy of a run."""

import os
from pathlib import Path
from typing import Any

from tensordict.nn import TensorDictModuleBase

from rlpipe.errors import RlpipeError
from rlpipe.policies.stored import rebuild
from rlpipe.training.checkpoints import Checkpoint, Checkpoints


def policy_of(checkpoint: Checkpoint, into: TensorDictModuleBase | None = None, **acting: Any) -> TensorDictModuleBase:
    if into is not None and acting:
        raise RlpipeError(f"{', '.join(acting)} cannot change in a policy that is already built")
    description, weights = checkpoint["policy"]["description"], checkpoint["policy"]["weights"]
    if into is not None:
        into.load_state_dict(weights)
    elif description is None:
        raise RlpipeError("this policy has classes that are not rlpipe's. Build it, and call load_policy(..., into=it)")
    return (rebuild(description, weights, acting) if into is None else into).eval().requires_grad_(False)


def load_policy(
    run_folder: str | os.PathLike[str],
    checkpoint: str | int = "last",
    *,
    into: TensorDictModuleBase | None = None,
    **acting: Any,
) -> TensorDictModuleBase:
    """Return a run's policy on the CPU: a raw `observation` in, the environment's greedy `action` out.

    Args:
        run_folder: The run's `out`.
        checkpoint: `last`, `best` or a step.
        into: A module to load the weights into. Only policies with classes of your own need it.
        acting: Other values for `execute`, `ensemble`, `sampler`, `sampling_steps`, `plan`, `samples`,
            `iterations` or `target_return`, where the policy has them.
    """
    return policy_of(Checkpoints(Path(run_folder).expanduser()).load(checkpoint), into, **acting)
