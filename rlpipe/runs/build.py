"""Build runs from their settings. One run, several seeds, a sweep's job and each rank of torchrun all start here."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from rlpipe.buffers.shards import ShardSampler
from rlpipe.config.compose import CUSTOM
from rlpipe.config.resolve import resolve, with_compile_decided
from rlpipe.config.settings import Settings, dotted
from rlpipe.config.unused import warn_of_unused
from rlpipe.envs.observing import needs_a_task
from rlpipe.errors import RlpipeError
from rlpipe.objectives import Objective
from rlpipe.runs import resume
from rlpipe.runs.context import FitArguments, RunContext
from rlpipe.runs.dataset import windows_for
from rlpipe.runs.evaluate import make_evaluator, make_validation
from rlpipe.runs.features import use_cached_features
from rlpipe.runs.folder import RunFolder, new_folder
from rlpipe.runs.inputs import make_objective_for, open_data
from rlpipe.runs.objective import seeded_objective
from rlpipe.runs.phases import make_phases, offline_sampler
from rlpipe.runs.run import Run
from rlpipe.training.allocator import keeping_freed_memory
from rlpipe.training.checkpoints import Fingerprints
from rlpipe.training.devices import choose_device, cuda_backends
from rlpipe.training.distributed import Ranks
from rlpipe.training.distributed_trainer import DistributedTrainer
from rlpipe.training.hook import Hook
from rlpipe.training.hooks.checkpointing import SaveCheckpoints
from rlpipe.training.hooks.curves import CollectGarbage, DrawCurves
from rlpipe.training.hooks.evaluation import Evaluate
from rlpipe.training.hooks.logs import ForwardMetrics, LogMetrics
from rlpipe.training.hooks.stopping import StopAt
from rlpipe.training.phases import Phase
from rlpipe.training.precision import Precision
from rlpipe.training.trainer import Trainer
from rlpipe.training.update_cost import matmul_operations
from rlpipe.training.updater import OptimizerOverrides

PER_SEED = {"seed", "out", "resume", "init"}


def build_runs(first: Settings, given: FitArguments, others: Iterable[Settings] = ()) -> Iterator[Run]:
    """Yield the run of `first`, and then those of other seeds, which share its data and all but `PER_SEED`.

    This validates everything and creates no folder. The caller closes each run's resources.
    """
    ranks = Ranks.of_launcher()
    device = choose_device(first.device, ranks.local if ranks.world_size > 1 else None)
    precision = Precision(device, first.amp)
    settings = resolve(first, data_given=given.data is not None, own_objective=given.objective is not None)
    _join(ranks, settings, device)

    with ExitStack() as exits:
        # The data
        settings, dataset, envs = open_data(settings, given, exits)
        # The objective
        settings, objective, profile, held_out, untrained = make_objective_for(settings, given, dataset, envs)
    pixels = sum(math.prod(camera.size) for camera in profile.cameras.values())
    context = RunContext(precision, ranks, given, profile, dataset, held_out, untrained)
    sampler = offline_sampler(settings, objective, context)
    if isinstance(sampler, ShardSampler):
        settings = settings.replace({"data.window_steps": sampler.every})
    fingerprints = Fingerprints()
    if dataset and sampler:
        fingerprints = dataset.fingerprints(sampler.windows.keys, profile.instructions)
    has = {"data": bool(dataset), "cameras": bool(profile.cameras), "discrete": bool(profile.action_count)}
    warn_of_unused(settings, given.typed, **has, on_gpu=device.type == "cuda")

    for number, seed in enumerate(chain([first], others)):
        settings = settings.replace(seed.model_dump(include=PER_SEED))
        if number:
            objective = seeded_objective(settings, profile, given.objective)
            sampler = sampler if sampler and sampler.stateless else offline_sampler(settings, objective, context)
        folder = RunFolder(settings.out or new_folder(settings))
        with ExitStack() as exits:
            phases = make_phases(settings, objective, context, sampler, exits)
            if not number:
                operations = partial(_operations, objective, phases[0])
                settings = with_compile_decided(settings, device=device.type, pixels=pixels, operations=operations)

            # The hooks
            hooks = list(given.hooks)
            if ranks.is_main:
                hooks = _hooks(settings, folder, objective, context, fingerprints, hooks, exits)

            # The trainer
            if device.type == "cuda":
                exits.enter_context(cuda_backends(**settings.cuda.model_dump(include={"tf32", "cudnn_benchmark"})))
            trainer = (Trainer if ranks.world_size == 1 else DistributedTrainer)(
                objective,
                phases,
                precision,
                profile=objective.__dict__.get("_profile", profile),
                seed=settings.seed,
                overrides=_optimizer_overrides(settings),
                compile=bool(settings.compile),
                capture=settings.cuda.graph and device.type == "cuda",
                hooks=hooks,
                ranks=ranks,
            )
            if settings.resume:
                exits.enter_context(folder.lock(new=False) if ranks.is_main else nullcontext())
                resume.restore(trainer, settings, dataset, fingerprints)
            else:
                resume.initialise(objective, settings, dataset)
            use_cached_features(settings, objective, context, sampler)
            if device.type == "cpu" and not isinstance(sampler, ShardSampler):  # shards are there to bound memory
                exits.enter_context(keeping_freed_memory())
            _require_agreement(ranks, settings, fingerprints, trainer.step)
            run = Run(settings, folder, dataset, trainer, exits.pop_all())
        yield run


def _operations(objective: Objective, phase: Phase) -> float:
    return matmul_operations(objective, phase.batches.example())


def _optimizer_overrides(settings: Settings) -> OptimizerOverrides:
    train, restarts = settings.train, settings.online.steps and settings.online.schedule == "restart"
    return OptimizerOverrides(train.clip, train.schedule, train.warmup, train.steps if restarts else None, train.ema)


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
    if evaluator := make_evaluator(settings, context.given.env_specs(settings)):
        exits.enter_context(closing(evaluator))
        wanted = settings.eval
        if wanted.env is not None or wanted.delay or needs_a_task(objective.policy):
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
    own = {
        key: own[key] for key in own if key not in ("out", "resume", "init", "data.path", "data.revisions")
    }  # machines may differ
    own |= {"the data's hash": fingerprints.rows, "the checkpoint's step": step}
    own |= {f"the hash of {name}": each for name, each in fingerprints.infos.items()}
    main, *others = ranks.all_gather_object(own)
    for rank, other in enumerate(others, start=1):
        for key in main | other:
            if main.get(key) != other.get(key):
                found = f"{main.get(key)} on rank 0 and {other.get(key)} on rank {rank}"
                raise RlpipeError(f"all ranks train one run, but {key} is {found}")
