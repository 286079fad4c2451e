"""Build an objective from its settings."""

import importlib
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import ConfigDict, Field, TypeAdapter, validate_call
from torchrl.data import ReplayBuffer

from rlpipe import schema
from rlpipe.buffers.buffer import OfflineBuffer
from rlpipe.buffers.loading import load
from rlpipe.config import compose
from rlpipe.config.settings import TARGET, Encoder, Settings, dotted, explained, matches
from rlpipe.errors import RlpipeError
from rlpipe.networks.encoders import EncoderSettings
from rlpipe.objectives import Objective
from rlpipe.objectives.arguments import DESCRIBED, plain
from rlpipe.policies.profile import Profile
from rlpipe.policies.size_limit import SizeLimit
from rlpipe.runs.isolation import torch_defaults
from rlpipe.runs.profile import profile_of, reward_scale_of

ObjectiveFactory = Callable[[Profile], Objective]


FUNCTION = "_function_"
"""Among a run's `algo` settings, the arguments of the function that made its objective."""

_MOST_VALUES = 2 * 10**9
_LONGEST_WINDOW = 100_000
# These size a loop or a batch, and no weight.
_COUNTS = ("*samples", "iterations", "noise_steps", "sampling_steps", "flow_steps")
_COUNT: TypeAdapter[int | None] = TypeAdapter(Annotated[int, Field(le=10**6)] | None)


@torch_defaults()
def make_objective(algo: str, buffer: ReplayBuffer, **changes: Any) -> Objective:
    """Build an algorithm for the data in `buffer`, to use in a loop of your own.

    Args:
        algo: The algorithm's name, as on the command line.
        buffer: A replay buffer, such as `rlpipe.load` returns. It gives the shapes, the normaliser and the bounds.
        changes: Settings that replace the algorithm's defaults.
    """
    if not isinstance(buffer, ReplayBuffer):
        raise TypeError(f"expected a replay buffer, such as rlpipe.load returns, not a {type(buffer).__name__}")
    settings = compose.compose([f"task={compose.CUSTOM}", f"algo={algo}"])
    table = (buffer if isinstance(buffer, OfflineBuffer) else load(buffer))._table
    profile = profile_of(table, images=objective_class(settings.algo).reads_images)
    profile = profile if profile.inputs else profile_of(table)
    if profile.coding and schema.REWARD in table.columns:
        profile = replace(profile, reward_scale=reward_scale_of(table))
    objective = build_objective(settings.algo | changes, profile)
    objective.load_pretrained()
    return objective


def seeded_objective(settings: Settings, profile: Profile, factory: ObjectiveFactory | None) -> Objective:
    random.seed(settings.seed)
    np.random.seed(settings.seed)  # noqa: NPY002
    torch.manual_seed(settings.seed)
    return build_objective(settings.algo, profile) if factory is None else call_factory(factory, profile)


def call_factory(factory: ObjectiveFactory, profile: Profile) -> Objective:
    try:
        inspect.signature(factory).bind(profile)
    except TypeError as error:
        raise RlpipeError(
            f"objective= must be a class or a function that takes the data's Profile: {error}. "
            "Give its other arguments as algo.NAME=VALUE, or with functools.partial"
        ) from error
    if not isinstance(objective := factory(profile), Objective):
        raise RlpipeError(f"objective= made a {type(objective).__name__}, which is no rlpipe.objectives.Objective")
    objective.__dict__["_profile"] = profile  # checkpoints keep it, to make the same objective again
    objective.__dict__["_reward_scale"] = profile.reward_scale
    return objective


def class_of(factory: ObjectiveFactory) -> type[Objective] | None:
    """Return the class that `factory` is, or binds arguments to. A function's is unknown."""
    inner = factory.func if isinstance(factory, partial) else factory
    return inner if isinstance(inner, type) and issubclass(inner, Objective) else None


def parameters_of(factory: ObjectiveFactory) -> dict[str, inspect.Parameter]:
    """Return the arguments that `algo.NAME` can set: those with a name, after the profile."""
    return {name: each for name, each in list(_all_parameters(factory).items())[1:] if "VAR" not in each.kind.name}


def _all_parameters(factory: ObjectiveFactory) -> Mapping[str, inspect.Parameter]:
    if not callable(factory) or isinstance(factory, Objective):
        raise RlpipeError("objective= must be a class or a function that makes an objective from the data's Profile")
    inner: Any = factory.func if isinstance(factory, partial) else factory
    return inspect.signature(partial(kind.__init__, None) if (kind := class_of(factory)) else inner).parameters


def with_recorded_settings(factory: ObjectiveFactory, algo: Mapping[str, Any]) -> ObjectiveFactory:
    """Give a class or a function the arguments that a run has recorded for it. A partial's own stay as they are."""
    parameters, bound = parameters_of(factory), factory.keywords if isinstance(factory, partial) else {}
    recorded = algo if class_of(factory) else algo.get(FUNCTION, {})
    takes_any = any(each.kind == each.VAR_KEYWORD for each in _all_parameters(factory).values())
    arguments = {}
    for name in recorded.keys() - {TARGET, FUNCTION, *bound}:
        value, parameter = recorded[name], parameters.get(name)
        # An object that was only described cannot be made again. `require_same_arguments` notices another one.
        if DESCRIBED in repr(value) or not (takes_any if parameter is None else value != plain(parameter.default)):
            continue
        is_tuple = parameter and (isinstance(parameter.default, tuple) or "tuple" in str(parameter.annotation).lower())
        arguments[name] = tuple(value) if is_tuple and isinstance(value, list) else value
    return partial(factory, **arguments)


def arguments_of(objective: Objective, factory: ObjectiveFactory) -> dict[str, Any]:
    """Return the settings to record: the constructor's arguments, and those that were bound to a function."""
    bound = factory.keywords if isinstance(factory, partial) and not class_of(factory) else {}
    return objective.__dict__.get("_arguments", {}) | ({FUNCTION: plain(bound)} if bound else {})


def require_same_arguments(objective: Objective, factory: ObjectiveFactory, settings: Settings) -> None:
    """Refuse an objective whose class or arguments differ from a run's. Older runs have recorded neither."""
    was = str(settings.algo.get(TARGET, settings.algo_name)).rpartition(".")[2]
    before = {"objective": was} | dotted(settings.algo, "algo.") if settings.algo else {}
    now = {"objective": type(objective).__name__} | dotted(arguments_of(objective, factory), "algo.")
    for key in before:
        if now.get(key, before[key]) != before[key]:
            raise RlpipeError(
                f"{key} cannot change here: the run has {before[key]}, and this objective has {now[key]}. Give the "
                f"run's own, as with functools.partial, or start a new run with init={settings.out}"
            )


def named_factory(target: Any) -> ObjectiveFactory:
    """Import the class or the function that a command names for an objective that was made in Python."""
    return _imported(f"algo.{TARGET}", str(target))


def encoder_settings(encoder: Encoder, own: type | None = None) -> EncoderSettings | None:
    """Return what a profile tells an objective about its image encoder. `own` stands for the class that is named."""
    if encoder.name is None and not encoder.kwargs:
        return None
    name = own or (_imported("encoder.name", str(encoder.name)) if encoder.is_import else encoder.name)
    return EncoderSettings(name, encoder.kwargs)


def objective_class(algo: Mapping[str, Any]) -> type[Objective]:
    found = _imported(f"algo.{TARGET}", str(algo.get(TARGET)))
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise RlpipeError(f"algo.{TARGET}={algo[TARGET]} is not a subclass of rlpipe.objectives.Objective")
    return found


def _imported(key: str, target: str) -> Any:
    module, _, name = target.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        where = "Its module must be in the working directory, on PYTHONPATH, or in the folder given as --config-dir"
        raise RlpipeError(f"cannot import {key}={target}: {error}. {where}") from error


def build_objective(algo: Mapping[str, Any], profile: Profile) -> Objective:
    """Call the class that `_target_` names with the other settings, checked against its annotations."""
    kind = objective_class(algo)
    objective = kind.__new__(kind)
    constructor: Callable[..., None] = kind.__init__
    checks = validate_call(config=ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False))
    own = kind.__module__.startswith("rlpipe.")
    with explained("algo."), _within_limits(algo, objective) if own else nullcontext():
        checks(constructor)(objective, profile, **{key: algo[key] for key in algo if key != TARGET})
    objective.__dict__["_reward_scale"] = profile.reward_scale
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
    for name, parameter in parameters_of(type(objective)).items():
        if isinstance(algo.get(name), int) and algo[name] >= 2**63 and "float" not in str(parameter.annotation):
            raise RlpipeError(f"algo.{name}={algo[name]} is too large: a count must be below 2**63")
