"""Load the policy of a run. Classes of the user's own come from the caller, and never from the folder."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensordict.nn import TensorDictModuleBase
from torch import nn

from rlpipe.config.settings import TARGET
from rlpipe.config.trust import require_consent
from rlpipe.errors import RlpipeError
from rlpipe.policies.private_rng import PrivateRandomNumbers
from rlpipe.policies.profile import Profile
from rlpipe.policies.stored import acting_names, rebuild
from rlpipe.runs.folder import RunFolder
from rlpipe.runs.isolation import torch_defaults
from rlpipe.runs.objective import (
    ObjectiveFactory,
    build_objective,
    call_factory,
    encoder_settings,
    named_factory,
    require_same_arguments,
    with_recorded_settings,
)
from rlpipe.training.checkpoints import Checkpoint

OWN_CLASSES = (f"algo.{TARGET}", "encoder.name")
"""The settings with which a command names the user's own classes."""


def load_policy(
    run_folder: str | os.PathLike[str],
    checkpoint: str | int = "last",
    *,
    into: TensorDictModuleBase | None = None,
    objective: ObjectiveFactory | None = None,
    encoder: type[nn.Module] | None = None,
    **acting: Any,
) -> TensorDictModuleBase:
    """Return a run's policy on the CPU: a raw `observation` in, the environment's greedy `action` out.

    Args:
        run_folder: The run's `out`.
        checkpoint: `last`, `best` or a step.
        into: A module that you have built, to load the weights into.
        objective: Your own algorithm's class or function, if the policy has networks of yours. A class is given the
            settings that the run has recorded.
        encoder: Your own encoder's class, if the run has one.
        acting: Other values for `execute`, `ensemble`, `realtime`, `sampler`, `sampling_steps`, `plan`,
            `samples`, `iterations`, `prior` or `target_return`, where the policy has them.
    """
    folder = RunFolder(os.fspath(run_folder))
    stored = folder.checkpoints.load(checkpoint)
    if into is None:
        return _rebuilt(folder, stored, acting, {}, objective, encoder)[0]
    if changes := [*acting, *["objective"] * bool(objective), *["encoder"] * bool(encoder)]:
        raise RlpipeError(f"{', '.join(changes)} cannot change in a policy that is already built")
    into.load_state_dict(stored["policy"]["weights"])
    return into.eval().requires_grad_(False)


def open_policy(
    path: Path, checkpoint: str | int, overrides: Mapping[str, Any]
) -> tuple[TensorDictModuleBase, int, Profile | None]:
    """Return a policy as a command's overrides ask for it, its step, and its profile if it has the user's classes."""
    folder = RunFolder(path)
    stored = folder.checkpoints.load(checkpoint)
    named = {key: overrides[key] for key in OWN_CLASSES if key in overrides}
    policy, profile = _rebuilt(folder, stored, acting_in(overrides), named)
    return policy, stored["step"], profile


def acting_in(overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {name: overrides[f"algo.{name}"] for name in acting_names() if f"algo.{name}" in overrides}


@torch_defaults()
def _rebuilt(
    folder: RunFolder,
    stored: Checkpoint,
    acting: Mapping[str, Any],
    named: Mapping[str, Any],
    factory: ObjectiveFactory | None = None,
    encoder: type | None = None,
) -> tuple[TensorDictModuleBase, Profile | None]:
    description, weights = stored["policy"]["description"], stored["policy"]["weights"]
    if description is not None:
        return rebuild(description, weights, acting).eval().requires_grad_(False), None

    settings = folder.recorded()
    if unknown := [name for name in acting if name not in settings.algo or name not in acting_names()]:
        raise RlpipeError(f"{unknown[0]} cannot change in this policy")
    if factory is None and TARGET not in settings.algo and f"algo.{TARGET}" in named:
        factory, named = (
            named_factory(named[f"algo.{TARGET}"]),
            {key: named[key] for key in named if key[:5] != "algo."},
        )
    settings = settings.replace({**named, **{f"algo.{name}": value for name, value in acting.items()}})
    advice = (
        "In Python, give them to rlpipe.load_policy as objective= or encoder=, or build the policy and give it as into="
    )
    if factory is None and TARGET not in settings.algo:
        raise RlpipeError(
            f"this policy has classes that are not rlpipe's, from the objective {settings.algo_name}. "
            f"To a command, add algo.{TARGET}=MODULE.NAME, the class or the function that made it. {advice}"
        )
    try:
        require_consent(settings, named, ("algo",) * (factory is None) + ("encoder",) * (encoder is None))
    except RlpipeError as error:
        raise RlpipeError(f"this policy has classes that are not rlpipe's. {advice}. For a command: {error}") from error
    profile = replace(_profile(stored), encoder=encoder_settings(settings.encoder, encoder))
    with PrivateRandomNumbers(settings.seed):  # random constants outside the weights come out as in training
        if factory is None:
            objective = build_objective(settings.algo, profile)
        else:
            objective = call_factory(factory := with_recorded_settings(factory, settings.algo), profile)
            require_same_arguments(objective, factory, settings)
    try:
        objective.policy.load_state_dict(weights)
        if "training" in stored:  # a policy may call modules that it does not own
            objective.load_state_dict(stored["training"]["objective"])
    except RuntimeError as error:
        raise RlpipeError(f"{type(objective).__name__} does not fit the weights of {folder.path}: {error}") from error
    return objective.eval().requires_grad_(False).policy, profile


def _profile(stored: Checkpoint) -> Profile:
    """A checkpoint that holds no profile still tells the shapes of flat observations and continuous actions."""
    weights = stored["policy"]["weights"]
    try:
        if "profile" in stored:
            return Profile.from_plain(stored["profile"])
        mean, std, low, high = (weights[f"module.{name}"] for name in ("mean", "std", "action_low", "action_high"))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise RlpipeError(
            "this checkpoint does not describe its data. Resume the run once, or use load_policy(..., into=policy)"
        ) from error
    return Profile(observation_mean=mean, observation_std=std, action_low=low, action_high=high, return_span=1.0)
