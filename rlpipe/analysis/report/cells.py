"""Find run folders, and sort them into cells whose runs differ only in their seeds."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from rlpipe.analysis.report.estimates import read_estimate
from rlpipe.analysis.report.results import Cell, Result
from rlpipe.analysis.report.tables import as_overrides, format_value
from rlpipe.config import compose
from rlpipe.config.settings import FILLED_IN, explained, is_neutral, matches
from rlpipe.errors import RlpipeError
from rlpipe.runs.folder import RunFolder

log = logging.getLogger(__name__)

Item = TypeVar("Item")

# An evaluation with several agents assumes these where they are missing.
_IMPLIED = {"eval.mapping.first": "main", "eval.mapping.others": "random"}
# These settings define the task, which is a row of the table. The others define the method, which is a column.
_TASK_SETTINGS = (
    "task",
    "data.path",
    "env.*",
    "action.*",
    "eval.env*",
    "eval.max_steps",
    "eval.reference_returns",
    "online.max_steps",
    "eval.agents",
    "eval.mapping*",
    "eval.policies*",
)
# A reader that gives other rows shows in the fingerprint of the data.
_IGNORED = ("seed", "data.format", "data.reader_version", "data.columns_read*", "data.revisions")


class _Dataset(BaseModel):
    rows: int
    official: bool


class _Evaluation(BaseModel, strict=True):
    return_mean: float = 0
    normalized_score: float = 0
    success_rate: float = 0


class _Summary(BaseModel):
    """The fields of `summary.json` that a report needs."""

    seed: int
    steps: int
    env: str | list[str] | None
    dataset: _Dataset
    eval: _Evaluation
    simulator: dict[str, str] = {}


def find_cells(folders: Sequence[Path]) -> list[Cell]:
    """Return the cells, by row and then by column. A folder that cannot be read is left out, with a warning."""
    results = []
    for path in run_folders(folders):
        try:
            results.append(_read(RunFolder(path)))
        except (RlpipeError, OSError) as error:
            log.warning("Leaving out %s: %s", path, error)
    if not results:
        raise RlpipeError(f"found no run in {', '.join(map(str, folders))}")
    rows, columns = _row_names(results), _column_names(results)
    alike = _grouped(results, lambda result: (rows[result.folder], columns[result.folder]))
    cells = [
        _cell(row, f"{column} {suffix}".strip(), runs)
        for (row, column), same_settings in alike.items()
        for suffix, runs in _by_conditions(same_settings).items()
    ]
    return sorted(cells, key=lambda cell: (cell.row, cell.column))


def run_folders(folders: Sequence[Path]) -> Iterator[Path]:
    seen = set()
    for folder in folders:
        if not folder.is_dir():
            raise RlpipeError(f"{folder}: no such folder")
        for parent, children, files in os.walk(folder, followlinks=True):
            if (real := os.path.realpath(parent)) in seen:
                children.clear()
                continue
            seen.add(real)
            # Other tools keep a config.yaml too, in hidden folders and inside a run.
            children[:] = sorted(name for name in children if not name.startswith(".") and name != "wandb")
            if "config.yaml" in files:
                yield Path(parent)


def _read(folder: RunFolder) -> Result:
    settings = folder.recorded()
    summary = folder.read_json(folder.summary) if folder.summary.exists() else None
    if summary is not None:
        with explained(f"{folder.summary.name}: "):
            _Summary.model_validate(summary)
    return Result(
        folder=folder.path,
        settings=compose.dotted(settings.model_dump(exclude={"out", "resume", "seeds"})),
        summary=summary,
        failure=str(folder.read_json(folder.failure).get("error")) if folder.failure.exists() else None,
        estimate=read_estimate(folder),
    )


def _task_settings(result: Result) -> dict[str, Any]:
    return {
        key: value
        for key, value in result.settings.items()
        if matches(key, _TASK_SETTINGS) and value != _IMPLIED.get(key, {})
    }


def _method_settings(result: Result) -> dict[str, Any]:
    method: dict[str, Any] = {
        key: int(value) if isinstance(value, float) and str(value).endswith(".0") else value  # 3.0 is 3
        for key, value in result.settings.items()
        if not matches(key, (*_IGNORED, *_TASK_SETTINGS)) and not is_neutral(key, value) and value != {}
    }
    if method.get("encoder.shift", 0) is None:  # a run that has left it open shifted no frame
        method["encoder.shift"] = 0
    if method["eval.seed"] == result.seed:
        method["eval.seed"] = None
    if method["init"] is not None and Path(method["init"]).name == f"seed-{result.seed}":
        method["init"] = str(Path(method["init"]).parent)
    return method


def _changes(result: Result) -> dict[str, Any]:
    algo = result.settings["algo_name"]
    if algo not in compose.ALGORITHMS:
        return {}
    usual = compose.defaults(algo, result.settings["task"])
    return {
        key: value
        for key, value in _method_settings(result).items()
        if value != usual.get(key) and not (key in FILLED_IN and usual.get(key) is None)
    }


def _row_names(results: Sequence[Result]) -> dict[Path, str]:
    """Name a row by its task, and by whatever sets it apart from the others of that task."""
    names = {}
    for task, runs in _grouped(results, lambda result: result.settings["task"]).items():
        problems = [_task_settings(run) for run in runs]
        paths = {format_value(problem["data.path"]) for problem in problems}
        if len({Path(path).name for path in paths}) == len(paths):
            for problem in problems:
                if isinstance(problem["data.path"], str):
                    problem["data.path"] = Path(problem["data.path"]).name
        varying = _varying(problems)
        for run, problem in zip(runs, problems, strict=True):
            always = [
                key for key in ("data.path", "env.id", "env.function") if task == compose.CUSTOM and problem.get(key)
            ]
            shown = {key: problem[key] for key in (*always, *varying) if key in problem}
            names[run.folder] = f"{task} {as_overrides(shown)}".strip()
    return names


def _column_names(results: Sequence[Result]) -> dict[Path, str]:
    """Name a column by its algorithm, and by the settings that set it apart from that algorithm's others.

    Runs on different tasks share a column if each setting is equal in them, or is each one's default.
    """
    names: dict[Path, str] = {}
    for algo, runs in _grouped(results, lambda result: result.settings["algo_name"]).items():
        methods = [_method_settings(run) for run in runs]
        changes = [_changes(run) for run in runs]
        shown: list[dict[str, Any]] = [{} for _ in runs]
        for key in _varying(methods):
            by_default = algo in compose.ALGORITHMS and key not in FILLED_IN
            chosen = changes if by_default and _count_values(changes, key) <= _count_values(methods, key) else methods
            for label, values in zip(shown, chosen, strict=True):
                label |= {key: values[key]} if key in values else {}
        names |= {run.folder: f"{algo} {as_overrides(label)}".strip() for run, label in zip(runs, shown, strict=True)}
    return names


def _by_conditions(runs: Sequence[Result]) -> dict[str, list[Result]]:
    """Separate runs with equal settings but different data or simulators. Unfinished ones join the first group."""
    finished = [(run, _conditions(run.summary)) for run in runs if run.summary]
    varying = _varying([conditions for _, conditions in finished])
    parts: dict[str, list[Result]] = defaultdict(list)
    for run, conditions in finished:
        parts[as_overrides({key: conditions.get(key, "unrecorded") for key in varying})].append(run)
    parts[next(iter(parts), "")] += [run for run in runs if not run.summary]
    return parts


def _conditions(summary: Mapping[str, Any]) -> dict[str, Any]:
    dataset = summary["dataset"]
    data = {"data": str(dataset["fingerprint"])[:8]} if "fingerprint" in dataset else {}
    return {"rows": dataset["rows"], "precision": summary.get("precision"), **data, **summary.get("simulator", {})}


def _cell(row: str, column: str, runs: Sequence[Result]) -> Cell:
    by_seed = _grouped(sorted(runs, key=lambda run: (run.seed, run.summary is None)), lambda run: run.seed).values()
    repeats = [run for same in by_seed for run in same[1:]]
    return Cell(row=row, column=column, runs=[same[0] for same in by_seed], repeats=repeats, changes=_changes(runs[0]))


def _grouped(items: Iterable[Item], key: Callable[[Item], Any]) -> dict[Any, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _varying(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    return [key for key in dict.fromkeys(key for each in settings for key in each) if _count_values(settings, key) > 1]


def _count_values(settings: Sequence[Mapping[str, Any]], key: str) -> int:
    """Count a key's distinct values. A missing key counts as one more."""
    kinds: list[Any] = []
    for value in (each.get(key, ...) for each in settings):
        kinds += [value] * (value not in kinds)
    return len(kinds)
