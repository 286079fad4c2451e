"""Open a run's data, and make an objective that fits it and the environment."""

import logging
import random
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch
from torchrl.data import TensorDictReplayBuffer

from rlpipe import schema
from rlpipe.envs.make import make_env
from rlpipe.envs.observing import require_equal_spaces
from rlpipe.errors import RlpipeError
from rlpipe.experiments import config, phases
from rlpipe.experiments.algorithms import build_objective, objective_class
from rlpipe.experiments.dataset import Dataset, open_dataset
from rlpipe.experiments.profiling import profile_of_env, profile_of_tables, warn_if_out_of_bounds
from rlpipe.experiments.recorded_env import adopt_env
from rlpipe.experiments.settings import Settings
from rlpipe.objectives import Objective
from rlpipe.policies.profile import Profile

log = logging.getLogger(__name__)

ObjectiveFactory = Callable[[Profile], Objective]


def _make_objective(settings: Settings, profile: Profile, factory: ObjectiveFactory | None) -> Objective:
    random.seed(settings.seed)
    np.random.seed(settings.seed)  # noqa: NPY002
    torch.manual_seed(settings.seed)
    if factory is None:
        return build_objective(settings.algo, profile)
    objective = factory(profile)
    settings.algo_name, settings.algo = type(objective).__name__, {}
    return objective


def prepare(
    settings: Settings, data: TensorDictReplayBuffer | None, factory: ObjectiveFactory | None
) -> tuple[Dataset | None, Profile, Objective]:
    if factory is None and not settings.algo:
        raise RlpipeError("this run's objective was made in Python: resume it with rlpipe.fit(..., objective=...)")
    images = factory is not None or objective_class(settings.algo).reads_images
    with ExitStack() as stack:
        # Before the data: a missing simulator should not wait for frames to be decoded.
        envs = [stack.enter_context(make_env(spec)) for spec in settings.env.specs]
        require_equal_spaces(envs, settings.env.ids)
        action, dataset = settings.action, None
        if data is not None or phases.needs_data(settings):
            dataset = open_dataset(settings, data, images=images)
            wanted = settings.eval.episodes or settings.online.steps
            free = settings.task == config.CUSTOM and not settings.has_simulator and not settings.resume
            if wanted and free and (env := adopt_env(settings, dataset.table, images=images)):
                envs = [stack.enter_context(env)]
        phases.require_env(settings)
        if dataset:
            profile = profile_of_tables(
                dataset.tables(), envs[0] if envs else None, **action.model_dump(), images=images, episodes=dataset.best
            )
            if profile.action_low is not None and profile.action_high is not None:
                table = dataset.table
                warn_if_out_of_bounds(
                    table.columns[schema.ACTION], profile.action_low, profile.action_high, source=table.source
                )
        else:
            cameras, size = settings.data.cameras, settings.data.image_size
            profile = profile_of_env(envs[0], action.low, action.high, cameras=cameras, image_size=size, images=images)
    profile = replace(profile, envs=settings.env.ids)
    if schema.OBSERVATION not in profile.inputs:
        inputs = ", ".join(f"{'/'.join(key[1:])} {shape}" for key, shape in profile.inputs.items())
        log.info("The policy takes: %s%s", inputs, "" if images else f" ({settings.algo_name} reads no images)")
    return dataset, profile, _make_objective(settings, profile, factory)
