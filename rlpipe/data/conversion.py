"""Stream a source's episodes into another format."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe import formats
from rlpipe.data import mixing
from rlpipe.data.sources import LoadOptions, Source, SourceLike
from rlpipe.data.validation import ROUNDING
from rlpipe.envs.sims import d4rl
from rlpipe.errors import RlpipeError
from rlpipe.files import new_output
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


def convert(given: SourceLike, target: Path, kind: str, options: LoadOptions) -> Result:
    """Write a source at `target`, which must be new, in the format `kind`."""
    source, result = Source(given, options), Result()
    if source.path and source.path.resolve() in target.resolve().parents:
        raise RlpipeError(f"{target} lies inside the source, which is never changed. Choose another path")
    with new_output(target):
        formats.modules()[kind].export(target, _stream(source, result), result.losses.setdefault)
    for member in source.members or [source]:
        if rounding := member.warnings.get(ROUNDING):
            result.losses[f"exact values when rlpipe writes it: {rounding}"] = None
    source.report_skipped()
    return result


def _stream(source: Source, result: Result) -> Iterator[Episodes]:
    of_task = _task_metadata(source.task)
    expected: dict[Key, np.ndarray] = {}
    task_ids = mixing.TaskIds()
    first: dict[str, Any] = {}
    with progress_bar("Converting", unit="row", unit_scale=True, delay=3) as bar:
        for episodes in source.stream():
            if not expected:
                first = {name: episodes.metadata[name] for name in ("names", "fps") if name in episodes.metadata}
                expected = {key: column[:0].copy() for key, column in episodes.columns.items()}
            _match_columns(episodes, expected, source)
            _match_labels(episodes, first, source)
            # A writer stores one list of tasks, and each file or episode may number its own from 0.
            tasks = task_ids.renumber([episodes], [0])
            episodes.metadata = of_task | episodes.metadata | tasks
            yield episodes
            result.episodes, result.rows = result.episodes + len(episodes.ends), result.rows + len(episodes)
            bar.update(len(episodes))
    if not result.rows:
        raise source.nothing_read()


def _match_columns(episodes: Episodes, expected: dict[Key, np.ndarray], source: Source) -> None:
    """Give the episodes the same columns as the first ones, because a writer cannot go back."""
    for key in episodes.columns.keys() - expected.keys():
        source.warn(f"{source.name}: {key!r} is left out, because the first episode lacks it")
        del episodes.columns[key]
    for key, example in expected.items():
        if key not in episodes.columns or episodes.columns[key].shape[1:] != example.shape[1:]:
            source.warn(f"{source.name}: some episodes lack {key!r} in its usual shape, and get zeros there")
            episodes.columns[key] = np.zeros((len(episodes), *example.shape[1:]), example.dtype)


def _match_labels(episodes: Episodes, first: dict[str, Any], source: Source) -> None:
    """Give the episodes the names and the rate of the first ones, and warn once if theirs differ."""
    pair = replace(episodes, source="its first episode", metadata=first), replace(episodes, source=source.name)
    mixing.warn_of_differences(pair, f"The episodes of {source.name}", source.warn)
    episodes.metadata = episodes.metadata | first


def _task_metadata(task: Task | None) -> dict[str, Any]:
    """Return a named task's environment and reference returns, under Minari's names."""
    metadata: dict[str, Any] = {}
    if task and task.reference_returns:
        metadata["ref_min_score"], metadata["ref_max_score"] = task.reference_returns
    if task and task.env and not task.env.pad_observation:
        import gymnasium

        # `env_spec` is for readers without rlpipe, so it never names one of rlpipe's corrected environments.
        original = d4rl.ORIGINALS.get(task.env.id, None if task.env.id.startswith(d4rl.IDS) else task.env.id)
        if original in gymnasium.registry:
            metadata["env_spec"] = gymnasium.spec(original).to_json()
        if original != task.env.id:
            metadata["eval_env_spec"] = gymnasium.spec(task.env.id).to_json()
    return metadata
