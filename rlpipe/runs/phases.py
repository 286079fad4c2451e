"""Make the samplers, and the offline and online phases, that a run's settings ask for."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial

import torch
from torch import Tensor

from rlpipe import schema
from rlpipe.buffers.augmentation import Augment, InstructionNoise, RandomShift
from rlpipe.buffers.batch_loader import BatchLoader, BatchTransform
from rlpipe.buffers.device_storage import DeviceStorage, fits
from rlpipe.buffers.given import TorchRLSampler
from rlpipe.buffers.hindsight import HindsightSampler
from rlpipe.buffers.mixture import MixtureSampler
from rlpipe.buffers.prioritized import PrioritizedSampler
from rlpipe.buffers.ring import Ring
from rlpipe.buffers.samplers import Sampler, usable_rows
from rlpipe.buffers.shards import ShardSampler
from rlpipe.buffers.table import Table
from rlpipe.buffers.transforms import scaled_rewards
from rlpipe.buffers.windows import Windows
from rlpipe.config.resolve import total_updates, update_schedule
from rlpipe.config.settings import Settings
from rlpipe.envs.collector import Collector
from rlpipe.errors import DataError, RlpipeError
from rlpipe.objectives import Objective
from rlpipe.runs.context import RunContext
from rlpipe.runs.dataset import ShardedDataset, windows_for
from rlpipe.runs.features import frozen_encoders
from rlpipe.schema import Share
from rlpipe.training.exploration import Explorer
from rlpipe.training.online import OnlinePhase
from rlpipe.training.phases import Phase

log = logging.getLogger(__name__)


def offline_sampler(settings: Settings, objective: Objective, context: RunContext) -> Sampler | None:
    """Return the sampler of the recorded rows, if the run has any."""
    if settings.replay.prioritized and schema.PRIORITY not in objective.out_keys:
        raise RlpipeError(f"{settings.algo_name} gives its rows no priorities, so replay.prioritized must be false")
    if (dataset := context.dataset) is None:
        return None
    windows_of = partial(windows_for, objective, context.profile)
    windows, device = windows_of(dataset.table), context.precision.device
    _require_known_envs(windows, settings.env.ids)
    if isinstance(dataset, ShardedDataset):
        if settings.replay.prioritized:
            raise RlpipeError("priorities would be lost whenever data.window moves on. Set replay.prioritized=false")
        every, steps = settings.data.window_steps, total_updates(settings)
        return ShardSampler(windows, dataset.shards, windows_of, every=every, steps=steps)
    rows = usable_rows(windows, context.untrained)
    if given := dataset.given:
        windows = windows.over(given.transformed.over(windows.storage)) if given.transformed else windows
        if given.sampler is None:
            sampler = _sampler(settings, windows, rows, dataset.table.shares)
        else:
            if settings.replay.prioritized:
                log.warning("The buffer's own sampler draws the recorded rows, so replay.* does not apply to them")
            prioritized, shared = schema.PRIORITY in objective.out_keys, context.given.several_seeds
            sampler = TorchRLSampler(windows, rows, given, prioritized=prioritized, shared=shared)
        sampler.uses_torch_rng = True
        return sampler
    on_host = objective.goals or frozen_encoders(objective)  # both are gathered there
    to_device = device.type == "cuda" and settings.cuda.table == "auto" and not on_host
    if to_device and (copy := _copy_on_device(windows, context)):
        windows, rows = windows.over(copy), rows.to(device)
    return _sampler(settings, windows, rows, dataset.table.shares)


def make_phases(
    settings: Settings, objective: Objective, context: RunContext, offline: Sampler | None, exits: ExitStack
) -> list[Phase]:
    profile, precision, ranks = context.profile, context.precision, context.ranks
    repeats = max(stage.repeats for stage in objective.stages())
    size = repeats * settings.train.batch_size
    if objective.goals:
        if settings.online.steps or offline is None:
            raise RlpipeError(f"{settings.algo_name} takes its goals from recorded episodes, so online.steps must be 0")
        offline = HindsightSampler(offline, objective.goals)

    transforms: list[BatchTransform] = [RandomShift(shift)] if (shift := settings.encoder.shift) else []
    if profile.reward_scale != 1:
        decimal = bool(profile.coding) and precision.device.type != "mps"  # it has no float64
        transforms.append(partial(scaled_rewards, profile.reward_scale, decimal=decimal))
    if profile.cameras and (amounts := settings.augment.of_frames):
        transforms.append(Augment(**amounts))
    if profile.instruction_embeddings is not None and (share := settings.augment.instruction):
        transforms.append(InstructionNoise(profile.instruction_embeddings, share))

    def loader(sizes: dict[Sampler, int]) -> BatchLoader:
        made = BatchLoader(
            sizes,
            seed=settings.seed,
            transforms=transforms,
            device=precision.device,
            rank=ranks.rank,
            world_size=ranks.world_size,
        )
        return exits.enter_context(closing(made))

    phases = [] if offline is None else [Phase(offline, loader({offline: size}), settings.train.steps)]
    if not settings.online.steps:
        return phases
    if offline and offline.prioritized != settings.replay.prioritized:
        wanted = str(offline.prioritized).lower()
        raise RlpipeError(f"online rows must be drawn as the buffer's sampler draws. Set replay.prioritized={wanted}")

    collector = exits.enter_context(closing(_collector(settings, context)))
    ring = _ring(settings, collector, context.dataset.table if context.dataset else None)
    online = _sampler(settings, windows_for(objective, profile, ring), None)
    if not online.windows.reads(schema.REWARD):
        log.warning("%s reads no rewards, so online it only imitates itself", settings.algo_name)
    rows, schedule = repeats * _online_rows(settings), update_schedule(settings)
    batches = loader({phase.sampler: size - rows for phase in phases} | {online: rows})
    explorer = Explorer(objective, profile, precision, random_steps=schedule.warmup * settings.starts_untrained)
    recorded = len(context.dataset.table) if context.dataset and settings.online.ratio == "uniform" else None
    start = settings.train.steps
    return [*phases, OnlinePhase(online, batches, collector, explorer, schedule, start=start, uniform_with=recorded)]


def _sampler(settings: Settings, windows: Windows, rows: Tensor | None, shares: Sequence[Share] = ()) -> Sampler:
    if shares and rows is not None:
        if settings.replay.prioritized:
            raise RlpipeError("the weights and the priorities would both choose rows. Set replay.prioritized=false")
        return MixtureSampler(windows, rows, shares)
    if not (replay := settings.replay).prioritized:
        return Sampler(windows, rows)
    betas = (replay.beta, replay.final_beta)
    return PrioritizedSampler(windows, rows, alpha=replay.alpha, betas=betas, steps=total_updates(settings))


def _copy_on_device(windows: Windows[Table], context: RunContext) -> DeviceStorage | None:
    """Return the GPU's copy of the table, if it fits. All seeds share one."""
    table, keys, device = windows.storage, tuple(windows.keys), context.precision.device
    if keys not in context.on_device:
        room = fits(table, keys, device)
        log.info("The table %s", "goes onto the GPU" if room else "stays off the GPU, so batches are prefetched")
        context.on_device[keys] = DeviceStorage(table, keys, device) if room else None
    return context.on_device[keys]


def _require_known_envs(windows: Windows[Table], envs: list[str]) -> None:
    if windows.reads(schema.ENV_INDEX):
        index = windows.storage.columns[schema.ENV_INDEX]
        if index.ndim > 1 or not torch.isin(index, torch.arange(len(envs))).all():
            raise DataError(
                f"{windows.storage.source}: {schema.ENV_INDEX!r} must hold each row's place in {envs}, from 0"
            )


def _online_rows(settings: Settings) -> int:
    ratio, size = settings.online.ratio or 0, settings.train.batch_size
    if ratio == "uniform":
        return min(1, size - 1)  # at first
    rows = round(ratio * size)
    if abs(rows - ratio * size) > 1e-6:
        log.info("online.ratio=%g comes to %d rows in each batch of %d", ratio, rows, size)
    return rows


def _collector(settings: Settings, context: RunContext) -> Collector:
    profile = context.profile
    return Collector(
        context.given.env_specs(settings),
        vectors=list(profile.vector_inputs),
        cameras=profile.cameras,
        seed=settings.seed,
        num_envs=settings.online.envs,
        max_steps=settings.online.max_steps,
    )


def _ring(settings: Settings, collector: Collector, recorded: Table | None) -> Ring:
    example = collector.blank_row()
    if recorded:  # one batch holds both kinds of rows, and a file may store a choice or an index in any type
        columns = recorded.columns
        example |= {
            key: columns[key][0].numpy()
            for key in (schema.ACTION, schema.ENV_INDEX)
            if key in example and key in columns
        }
    online = settings.online
    return Ring(example, capacity=min(online.capacity, online.steps), num_envs=online.envs)
