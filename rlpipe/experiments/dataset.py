"""The data that a run's settings ask for."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrl.data import TensorDictReplayBuffer

from rlpipe import schema
from rlpipe.buffers import sources
from rlpipe.buffers.buffer import table_behind
from rlpipe.buffers.table import Table
from rlpipe.buffers.windows import Store, Windows
from rlpipe.errors import DataError, RlpipeError
from rlpipe.experiments.settings import Settings
from rlpipe.objectives import Objective
from rlpipe.policies.profile import Profile
from rlpipe.tasks import TASKS, is_official, locate

log = logging.getLogger(__name__)

_HOLDOUT = 0.1


@dataclass(frozen=True)
class Dataset:
    table: Table
    official: bool = False

    def summary(self) -> dict[str, object]:
        table = self.table
        return {"source": table.source, "rows": len(table), "episodes": table.episodes, "official": self.official}


class Split(NamedTuple):
    windows: Windows[Table]
    held_out: Tensor
    """The episodes that are never trained on."""


def open_dataset(settings: Settings, buffer: TensorDictReplayBuffer | None, *, images: bool) -> Dataset:
    """Without `images`, no camera is decoded."""
    if buffer is not None:
        if len(buffer.transform):
            raise RlpipeError("training reads the buffer's stored rows, so its transform would be ignored")
        return Dataset(table_behind(buffer))
    task, data = TASKS.get(settings.task), settings.data
    if data.cameras and not images:
        raise RlpipeError(f"{settings.algo_name} reads no images, so data.cameras cannot be used. Try algo=act")
    if data.path is not None:
        path = sources.local_path(data.path)
    elif task is not None and task.has_data:
        path = locate(task)
    else:
        online = ". To learn online without data, set train.steps=0 online.steps=N and leave online.ratio at 1"
        raise RlpipeError(f"task={settings.task} needs data.path=FILE{online if settings.env.id else ''}")
    cameras = data.cameras if images else []
    recording, task_of_file = sources.read(path, cameras)
    task = task or task_of_file
    table = sources.table_of(
        recording, task, time_limit=data.time_limit, cameras=cameras, image_size=data.image_size, fps=data.fps
    )
    return Dataset(table, task is not None and is_official(task, path))


def windows_for(objective: Objective, profile: Profile, table: Store) -> Windows[Store]:
    """Return what the objective reads of each row. Of a whole observation, that is the profile's inputs."""
    groups = {schema.OBSERVATION: profile.inputs, schema.NEXT_OBSERVATION: map(schema.next_key, profile.inputs)}
    wanted = [group for group in objective.in_keys if not schema.within(group, schema.MASK)]  # windows bring those
    if missing := [group for group in wanted if not any(schema.within(key, group) for key in table.keys)]:
        hint = ". Without rewards, imitate: algo=act, algo=diffusion or algo=bc" if schema.REWARD in missing else ""
        raise DataError(
            f"{table.source}: the algorithm needs {', '.join(map(repr, missing))}, which the data lacks{hint}"
        )
    keys = [key for group in wanted for key in groups.get(group) or table.leaves(group)]
    return Windows(table, keys, objective.windows)


def split(windows: Windows[Table], settings: Settings) -> Split:
    """Hold episodes out. This settles `data.holdout`, where it was left to its default."""
    if settings.data.holdout is None:
        imitates = not windows.reads(schema.NEXT_OBSERVATION)
        settings.data.holdout = _HOLDOUT if imitates and settings.env.id is None else 0
    return Split(windows, held_out_episodes(windows.rows, settings.data.holdout))


def held_out_episodes(table: Table, share: float) -> Tensor:
    """Return the same episodes whatever the seed: at least one, and never all."""
    if share and table.episodes == 1:
        log.info("%s has one episode, so none is held out for validation", table.source)
    count = min(max(1, round(share * table.episodes)), table.episodes - 1) if share else 0
    # NumPy keeps this generator's stream the same in every release, which resuming relies on.
    return torch.from_numpy(np.sort(np.random.RandomState(0).permutation(table.episodes)[:count]))
