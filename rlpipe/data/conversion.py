"""Stream a source's episodes into another format."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from rlpipe import formats
from rlpipe.data.sources import LoadOptions, Source, SourceLike
from rlpipe.errors import RlpipeError
from rlpipe.files import claimed
from rlpipe.progress import progress_bar
from rlpipe.schema import Episodes, Key
from rlpipe.tasks import Task

TARGETS = sorted(name for name, module in formats.modules().items() if hasattr(module, "export"))


@dataclass
class Result:
    episodes: int = 0
    rows: int = 0
    losses: dict[str, None] = field(default_factory=dict)
    """What the target cannot hold."""


def convert(source: SourceLike, target: Path, kind: str, options: LoadOptions) -> Result:
    origin, result = Source(source, options), Result()
    if origin.path and origin.path.resolve() in target.resolve().parents:
        raise RlpipeError(f"{target} lies inside the source, which is never changed. Choose another path")
    with claimed(target):
        formats.modules()[kind].export(target, _pieces(origin, result), result.losses.setdefault)
    origin.report_skipped()
    return result


def _pieces(origin: Source, result: Result) -> Iterator[Episodes]:
    of_task = _task_metadata(origin.task)
    usual: dict[Key, np.ndarray] = {}
    with progress_bar("Converting", unit="row", unit_scale=True, delay=3) as bar:
        for piece in origin.stream():
            if not usual:
                usual = {key: column[:0].copy() for key, column in piece.columns.items()}
            _conform(piece, usual, origin)
            piece.metadata = of_task | piece.metadata
            yield piece
            result.episodes, result.rows = result.episodes + len(piece.ends), result.rows + len(piece)
            bar.update(len(piece))
    if not result.rows:
        raise origin.nothing_read()


def _conform(piece: Episodes, usual: dict[Key, np.ndarray], origin: Source) -> None:
    """Give a piece the first one's infos, since a writer cannot go back."""
    for key in piece.columns.keys() - usual.keys():
        origin.warn(f"{origin.name}: {key!r} is left out, because the first episode lacks it")
        del piece.columns[key]
    for key, example in usual.items():
        if key not in piece.columns or piece.columns[key].shape[1:] != example.shape[1:]:
            origin.warn(f"{origin.name}: some episodes lack {key!r} in its usual shape, and get zeros there")
            piece.columns[key] = np.zeros((len(piece), *example.shape[1:]), example.dtype)


def _task_metadata(task: Task | None) -> dict[str, Any]:
    """Return a named task's environment and reference returns, under Minari's names."""
    metadata: dict[str, Any] = {}
    if task and task.reference_returns:
        metadata["ref_min_score"], metadata["ref_max_score"] = task.reference_returns
    if task and task.env and task.env.id in gymnasium.registry and not task.env.pad_observation:
        metadata["env_spec"] = gymnasium.spec(task.env.id).to_json()
    return metadata
