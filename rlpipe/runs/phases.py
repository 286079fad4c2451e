"""The offline and online phases that a run's settings ask for."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

import torch

from rlpipe import schema
from rlpipe.buffers.batch_loader import BatchLoader, RowSampler, usable_rows
from rlpipe.buffers.device_storage import DeviceStorage, fits
from rlpipe.buffers.priorities import Priorities
from rlpipe.buffers.ring import Ring
from rlpipe.buffers.shards import Shards, ShardSampler
from rlpipe.buffers.table import Table
from rlpipe.buffers.windows import Windows
from rlpipe.config.settings import Settings
from rlpipe.envs.collector import Collector
from rlpipe.errors import DataError, RlpipeError
from rlpipe.objectives import Objective
from rlpipe.policies.profile import Profile
from rlpipe.runs.context import RunContext
from rlpipe.runs.dataset import ShardedDataset, Split, windows_for
from rlpipe.training.exploration import Explorer
from rlpipe.training.online import OnlinePhase, UpdateSchedule
from rlpipe.training.phases import Phase

log = logging.getLogger(__name__)

_LONGEST_WARMUP = 5000
_LONGEST_TURN = 5000


def settle(settings: Settings, *, data_given: bool) -> None:
    """Fill in the online settings that depend on others, and check them. The run records the result."""
    online = settings.online
    if not online.steps:
        return
    if online.ratio is None:
        online.ratio = 0.5 if settings.train.steps or data_given else 1.0
    if online.warmup is None or online.warmup >= online.steps:
        usual = min(_LONGEST_WARMUP, online.steps // 10) if _untrained(settings) else 0
        if online.warmup is not None:
            log.warning("online.warmup=%d would leave none of the steps for updates, so it is %d", online.warmup, usual)
        online.warmup = usual
    if not _pace(settings).updates:
        raise RlpipeError(f"online.updates_per_step={online.updates_per_step} gives no update in {online.steps} steps")
    if online.capacity < online.envs:
        raise RlpipeError(f"online.capacity={online.capacity} cannot hold one step of online.envs={online.envs}")


def require_env(settings: Settings) -> None:
    if settings.online.steps and settings.env.id is None:
        raise RlpipeError(f"online.steps needs an environment, and task={settings.task} has none. Add env.id=NAME")


def needs_data(settings: Settings) -> bool:
    purely_online = settings.online.steps and settings.online.ratio == 1 and not settings.train.steps
    return not purely_online or settings.data.path is not None


def updates(settings: Settings) -> int:
    return settings.train.steps + (_pace(settings).updates if settings.online.steps else 0)


def recorded_pool(settings: Settings, objective: Objective, context: RunContext) -> RowSampler | None:
    """Return the recorded rows to train on. Seeds can share them, unless they have priorities."""
    if settings.replay.prioritized and schema.PRIORITY not in objective.out_keys:
        raise RlpipeError(f"{settings.algo_name} gives its rows no priorities, so replay.prioritized must be false")
    if (recorded := context.recorded) is None:
        return None
    _require_known_envs(recorded.windows, settings.env.ids)
    if isinstance(context.dataset, ShardedDataset):
        cut = partial(windows_for, objective, context.profile)
        return _rotating_pool(settings, context.dataset.shards, recorded, cut)
    windows, device = recorded.windows, context.precision.device
    index = usable_rows(windows, recorded.untrained())
    priorities = _priorities(settings, len(index))
    if _belongs_on(device, windows, settings):
        return RowSampler(windows.over(DeviceStorage(windows.rows, windows.keys, device)), index.to(device), priorities)
    return RowSampler(windows, index, priorities)


@contextmanager
def of_run(
    settings: Settings, objective: Objective, context: RunContext, pool: RowSampler | None
) -> Iterator[list[Phase]]:
    profile, precision, ranks, size = context.profile, context.precision, context.ranks, settings.train.batch_size
    batches_of = partial(
        BatchLoader, seed=settings.seed, device=precision.device, rank=ranks.rank, ranks=ranks.world_size
    )
    phases = [] if pool is None else [Phase(pool, batches_of({pool: size}), settings.train.steps)]
    if not settings.online.steps:
        yield phases
        return

    with closing(_collector(settings, profile)) as collector:
        ring = _ring(settings, collector, context.recorded)
        pool = RowSampler(windows_for(objective, profile, ring), None, _priorities(settings, ring.capacity))
        if not pool.windows.reads(schema.REWARD):
            log.warning("%s reads no rewards, so online it only imitates itself", settings.algo_name)
        share = _online_rows(settings)
        batches = batches_of({phase.pool: size - share for phase in phases} | {pool: share})
        pace = _pace(settings)
        explorer = Explorer(objective, profile, precision, random_steps=pace.warmup if _untrained(settings) else 0)
        yield [*phases, OnlinePhase(pool, batches, collector, explorer, pace, start=settings.train.steps)]


def _belongs_on(device: torch.device, windows: Windows[Table], settings: Settings) -> bool:
    if device.type != "cuda" or settings.cuda.table == "host":
        return False
    room = fits(windows.rows, windows.keys, device)
    log.info("The table %s", "goes onto the GPU" if room else "is too large for the GPU, so batches are prefetched")
    return room


def _rotating_pool(
    settings: Settings, shards: Shards, recorded: Split, cut: Callable[[Table], Windows[Table]]
) -> RowSampler:
    """This settles `data.window_steps`, where it was left to its default."""
    if settings.replay.prioritized:
        raise RlpipeError("priorities would be lost whenever data.window moves on. Set replay.prioritized=false")
    turns = shards.turns(td=recorded.windows.reads(schema.NEXT_OBSERVATION))
    every = settings.data.window_steps or max(1, min(_LONGEST_TURN, updates(settings) // len(turns)))
    settings.data.window_steps = every
    log.info("Rotating through %d windows, with %d updates on each", len(turns), every)
    if (reached := math.ceil(updates(settings) / every)) < len(turns):
        log.warning(
            "The run ends after %d of its %d windows. Lower data.window_steps, or train longer", reached, len(turns)
        )
    return ShardSampler(recorded.windows, shards, turns, cut, every)


def _require_known_envs(windows: Windows[Table], envs: list[str]) -> None:
    if windows.reads(schema.ENV_INDEX):
        index = windows.rows.columns[schema.ENV_INDEX]
        if index.ndim > 1 or not torch.isin(index, torch.arange(len(envs))).all():
            raise DataError(f"{windows.rows.source}: {schema.ENV_INDEX!r} must hold each row's place in {envs}, from 0")


def _untrained(settings: Settings) -> bool:
    return not settings.train.steps and settings.init is None


def _pace(settings: Settings) -> UpdateSchedule:
    online = settings.online
    return UpdateSchedule(
        steps=online.steps,
        warmup=online.warmup or 0,
        updates_per_step=online.updates_per_step,
        by_episode=online.collect == "episode",
    )


def _online_rows(settings: Settings) -> int:
    ratio, size = settings.online.ratio or 0, settings.train.batch_size
    rows = round(ratio * size)
    if abs(rows - ratio * size) > 1e-6:
        log.info("online.ratio=%g comes to %d rows in each batch of %d", ratio, rows, size)
    return rows


def _priorities(settings: Settings, capacity: int) -> Priorities | None:
    replay = settings.replay
    if not replay.prioritized:
        return None
    return Priorities(capacity, alpha=replay.alpha, betas=(replay.beta, replay.final_beta), steps=updates(settings))


def _collector(settings: Settings, profile: Profile) -> Collector:
    return Collector(
        settings.env.specs,
        vectors=list(profile.vector_inputs),
        cameras=profile.cameras,
        seed=settings.seed,
        num_envs=settings.online.envs,
        max_steps=settings.online.max_steps,
    )


def _ring(settings: Settings, collector: Collector, recorded: Split | None) -> Ring:
    example = collector.blank_row()
    if recorded:  # one batch holds both kinds of rows, and a file may store a choice or an index in any type
        columns = recorded.windows.rows.columns
        example |= {
            key: columns[key][0].numpy()
            for key in (schema.ACTION, schema.ENV_INDEX)
            if key in example and key in columns
        }
    online = settings.online
    return Ring(example, capacity=min(online.capacity, online.steps), num_envs=online.envs)
