"""Open a run's data and environments, and make an objective that fits both."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
import torch
from torch import Tensor

from rlpipe import schema
from rlpipe.config.compose import CUSTOM
from rlpipe.config.settings import TARGET, Settings
from rlpipe.data.validation import NoState
from rlpipe.envs.make import check_env, make_env
from rlpipe.envs.observing import require_equal_spaces
from rlpipe.errors import RlpipeError
from rlpipe.objectives import Objective
from rlpipe.policies.profile import Profile
from rlpipe.policies.scaling import replace_statistics
from rlpipe.runs import tables
from rlpipe.runs.context import FitArguments
from rlpipe.runs.dataset import DEFAULT_HOLDOUT, Dataset, ShardedDataset, open_dataset, windows_for
from rlpipe.runs.features import frozen_encoders
from rlpipe.runs.language import language_fields, with_language
from rlpipe.runs.objective import (
    ObjectiveFactory,
    arguments_of,
    class_of,
    encoder_settings,
    objective_class,
    require_same_arguments,
    seeded_objective,
)
from rlpipe.runs.profile import profile_of_env, profile_of_tables, warn_if_out_of_bounds
from rlpipe.runs.recorded_env import with_recorded_env
from rlpipe.runs.resume import columns_read
from rlpipe.runs.scaling import with_scaling

log = logging.getLogger(__name__)

_SIDE_PER_SHIFTED_PIXEL = 21  # 4 pixels of 84, as in DrQ


def open_data(
    settings: Settings, given: FitArguments, exits: ExitStack
) -> tuple[Settings, Dataset | None, Sequence[gymnasium.Env]]:
    """Return the data and the environments. The settings gain what the data decides: cameras, and an environment."""
    envs = _make_envs(settings, given, exits)  # first, so that a missing simulator does not wait for frames to decode
    dataset, (images, can_read_images) = None, reads_images(settings, given)
    if given.data is not None or settings.needs_data:
        try:
            dataset = tables.open_coded(settings, given, envs, images=images)
        except NoState:
            if images or not can_read_images or settings.data.cameras is not None:
                raise
            dataset, images = open_dataset(settings, given.data, images=True), True
            settings = settings.replace({"data.cameras": list(dataset.table.cameras)})
        settings = settings.replace({"data.columns_read": columns_read(dataset)})
        if dataset.revisions:
            settings = settings.replace({"data.revisions": dataset.revisions})
        settings = tables.with_table_defaults(settings, given, dataset.table)
        wanted = settings.eval.episodes or settings.online.steps
        if wanted and settings.task == CUSTOM and not settings.has_simulator and not settings.resume:
            settings = with_recorded_env(settings, dataset.table, images=images)
            envs = _make_envs(settings, given, exits)
    if settings.online.steps and not envs:
        raise RlpipeError(f"online.steps needs an environment, and task={settings.task} has none. Add env.id=NAME")
    if envs and dataset and dataset.given and dataset.given.transformed:
        log.warning(
            "The buffer's transform does not apply to the environment. If it changes observations or actions, "
            "give an environment that does the same as env="
        )
    return tables.with_reward_scale(settings, dataset.table if dataset else None), dataset, envs


def reads_images(settings: Settings, given: FitArguments) -> tuple[bool, bool]:
    """Tell whether the algorithm is to read cameras, and whether it could. A function's objective is shown them all."""
    if given.objective is not None:
        made = class_of(given.objective)
        return made is None or not made.can_read_images or made.reads_images or bool(settings.data.cameras), True
    if TARGET not in settings.algo:
        raise RlpipeError(
            "this run's objective was made in Python. Resume it with rlpipe.fit(..., objective=...), "
            f"or name its class or function with algo.{TARGET}=MODULE.NAME"
        )
    kind = objective_class(settings.algo)
    if settings.data.cameras and not (kind.reads_images or kind.can_read_images):
        raise RlpipeError(f"{settings.algo_name} reads no images, so data.cameras cannot be used")
    return kind.reads_images or bool(settings.data.cameras), kind.can_read_images


def make_objective_for(
    settings: Settings, given: FitArguments, dataset: Dataset | None, envs: Sequence[gymnasium.Env]
) -> tuple[Settings, Objective, Profile, Tensor, Tensor]:
    """Return the settings that the objective decides, itself, its profile, and the held-out and untrained episodes."""
    kind = class_of(given.objective) if given.objective else objective_class(settings.algo)
    language = language_fields(settings, dataset, by_default=bool(kind and kind.reads_instructions))

    def measure(share: float) -> tuple[Profile, Tensor, Tensor]:
        held_out = dataset.held_out(share) if dataset else torch.empty(0, dtype=torch.int64)
        untrained = dataset.untrained(held_out) if dataset else held_out
        return with_language(_profile(settings, given, dataset, envs, untrained), language), held_out, untrained

    share = settings.data.holdout
    share = DEFAULT_HOLDOUT if share is None and isinstance(dataset, ShardedDataset) else share
    profile, held_out, untrained = measure(share or 0)
    objective = seeded_objective(settings, profile, given.objective)
    by_request = objective.can_read_images and not objective.reads_images
    if by_request and profile.cameras and profile.vector_inputs and not settings.data.cameras:
        profile = replace(profile, cameras={})  # only a function's objective gets here
        objective = seeded_objective(settings, profile, given.objective)

    # By default, only the finished objective tells whether to hold episodes out of the statistics that it was given.
    imitates = not any(schema.within(key, schema.NEXT_OBSERVATION) for key in objective.in_keys)
    if dataset and share is None and imitates and not settings.has_simulator:
        whole, (profile, held_out, untrained) = profile, measure(share := DEFAULT_HOLDOUT)
        profile = replace(profile, cameras=whole.cameras)
        if given.objective is None or class_of(given.objective):
            objective = seeded_objective(settings, profile, given.objective)
        else:  # a function's caller may have kept the one that it made
            replace_statistics(objective, whole, profile)

    if settings.data.normalize or settings.action.relative:  # only the objective tells how long a chunk is
        profile = with_scaling(profile, settings, dataset, untrained, objective.windows.get(schema.ACTION, [0]))
        objective = seeded_objective(settings, profile, given.objective)
    _require_support(settings, objective, profile)

    decided: dict[str, Any] = {"encoder.language": bool(language)} | ({"data.holdout": share or 0} if dataset else {})
    if profile.cameras and settings.encoder.shift is None:
        side = min(min(camera.size) for camera in profile.cameras.values())
        shifts = by_request and not imitates and not frozen_encoders(objective)
        decided["encoder.shift"] = round(side / _SIDE_PER_SHIFTED_PIXEL) if shifts else 0
    if dataset:
        windows_for(objective, profile, dataset.table)  # a missing key is a better message than any that follows
    _describe(settings, profile, dataset, untrained)
    if profile.reward_scale != 1 and schema.REWARD in objective.in_keys:
        log.info("Training multiplies the rewards by %.4g (data.reward_scale)", profile.reward_scale)
    settings = _with_own_settings(settings, objective, given.objective) if given.objective else settings
    return settings.replace(decided), objective, profile, held_out, untrained


def _require_support(settings: Settings, objective: Objective, profile: Profile) -> None:
    name = type(objective).__name__
    if profile.text_size and not getattr(objective.policy, "language", None):
        raise RlpipeError(f"{name} reads no instructions, so encoder.language must be false")
    if profile.relative_to and not getattr(objective.policy, "relative_to", None):
        raise RlpipeError(f"{name} cannot learn relative actions. flow, act and diffusion can")
    if settings.train.ema and settings.online.steps:
        raise RlpipeError("train.ema averages the weights of an offline run. Set online.steps=0 or train.ema=null")


def _make_envs(settings: Settings, given: FitArguments, exits: ExitStack) -> list[gymnasium.Env]:
    specs = given.env_specs(settings)
    envs = [exits.enter_context(make_env(spec)) for spec in specs]
    require_equal_spaces(envs, settings.env.ids)
    for env, spec in zip(envs, specs, strict=True):
        if spec.kwargs and not spec.factory:  # a function's may be a real robot, which must get no random action
            check_env(env, spec)
    return envs


def _profile(
    settings: Settings, given: FitArguments, dataset: Dataset | None, envs: Sequence[gymnasium.Env], untrained: Tensor
) -> Profile:
    action, data, (images, can_read_images) = settings.action, settings.data, reads_images(settings, given)
    if dataset is None:
        of_env = partial(
            profile_of_env, envs[0], action.low, action.high, cameras=data.cameras, image_size=data.image_size
        )
        profile = of_env(images=images)
        profile = profile if profile.inputs or not can_read_images else of_env(images=True)
    else:
        sharded = isinstance(dataset, ShardedDataset)
        profile = profile_of_tables(
            dataset.scan(),
            envs[0] if envs else None,
            **action.model_dump(include={"low", "high", "count"}),
            images=images,
            cameras=data.cameras,
            first_held_out=sharded and bool(len(untrained)),
            untrained=None if sharded else untrained,
        )
    logged = profile.logged_actions
    if settings.online.steps or len(logged or ()) == profile.action_count:
        logged = None
    profile = replace(profile, reward_scale=float(data.reward_scale or 1))
    return replace(profile, envs=settings.env.ids, logged_actions=logged, encoder=encoder_settings(settings.encoder))


def _describe(settings: Settings, profile: Profile, dataset: Dataset | None, untrained: Tensor) -> None:
    if schema.OBSERVATION not in profile.inputs:
        inputs = ", ".join(f"{'/'.join(key[1:])} {shape}" for key, shape in profile.inputs.items())
        log.info("The policy takes: %s%s", inputs, "" if profile.cameras else " (and no camera; see data.cameras)")
    if logged := profile.logged_actions:
        log.info("The data has %d of the %d actions, and the policy picks no other", len(logged), profile.action_count)
    if dataset and profile.action_low is not None and profile.action_high is not None:
        columns, source = dataset.table.columns, dataset.table.source
        actions = columns[schema.ACTION]
        actions = actions[~torch.isin(columns[schema.EPISODE], untrained)] if len(untrained) else actions
        warn_if_out_of_bounds(actions, profile.action_low, profile.action_high, source=source)


def _with_own_settings(settings: Settings, objective: Objective, factory: ObjectiveFactory) -> Settings:
    """Record the class and the arguments of an objective that was made in Python. A resumed run must keep both."""
    if settings.resume and settings.algo:
        require_same_arguments(objective, factory, settings)
        return settings
    return settings.replace({"algo_name": type(objective).__name__, "algo": arguments_of(objective, factory)})
