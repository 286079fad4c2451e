"""The data that a run's settings ask for."""

from dataclasses import dataclass
from pathlib import Path

from torchrl.data import TensorDictReplayBuffer

from rlpipe.buffers import sources
from rlpipe.buffers.buffer import table_behind
from rlpipe.buffers.table import Table
from rlpipe.errors import RlpipeError
from rlpipe.experiments.settings import Settings
from rlpipe.tasks import TASKS, is_official, locate


@dataclass(frozen=True)
class Dataset:
    table: Table
    official: bool = False

    def summary(self) -> dict[str, object]:
        table = self.table
        return {"source": table.source, "rows": len(table), "episodes": table.episodes, "official": self.official}


def open_dataset(settings: Settings, buffer: TensorDictReplayBuffer | None) -> Dataset:
    if buffer is not None:
        if len(buffer.transform):
            raise RlpipeError("training reads the buffer's stored rows, so its transform would be ignored")
        return Dataset(table_behind(buffer))
    task = TASKS.get(settings.task)
    if settings.data.path is not None:
        path = Path(settings.data.path)
    elif task is not None:
        path = locate(task)
    else:
        raise RlpipeError(f"task={settings.task} needs data.path=FILE")
    recording, task_of_file = sources.read(path)
    task = task or task_of_file
    table = sources.table_of(recording, task, time_limit=settings.data.time_limit)
    return Dataset(table, task is not None and is_official(task, path))
