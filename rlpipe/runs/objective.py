"""Build an objective from its settings."""

import importlib
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import ConfigDict, Field, TypeAdapter, validate_call
from torchrl.data import TensorDictReplayBuffer

from rlpipe.buffers.buffer import table_behind
from rlpipe.config import compose
from rlpipe.config.settings import Settings, explained, matches
from rlpipe.errors import RlpipeError
from rlpipe.objectives import Objective
from rlpipe.policies.profile import Profile
from rlpipe.policies.size_limit import SizeLimit
from rlpipe.runs.profile import profile_of

ObjectiveFactory = Callable[[Profile], Objective]

TARGET = "_target_"

_MOST_VALUES = 2 * 10**9
_LONGEST_WINDOW = 100_000
# These size a loop or a batch, and no weight.
_COUNTS = ("*samples", "iterations", "noise_steps", "sampling_steps")
_COUNT: TypeAdapter[int | None] = TypeAdapter(Annotated[int, Field(le=10**6)] | None)


def make_objective(algo: str, buffer: TensorDictReplayBuffer, **changes: Any) -> Objective:
    """Build an algorithm for the data in `buffer`, to use in a loop of your own.

    Args:
        algo: The algorithm's name, as on the command line.
        buffer: What `rlpipe.load` returned. It gives the shapes, the normaliser and the action bounds.
        changes: Settings that replace the algorithm's defaults.
    """
    settings = compose.compose([f"task={compose.CUSTOM}", f"algo={algo}"])
    profile = profile_of(table_behind(buffer), images=objective_class(settings.algo).reads_images)
    objective = build_objective(settings.algo | changes, profile)
    objective.load_pretrained()
    return objective


def seeded_objective(settings: Settings, profile: Profile, factory: ObjectiveFactory | None) -> Objective:
    random.seed(settings.seed)
    np.random.seed(settings.seed)  # noqa: NPY002
    torch.manual_seed(settings.seed)
    return build_objective(settings.algo, profile) if factory is None else factory(profile)


def objective_class(algo: Mapping[str, Any]) -> type[Objective]:
    target = str(algo.get(TARGET))
    module, _, name = target.rpartition(".")
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise RlpipeError(f"cannot import algo.{TARGET}={target}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise RlpipeError(f"algo.{TARGET}={target} is not a subclass of rlpipe.objectives.Objective")
    return found


def build_objective(algo: Mapping[str, Any], profile: Profile) -> Objective:
    """Call the class that `_target_` names with the other settings, checked against its annotations."""
    kind = objective_class(algo)
    objective = kind.__new__(kind)
    constructor: Callable[..., None] = kind.__init__
    checks = validate_call(config=ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False))
    own = kind.__module__.startswith("rlpipe.")
    with explained("algo."), _within_limits(algo, objective) if own else nullcontext():
        checks(constructor)(objective, profile, **{key: algo[key] for key in algo if key != TARGET})
    return objective


@contextmanager
def _within_limits(algo: Mapping[str, Any], objective: Objective) -> Iterator[None]:
    """The sizes may come from someone else's run folder."""
    for key in algo:
        with explained(f"algo.{key}"):
            if matches(key, _COUNTS):
                _COUNT.validate_python(algo[key])
    with SizeLimit(_MOST_VALUES, "the sizes in algo.*"):
        yield
    if any(offsets[_LONGEST_WINDOW:] for offsets in objective.windows.values()):
        raise RlpipeError(f"the sizes in algo.* ask for windows of more than {_LONGEST_WINDOW:,} steps")
