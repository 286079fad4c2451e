"""Fit an estimator's networks with the updater that trains policies."""

from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlpipe.analysis.ope.logs import FOLDS
from rlpipe.objectives import Objective
from rlpipe.progress import progress_bar
from rlpipe.schema import Key
from rlpipe.threads import using_threads
from rlpipe.training.precision import Precision
from rlpipe.training.trainer import try_compiling
from rlpipe.training.updater import Updater

BATCH_SIZE = 128
_CHUNK_SIZE = 512


def fit(
    objective: Objective, columns: dict[Key, Tensor], rows: list[np.ndarray], *, steps: int, pauses: int, compile: bool
) -> Iterator[None]:
    """Train, and pause at even intervals. The last pause comes at the end.

    `rows` has the rows that each fold's networks learn from. A batch has the shape (FOLDS, BATCH_SIZE).
    """
    rng = np.random.default_rng(0)
    device = next(iter(columns.values())).device

    def batch() -> dict[Key, Tensor]:
        drawn = np.concatenate([own[rng.integers(len(own), size=BATCH_SIZE)] for own in rows])
        index = torch.from_numpy(drawn).to(device)
        return {key: column.index_select(0, index).unflatten(0, (FOLDS, -1)) for key, column in columns.items()}

    updater, example = Updater(objective, Precision(device, False), steps=steps), batch()
    if compile:
        try_compiling(lambda: updater.compile(example))
    progress = progress_bar(f"Fitting {type(objective).__name__}", total=steps, unit="update", delay=2, leave=False)
    # An eager update is many small operations. On a busy machine, threads wait for each other in every one.
    with nullcontext() if compile else using_threads(1), progress as bar:
        for stretch in np.array_split(np.arange(steps), pauses):
            for step in stretch.tolist():
                updater.update(batch(), step)
                bar.update()
            yield


def chunks(rows: list[np.ndarray], device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each fold's `rows` in (FOLDS, size) parts, with flags that are false where a part is padded."""
    padded = pad_sequence([torch.from_numpy(own) for own in rows], batch_first=True, padding_value=-1).to(device)
    for part in padded.split(_CHUNK_SIZE, dim=1):
        yield part.clamp(min=0), part >= 0
