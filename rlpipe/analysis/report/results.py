"""Runs, the cells of a results table that they fall into, and aggregates across tasks (Agarwal et al., 2021)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

from rlpipe.analysis.report.estimates import StoredEstimate
from rlpipe.analysis.report.published import Published, published
from rlpipe.envs.sims import d4rl
from rlpipe.training.metrics_file import read_metrics

RESAMPLES = 50_000
NORMALIZED = "normalized score"
# By preference: a measure's key in an evaluation, and the factor to show it with.
MEASURES = {NORMALIZED: ("normalized_score", 1), "success, %": ("success_rate", 100), "return": ("return_mean", 1)}


@dataclass(frozen=True, kw_only=True)
class Result:
    """The settings and the outcome of one run."""

    folder: Path
    settings: Mapping[str, Any]
    """By dotted name."""
    summary: Mapping[str, Any] | None
    """None until it has finished."""
    failure: str | None
    estimate: StoredEstimate | None

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        return read_metrics(self.folder / "metrics.jsonl")

    def curve(self, measure: str) -> dict[int, float]:
        key, factor = MEASURES[measure]
        return {line["step"]: factor * value for line in self.metrics if (value := line.get(f"eval/{key}")) is not None}

    @property
    def state(self) -> str:
        if self.summary is not None:
            return "finished"
        if self.failure is not None:
            return f"failed ({self.failure})"
        return f"unfinished at {self.metrics[-1]['step'] if self.metrics else 0:,} updates"


@dataclass(kw_only=True)
class Cell:
    """Runs that differ only in their seeds."""

    row: str
    column: str
    runs: list[Result]
    repeats: list[Result] = field(default_factory=list)
    """Further runs of the same seeds. They are no new evidence, so they do not count."""
    changes: Mapping[str, Any] = field(default_factory=dict)
    """The settings that are not the algorithm's own for this task."""

    @property
    def task(self) -> str:
        return self.runs[0].settings["task"]

    @property
    def algo(self) -> str:
        return self.runs[0].settings["algo_name"]

    @property
    def summaries(self) -> list[Mapping[str, Any]]:
        return [run.summary for run in self.runs if run.summary is not None]

    @cached_property
    def measure(self) -> str | None:
        seen = {key for summary in self.summaries for key in summary["eval"]}
        seen = seen or {key.removeprefix("eval/") for run in self.runs for line in run.metrics for key in line}
        return next((name for name, (key, _) in MEASURES.items() if key in seen), None)

    @property
    def scores(self) -> list[float]:
        """Return the score of each finished run's last checkpoint."""
        key, factor = MEASURES.get(self.measure or "", ("", 1))
        return [factor * summary["eval"][key] for summary in self.summaries if key in summary["eval"]]

    @property
    def mean(self) -> float | None:
        return fmean(self.scores) if self.scores else None

    @property
    def std(self) -> float | None:
        return stdev(self.scores) if len(self.scores) > 1 and np.isfinite(self.scores).all() else None

    @property
    def published(self) -> Published | None:
        return published(self.task, self.algo)

    @property
    def unofficial(self) -> bool:
        return any(summary["dataset"]["rows"] and not summary["dataset"]["official"] for summary in self.summaries)

    @property
    def incomplete(self) -> list[Result]:
        return [run for run in self.runs if run.summary is None]

    @property
    def simulator(self) -> str:
        if not self.scores:
            return ""
        summary = self.summaries[0]
        versions = ", ".join(f"{name} {number}" for name, number in summary.get("simulator", {}).items())
        env = summary["env"] if isinstance(summary["env"], str) else ", ".join(summary["env"])
        return f"{env} ({versions or 'version not recorded'})"

    @property
    def target_return(self) -> float | None:
        acting = self.summaries[0].get("acting", {}) if self.summaries else {}
        target = acting.get("target_return", self.runs[0].settings.get("algo.target_return"))
        return target if isinstance(target, int | float) else None  # a user's algorithm may mean another thing


class Aggregate(NamedTuple):
    """One column's normalised scores, across tasks."""

    cells: list[Cell]
    iqm: float
    interval: tuple[float, float] | None
    """None if a task has a single seed, whose spread is unknown."""


def aggregates(cells: Sequence[Cell]) -> dict[str, Aggregate]:
    """Return the aggregate of each column that has at least two tasks. Each custom row is a task of its own."""
    found = {}
    for column in dict.fromkeys(cell.column for cell in cells):
        own = [cell for cell in cells if cell.column == column and cell.measure == NORMALIZED and cell.scores]
        tasks = [cell.row if cell.task == "custom" else cell.task for cell in own]
        # Two rows of one task differ in their data or environment, and are not averaged either.
        if len(set(tasks)) == len(tasks) > 1 and not mixes_physics(own):
            by_task = [cell.scores for cell in own]
            interval = stratified_interval(by_task) if min(map(len, by_task)) > 1 else None
            found[column] = Aggregate(own, float(interquartile_mean(np.concatenate(by_task))), interval)
    return found


def mixes_physics(cells: Sequence[Cell]) -> bool:
    """Tell whether some cells were scored in D4RL's simulators, and others in the stock ones that those correct."""
    ids = {str(summary["env"]) for cell in cells if cell.scores for summary in cell.summaries}
    return bool(ids & set(d4rl.ORIGINALS.values())) and any(each.startswith(d4rl.IDS) for each in ids)


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Average along the last axis, without the lowest and the highest quarter, each rounded down."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(-1)


def stratified_interval(by_task: Sequence[Sequence[float]]) -> tuple[float, float]:
    """Return a 95% percentile interval for the interquartile mean of all scores. Seeds are redrawn within each task."""
    rng = np.random.default_rng(0)
    redrawn = np.hstack([rng.choice(sorted(scores), (RESAMPLES, len(scores))) for scores in by_task])
    low, high = np.percentile(interquartile_mean(redrawn), [2.5, 97.5])
    return float(low), float(high)
