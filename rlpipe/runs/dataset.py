"""The data that a run's settings ask for."""

import hashlib
import logging
import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torchrl.data import ReplayBuffer

from rlpipe import schema
from rlpipe.buffers import holdout
from rlpipe.buffers.buffer import OfflineBuffer
from rlpipe.buffers.d4rl import qlearning_recording
from rlpipe.buffers.given import GivenBuffer, is_plain
from rlpipe.buffers.instructions import with_instructions
from rlpipe.buffers.loading import Loadable
from rlpipe.buffers.mixture import split_by_source
from rlpipe.buffers.shards import Shards
from rlpipe.buffers.table import Table
from rlpipe.buffers.table_layout import build_table
from rlpipe.buffers.tensordicts import readable, recording_of, steps_in
from rlpipe.buffers.windows import Store, Windows
from rlpipe.coding import Coding
from rlpipe.config.settings import Data, Settings
from rlpipe.data.fingerprints import InfoHashes
from rlpipe.data.sources import LoadOptions, Sources
from rlpipe.data.validation import NoState
from rlpipe.errors import DataError, RlpipeError
from rlpipe.images import target_size
from rlpipe.objectives import Objective
from rlpipe.policies.profile import Profile
from rlpipe.schema import Key, Share
from rlpipe.tasks import TASKS, is_official
from rlpipe.training.checkpoints import Fingerprints

log = logging.getLogger(__name__)

DEFAULT_HOLDOUT = 0.1


@dataclass(frozen=True)
class Dataset:
    """The recorded rows of a run, all in one table."""

    table: Table
    official: bool = False
    best: Tensor | None = None
    """The episodes to use, if not all."""
    given: GivenBuffer | None = None
    """The user's buffer, if it has a sampler or a transform of its own."""
    revisions: list[tuple[str, str]] | None = None
    """The sources from the hub, each with the revision that was read."""
    corrections: set[str] = field(default_factory=set)
    """How its rows differ from those that an older run's release read. Shards add to it as they are read."""
    info_hashes: InfoHashes = field(default_factory=InfoHashes)

    def scan(self) -> Iterator[Table]:
        """Yield every table once, and hash its infos."""
        self.info_hashes.hashes.clear()
        for table in self._tables():
            self.info_hashes.add(table.columns)
            yield table
            del table

    @cached_property
    def fingerprint(self) -> str:
        return self.table.fingerprint()

    def fingerprints(self, keys: Iterable[Key], instructions: Iterable[str] = ()) -> Fingerprints:
        """Return the hashes of the rows, and of the infos among `keys`. `scan` must have run."""
        keys = list(keys)
        infos = self.info_hashes.of([*keys, *[schema.TASK_INDEX] * (schema.INSTRUCTION in keys)])
        if schema.INSTRUCTION in keys:
            infos["its instructions"] = hashlib.sha256(ascii(list(instructions)).encode()).hexdigest()
        return Fingerprints(self.fingerprint, infos)

    def held_out(self, share: float) -> Tensor:
        """Return the episodes of `table` to validate on."""
        held = []
        for source, episodes in self._in_use():  # each weighted source must keep episodes to train on
            if share and len(episodes) == 1:
                log.info("%s has one episode, so none is held out for validation", source)
            count = holdout.held_out_count(len(episodes), share)
            held.append(episodes[np.sort(holdout.shuffled(len(episodes))[:count])])
        return torch.cat(held)

    def _in_use(self) -> list[tuple[str, Tensor]]:
        """Return the name and the best episodes of each source that has a weight, or else those of the whole table."""
        table = self.table
        episodes = torch.arange(table.episodes) if self.best is None else self.best
        shares = table.shares or [Share(table.source, 1, len(table))]
        groups = split_by_source(shares, episodes, table.starts[episodes])
        return [(share.source, own) for share, own in zip(shares, groups, strict=True) if share.weight]

    def untrained(self, held_out: Tensor) -> Tensor:
        """Return the episodes not in use, and the held-out ones with their copies, unless that would leave none."""
        table = self.table
        every = torch.arange(table.episodes)
        worse = every[~torch.isin(every, torch.cat([own for _, own in self._in_use()]))]
        if not len(held_out):
            return worse
        if Coding.of(table.metadata):  # in logs, equal episodes are separate cases, and how often one occurs matters
            return torch.cat([held_out, worse])
        digests = list(holdout.digests(table))
        found = holdout.copies(table, {digests[number] for number in held_out.tolist()})
        if len(torch.cat([found, worse]).unique()) == table.episodes:
            log.warning(holdout.ALL_COPIES, table.source)
            found = held_out
        if copied := len(found) - len(held_out):
            log.info("%s: %d episodes are copies of held-out ones, so they are not trained on", table.source, copied)
        return torch.cat([found, worse])

    def summary(self) -> dict[str, object]:
        table = self.table
        skipped = {"skipped": len(table.metadata["skipped"])} if isinstance(table.metadata.get("skipped"), list) else {}
        found = {"source": table.source, "rows": len(table), "episodes": table.episodes, "official": self.official}
        best = {} if self.best is None else {"best_episodes": len(self.best)}
        return found | skipped | best | {"fingerprint": self.fingerprint}

    def _tables(self) -> Iterable[Table]:
        return [self.table]


@dataclass(frozen=True, kw_only=True)
class ShardedDataset(Dataset):
    """Rows that are read one shard at a time. `table` holds the held-out files, or else an example."""

    shards: Shards

    @cached_property
    def fingerprint(self) -> str:
        if not self.shards.fingerprint:
            deque(self.scan(), maxlen=0)
        return self.shards.fingerprint

    def held_out(self, share: float) -> Tensor:
        return torch.arange(self.table.episodes if self.shards.held_out else 0)

    def summary(self) -> dict[str, object]:
        shards = self.shards
        skipped = sum(len(source.read_options.skipped) for source in shards.sources.each)
        found = {"rows": shards.rows, "episodes": shards.episodes, "windows": len(shards.shards)}
        return super().summary() | found | ({"skipped": skipped} if skipped else {})

    def _tables(self) -> Iterable[Table]:
        return self.shards.scan()


def open_dataset(settings: Settings, given: Loadable | None, *, images: bool, coding: Coding | None = None) -> Dataset:
    """Load the data of a run, or take what `rlpipe.fit` was `given`. Without `images`, no camera is decoded."""
    task, data = TASKS.get(settings.task), settings.data
    named = data.model_dump(include={each.name for each in fields(LoadOptions)} - {"cameras"})
    options = LoadOptions(cameras=data.cameras if images else [], coding=coding, **named)
    if isinstance(given, OfflineBuffer) or (isinstance(given, ReplayBuffer) and not is_plain(given)):
        return _of_buffer(given, data, options)
    if given is None and data.path is None and not (task and task.has_data):
        if settings.resume:
            raise RlpipeError("this run's data was given in Python. Resume it with rlpipe.fit(..., data=...)")
        online = ". To learn online without data, set train.steps=0 online.steps=N and leave online.ratio at 1"
        if task and task.has_script:
            online = f". Record demonstrations with: rlpipe collect task={task.name} out=FOLDER"
        raise RlpipeError(f"task={settings.task} needs data.path=FILE{online if settings.env.id else ''}")
    sources = Sources(data.path or settings.task if given is None else readable(given), options, task)
    first, *others = sources.each
    revisions = [source.pin for source in sources.each if source.pin] or None
    as_published = not (others or options.wants_repair)
    official = bool(as_published and first.task and first.path and is_official(first.task, first.path))
    if data.qlearning_dataset:
        if not as_published or data.window:
            raise RlpipeError("data.qlearning_dataset needs a single source, no repairs and no data.window")
        sources = Sources(qlearning_recording(first, terminate_on_end=False), options, first.task)
    if data.window is None:
        table = build_table(sources.episodes(), options)
        return Dataset(
            table, official, _best_episodes(table, data), revisions=revisions, corrections=sources.corrections
        )
    if data.weights:
        raise RlpipeError("data.weights needs every source in every batch, so it cannot be used with data.window")
    if data.best_fraction < 1:
        raise RlpipeError("data.best_fraction ranks all episodes at once, so it cannot be used with data.window")
    if options.by_number:
        raise RlpipeError(
            "data.cut_at and data.exclude_episodes count through the whole source, so they cannot be used with "
            "data.window. rlpipe convert takes them too, and writes a repaired copy"
        )
    share = DEFAULT_HOLDOUT if data.holdout is None else data.holdout
    shards = Shards(sources, size=data.window, holdout_share=share)
    return ShardedDataset(
        shards.example(), official, revisions=revisions, corrections=sources.corrections, shards=shards
    )


def _of_buffer(buffer: ReplayBuffer, data: Data, options: LoadOptions) -> Dataset:
    """Take a buffer's rows as they are, with its sampler and its transform."""
    if options.wants_repair:
        raise RlpipeError("a buffer has its rows already. Give the repairs to rlpipe.load")
    if data.window:
        raise RlpipeError("a buffer is in memory already. To read some files at a time, give them as data.path")
    if data.weights:
        raise RlpipeError("a buffer is one source. Give the list of sources and their weights to rlpipe.load")
    if data.qlearning_dataset:
        raise RlpipeError("a buffer has its rows already. Make it with D4RLExperienceReplay(from_env=False)")
    if isinstance(buffer, OfflineBuffer):
        table, steps = buffer._table, None
        sizes = {tuple(frames.pixels.shape[2:]): frames.recorded_size for frames in table.cameras.values()}
        unmet = {name: getattr(data, name) for name in ("time_limit", "policy", "skip_damaged", "format")}
        unmet["frames"] = data.frames == "compact" or (data.frames == "video" and sizes and not table.decoders)
        unmet["columns"] = any(data.columns.values())
        unmet["fps"] = data.fps and data.fps != table.metadata.get("fps")
        unmet["image_size"] = data.image_size and any(target_size(sizes[now], data.image_size) != now for now in sizes)
        for name in filter(unmet.get, unmet):
            log.warning("data.%s does not apply to a buffer that is loaded already. Give it to rlpipe.load", name)
    else:
        if data.image_size and len(buffer.transform):
            log.warning("data.image_size does not apply to a buffer with a transform. Resize the frames in that")
        steps = steps_in(buffer)
        table = build_table(Sources(recording_of(steps), replace(options, cameras=data.cameras)).episodes(), options)
    given = None if is_plain(buffer) else GivenBuffer.of(buffer, table, steps)
    if given and given.transformed:
        table = given.transformed.table
    if options.cameras == [] and all(schema.within(key, schema.IMAGES) for key in table.final_observations):
        raise NoState(f"{table.source} has no state, and none of its cameras is in use")
    return Dataset(table, best=_best_episodes(table, data), given=given)


def _best_episodes(table: Table, data: Data) -> Tensor | None:
    if data.best_fraction == 1:
        return None
    if schema.REWARD not in table.columns:
        raise DataError(f"{table.source} has no rewards, so data.best_fraction cannot rank its episodes")
    count = max(1, math.floor(round(data.best_fraction * table.episodes, 6)))  # in floats, 100 * 0.29 is less than 29
    best = table.returns(data.best_discount).argsort(descending=True, stable=True)[:count]
    log.info("Using the best %s of %s episodes", f"{count:,}", f"{table.episodes:,}")
    return best.sort().values


def windows_for(objective: Objective, profile: Profile, table: Store) -> Windows[Store]:
    """Return what the objective reads of each row. Of a whole observation, that is the profile's inputs."""
    if profile.instruction_embeddings is not None and isinstance(table, Table):
        table = cast(Store, with_instructions(table, profile.instructions, profile.instruction_embeddings))
    groups = {schema.OBSERVATION: profile.inputs, schema.NEXT_OBSERVATION: map(schema.next_key, profile.inputs)}
    wanted = [group for group in objective.in_keys if not schema.within(group, schema.MASK)]  # windows bring those
    present = [*table.keys, *table.on_request]
    if missing := [group for group in wanted if not any(schema.within(key, group) for key in present)]:
        hint = ". Without rewards, imitate: algo=act, algo=diffusion or algo=bc" if schema.REWARD in missing else ""
        hint = ". Only recorded episodes have that, so set online.steps=0" if schema.RETURN_TO_GO in missing else hint
        infos = [key for key in present if schema.within(key, schema.INFO) and key[-1] in map(schema.name_of, missing)]
        hint = f". It has {infos[0]!r}" if infos else hint
        raise DataError(
            f"{table.source}: the algorithm needs {', '.join(map(repr, missing))}, which the data lacks{hint}"
        )
    keys = [key for group in wanted for key in groups.get(group) or table.leaves(group)]
    masks = [group for group in objective.in_keys if group not in wanted]
    keys += [key for key in table.keys if any(schema.within(key, group) for group in masks)]  # those of cameras
    keys += [key for key in (schema.EPISODE, schema.STEP) if objective.goals and key not in keys]  # they place a row
    return Windows(table, keys, objective.windows)
