"""Settle a run's settings, open its data, and make an objective that fits it and the environment."""

import logging
import random
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torchrl.data import TensorDictReplayBuffer

from rlpipe import schema
from rlpipe.buffers.table import Table
from rlpipe.config import compose
from rlpipe.config.settings import Settings
from rlpipe.data.fingerprints import InfoHashes
from rlpipe.envs.make import make_env
from rlpipe.envs.observing import require_equal_spaces
from rlpipe.errors import RlpipeError
from rlpipe.hub import is_hub_id
from rlpipe.objectives import Objective
from rlpipe.policies.profile import Profile
from rlpipe.runs import phases
from rlpipe.runs.context import RunContext
from rlpipe.runs.dataset import Dataset, open_dataset, split, windows_for
from rlpipe.runs.objective import build_objective, objective_class
from rlpipe.runs.profile import profile_of_env, profile_of_tables, warn_if_out_of_bounds
from rlpipe.runs.recorded_env import adopt_env
from rlpipe.tasks import TASKS, is_minari_id
from rlpipe.training.checkpoints import Fingerprints
from rlpipe.training.compile.tracing import WORTH_COMPILING, has_compiler
from rlpipe.training.distributed import Ranks
from rlpipe.training.precision import Precision, choose_device

log = logging.getLogger(__name__)

ObjectiveFactory = Callable[[Profile], Objective]


def seeded_objective(settings: Settings, profile: Profile, factory: ObjectiveFactory | None) -> Objective:
    random.seed(settings.seed)
    np.random.seed(settings.seed)  # noqa: NPY002
    torch.manual_seed(settings.seed)
    if factory is None:
        return build_objective(settings.algo, profile)
    objective = factory(profile)
    settings.algo_name, settings.algo = type(objective).__name__, {}
    return objective


def prepare(
    settings: Settings, data: TensorDictReplayBuffer | None, factory: ObjectiveFactory | None, ranks: Ranks = Ranks()
) -> tuple[RunContext, Objective]:
    """This fills in the settings that were left to depend on others, or on the data."""
    precision = Precision(choose_device(settings.device, None if ranks.world_size == 1 else ranks.local), settings.amp)
    phases.settle(settings, data_given=data is not None or settings.data.path is not None)
    capture = settings.cuda.graph and precision.device.type == "cuda"
    settings.compile = _choose_compile(settings, capture=capture)
    infos = InfoHashes()
    dataset, profile = _open(settings, data, factory, infos)
    objective = seeded_objective(settings, profile, factory)
    recorded, fingerprints = None, Fingerprints()
    if dataset:
        recorded = split(dataset, windows_for(objective, profile, dataset.table), settings)
        fingerprints = Fingerprints(dataset.fingerprint, infos.of(recorded.windows.keys))
    return RunContext(precision, dataset, profile, recorded, ranks, capture, fingerprints), objective


def _open(
    settings: Settings, data: TensorDictReplayBuffer | None, factory: ObjectiveFactory | None, infos: InfoHashes
) -> tuple[Dataset | None, Profile]:
    def hashed(table: Table) -> Table:
        infos.add(table.columns)
        return table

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
            free = settings.task == compose.CUSTOM and not settings.has_simulator and not settings.resume
            if wanted and free and (env := adopt_env(settings, dataset.table, images=images)):
                envs = [stack.enter_context(env)]
        phases.require_env(settings)
        if dataset:
            tables = map(hashed, dataset.tables())
            profile = profile_of_tables(
                tables, envs[0] if envs else None, **action.model_dump(), images=images, episodes=dataset.best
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
    return dataset, profile


def with_absolute_paths(settings: Settings) -> Settings:
    """Let the run resume from any working directory."""
    settings = settings.model_copy(deep=True)
    if sources := settings.data.path:
        found = [each if _is_name(each) else _absolute(each) for each in settings.data.sources]
        settings.data.path = found[0] if isinstance(sources, str) else found
    if settings.init is not None:
        settings.init = _absolute(settings.init)
    if isinstance(table := settings.algo.get("table"), str):
        settings.algo["table"] = _absolute(table)
    settings.eval.policies = {name: _absolute(folder) for name, folder in settings.eval.policies.items()}
    return settings


def _is_name(source: str) -> bool:
    return is_hub_id(source) or is_minari_id(source) or (source in TASKS and not Path(source).exists())


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _choose_compile(settings: Settings, *, capture: bool) -> bool:
    if capture and not settings.compile:
        raise RlpipeError("cuda.graph=true captures the compiled update. Add compile=true")
    if settings.compile is True and not has_compiler():
        raise RlpipeError("compile=true needs a C++ compiler. Install g++, or use compile=false")
    if settings.compile != "auto":
        choice, reason = settings.compile, "as recorded" if settings.resume else "as asked"
    elif capture:
        choice, reason = True, "cuda.graph=true"
    elif phases.updates(settings) < WORTH_COMPILING:
        choice, reason = False, f"compile=auto; fewer than {WORTH_COMPILING:,} updates would not repay compiling"
    else:
        choice = has_compiler()
        reason = "compile=auto; the run is long enough" if choice else "compile=auto; no C++ compiler, such as g++"
    log.info("Running %s (%s)", "compiled" if choice else "eager", reason)
    return choice
