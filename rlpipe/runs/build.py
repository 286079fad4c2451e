"""Build runs from their settings. One run, several seeds, a sweep's job and each rank of torchrun all start here."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch

from rlpipe import schema
from rlpipe.buffers.samplers import Sampler
from rlpipe.buffers.shards import ShardSampler
from rlpipe.config.compose import CUSTOM
from rlpipe.config.resolve import resolve
from rlpipe.config.settings import Settings, dotted
from rlpipe.envs.make import make_env
from rlpipe.envs.observing import require_equal_spaces
from rlpipe.errors import RlpipeError
from rlpipe.objectives import Objective
from rlpipe.policies.profile import Profile
from rlpipe.runs import resume
from rlpipe.runs.context import FitArguments, RunContext
from rlpipe.runs.dataset import Dataset, default_holdout, open_dataset, windows_for
from rlpipe.runs.evaluate import make_evaluator, make_validation
from rlpipe.runs.folder import RunFolder, new_folder
from rlpipe.runs.objective import objective_class, seeded_objective
from rlpipe.runs.phases import make_phases, offline_sampler
from rlpipe.runs.profile import profile_of_env, profile_of_tables, warn_if_out_of_bounds
from rlpipe.runs.recorded_env import with_recorded_env
from rlpipe.runs.run import Run
from rlpipe.training.checkpoints import Fingerprints
from rlpipe.training.distributed import Ranks
from rlpipe.training.distributed_trainer import DistributedTrainer
from rlpipe.training.hook import Hook
from rlpipe.training.hooks.checkpointing import SaveCheckpoints
from rlpipe.training.hooks.curves import DrawCurves
from rlpipe.training.hooks.evaluation import Evaluate
from rlpipe.training.hooks.garbage import CollectGarbage
from rlpipe.training.hooks.logs import ForwardMetrics, LogMetrics
from rlpipe.training.hooks.stopping import StopAt
from rlpipe.training.precision import Precision, choose_device
from rlpipe.training.trainer import Trainer
from rlpipe.training.updater import OptimizerOverrides

log = logging.getLogger(__name__)

PER_SEED = {"seed", "out", "resume", "init"}


def build_runs(first: Settings, given: FitArguments, others: Iterable[Settings] = ()) -> Iterator[Run]:
    """Yield the run of `first`, and then those of other seeds, which share its data and all but `PER_SEED`.

    This validates everything and creates no folder. The caller closes each run's resources.
    """
    ranks = Ranks.of_launcher()
    device = choose_device(first.device, ranks.local if ranks.world_size > 1 else None)
    precision = Precision(device, first.amp)
    settings = resolve(first, data_given=given.data is not None, on_gpu=device.type == "cuda")
    _join(ranks, settings, device)

    # The data
    settings, dataset, profile = _open_data(settings, given)

    # The objective
    objective = seeded_objective(settings, profile, given.objective)
    if given.objective:
        settings = settings.replace({"algo_name": type(objective).__name__, "algo": {}})
    held_out = untrained = torch.empty(0, dtype=torch.int64)
    fingerprints = Fingerprints()
    if dataset:
        windows = windows_for(objective, profile, dataset.table)
        if (share := settings.data.holdout) is None:
            share = default_holdout(dataset, windows, has_simulator=settings.has_simulator)
        settings, held_out = settings.replace({"data.holdout": share}), dataset.held_out(share)
        untrained = dataset.untrained(held_out)
        fingerprints = Fingerprints(dataset.fingerprint, dataset.info_hashes.of(windows.keys))
    context = RunContext(precision, ranks, profile, dataset, held_out, untrained)
    sampler: Sampler | None = offline_sampler(settings, objective, context)
    if isinstance(sampler, ShardSampler):
        settings = settings.replace({"data.window_steps": sampler.every})

    for number, seed in enumerate(chain([first], others)):
        settings = settings.replace(seed.model_dump(include=PER_SEED))
        if number:
            objective = seeded_objective(settings, profile, given.objective)
            sampler = sampler if sampler and sampler.stateless else offline_sampler(settings, objective, context)
        folder = RunFolder(settings.out or new_folder(settings))
        with ExitStack() as exits:
            # The hooks
            hooks = list(given.hooks)
            if ranks.is_main:
                hooks = _hooks(settings, folder, objective, context, fingerprints, hooks, exits)

            # The trainer
            trainer = (Trainer if ranks.world_size == 1 else DistributedTrainer)(
                objective,
                make_phases(settings, objective, context, sampler, exits),
                precision,
                seed=settings.seed,
                overrides=OptimizerOverrides(settings.train.clip, settings.train.schedule, settings.train.warmup),
                compile=bool(settings.compile),
                capture=settings.cuda.graph and device.type == "cuda",
                hooks=hooks,
                ranks=ranks,
            )
            if settings.resume:
                exits.enter_context(folder.claimed(new=False) if ranks.is_main else nullcontext())
                resume.restore(trainer, settings, dataset, fingerprints)
            else:
                resume.initialise(objective, settings, dataset)
            _require_agreement(ranks, settings, fingerprints, trainer.step)
            run = Run(settings, folder, dataset, trainer, exits.pop_all())
        yield run


def _open_data(settings: Settings, given: FitArguments) -> tuple[Settings, Dataset | None, Profile]:
    """Load the data and measure it. The settings gain the environment that the data names, if they have none."""
    if given.objective is None and not settings.algo:
        raise RlpipeError("this run's objective was made in Python: resume it with rlpipe.fit(..., objective=...)")
    images = given.objective is not None or objective_class(settings.algo).reads_images
    with ExitStack() as stack:
        # Before the data: a missing simulator should not wait for frames to be decoded.
        envs = [stack.enter_context(make_env(spec)) for spec in settings.env.specs]
        require_equal_spaces(envs, settings.env.ids)
        action, dataset = settings.action, None
        if given.data is not None or settings.needs_data:
            dataset = open_dataset(settings, given.data, images=images)
            wanted = settings.eval.episodes or settings.online.steps
            if wanted and settings.task == CUSTOM and not settings.has_simulator and not settings.resume:
                settings = with_recorded_env(settings, dataset.table, images=images)
                envs = [stack.enter_context(make_env(spec)) for spec in settings.env.specs]
        if settings.online.steps and not envs:
            raise RlpipeError(f"online.steps needs an environment, and task={settings.task} has none. Add env.id=NAME")
        if dataset:
            env = envs[0] if envs else None
            profile = profile_of_tables(
                dataset.scan(), env, **action.model_dump(), images=images, episodes=dataset.best
            )
            if profile.action_low is not None and profile.action_high is not None:
                actions, source = dataset.table.columns[schema.ACTION], dataset.table.source
                warn_if_out_of_bounds(actions, profile.action_low, profile.action_high, source=source)
        else:
            cameras, size = settings.data.cameras, settings.data.image_size
            profile = profile_of_env(envs[0], action.low, action.high, cameras=cameras, image_size=size, images=images)
    if schema.OBSERVATION not in profile.inputs:
        inputs = ", ".join(f"{'/'.join(key[1:])} {shape}" for key, shape in profile.inputs.items())
        log.info("The policy takes: %s%s", inputs, "" if images else f" ({settings.algo_name} reads no images)")
    return settings, dataset, replace(profile, envs=settings.env.ids)


def _hooks(
    settings: Settings,
    folder: RunFolder,
    objective: Objective,
    context: RunContext,
    fingerprints: Fingerprints,
    users: Sequence[Hook],
    exits: ExitStack,
) -> list[Hook]:
    """Return the hooks of the main rank, in the order in which they run."""
    hooks: list[Hook] = [LogMetrics(folder.metrics, every=settings.log.every)]
    if evaluator := make_evaluator(settings):
        exits.enter_context(closing(evaluator))
        wanted = settings.eval
        if wanted.env is not None:
            evaluator.require_fit(objective.policy)
        hooks.append(Evaluate(evaluator, folder.checkpoints, folder.videos, every=wanted.every, video=wanted.video))
    if context.dataset and len(context.held_out):
        windows = windows_for(objective, context.profile, context.dataset.table)
        hooks.append(make_validation(settings, folder, windows, context.held_out, decides_best=not evaluator))
    if settings.stop.metric:
        hooks.append(StopAt(**settings.stop.model_dump()))
    hooks += users
    if service := settings.log.logger:
        hooks.append(ForwardMetrics(service, folder.path, project=settings.log.project, config=settings.model_dump()))
    every, keep = settings.checkpoint.every, settings.checkpoint.keep
    subject = ", ".join(settings.env.ids) if settings.task == CUSTOM else settings.task
    sources = ", ".join(Path(each).name for each in settings.data.sources[:3])
    title = f"{settings.algo_name} on {sources or subject or 'its data'}"
    seldom = max(every, settings.eval.every, 1000)
    return [
        *hooks,
        SaveCheckpoints(folder.checkpoints, every=every, keep=keep, fingerprints=fingerprints),
        DrawCurves(folder.metrics, folder.curves, title=title, every=seldom),
        CollectGarbage(every=seldom),
    ]


def _join(ranks: Ranks, settings: Settings, device: torch.device) -> None:
    if ranks.world_size > 1 and settings.online.steps:
        raise RlpipeError("online training runs in one process. Start it without torchrun")
    if (size := settings.train.batch_size) % ranks.world_size:
        raise RlpipeError(f"train.batch_size={size} cannot be split among {ranks.world_size} ranks")
    ranks.join(device)


def _require_agreement(ranks: Ranks, settings: Settings, fingerprints: Fingerprints, step: int) -> None:
    own = dotted(settings.model_dump())
    own = {key: own[key] for key in own if key not in ("out", "resume", "init", "data.path")}  # machines may differ
    own |= {"the data's hash": fingerprints.rows, "the checkpoint's step": step}
    own |= {f"the hash of {name}": each for name, each in fingerprints.infos.items()}
    main, *others = ranks.all_gather_object(own)
    for rank, other in enumerate(others, start=1):
        for key in main | other:
            if main.get(key) != other.get(key):
                found = f"{main.get(key)} on rank 0 and {other.get(key)} on rank {rank}"
                raise RlpipeError(f"all ranks train one run, but {key} is {found}")
