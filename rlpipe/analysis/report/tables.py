"""Build a report's tables and notes as plain text."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rlpipe.analysis.report.estimates import LOGGED, StoredValue, with_interval
from rlpipe.analysis.report.published import CITATIONS
from rlpipe.analysis.report.results import NORMALIZED, RESAMPLES, Aggregate, Cell, aggregates, mixes_physics

UNOFFICIAL, INCOMPLETE = "*", "†"

_TRAINING_LENGTH = "train.steps"


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


class Document(NamedTuple):
    tables: list[Table]
    notes: list[str]


def document(cells: Sequence[Cell]) -> Document:
    overall = aggregates(cells)
    tables = [_scores(cells, overall), _details(cells), _estimates(cells)]
    return Document([table for table in tables if table.rows], [*_legend(cells, overall), *_notes(cells)])


def as_overrides(settings: Mapping[str, Any]) -> str:
    """Write settings as command-line overrides."""
    return " ".join(f"{key}={format_value(value)}" for key, value in settings.items())


def format_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(format_value, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def updates(cell: Cell) -> list[int]:
    """Return the fewest and the most updates of the finished runs, or one number if they are equal."""
    steps = [summary["steps"] for summary in cell.summaries]
    return sorted({min(steps), max(steps)}) if steps else []


def _scores(cells: Sequence[Cell], overall: Mapping[str, Aggregate]) -> Table:
    columns = sorted({cell.column for cell in cells})
    rows = []
    for row in dict.fromkeys(cell.row for cell in cells):
        own = {cell.column: cell for cell in cells if cell.row == row}
        measure = next((cell.measure for cell in own.values() if cell.measure), NORMALIZED)
        label = row if measure == NORMALIZED else f"{row} ({measure})"
        rows.append([label, *(_entry(own[column]) if column in own else "" for column in columns)])
    if overall:
        rows.append(["IQM", *(_overall(overall[column]) if column in overall else "" for column in columns)])
    return Table("Final scores", ["Task", *columns], rows)


def _entry(cell: Cell) -> str:
    return _score(cell) + (f" ({cell.published.mean:.1f})" if cell.published else "")


def _score(cell: Cell) -> str:
    if cell.mean is not None:
        text = f"{cell.mean:.1f}" + ("" if cell.std is None else f" ± {cell.std:.1f}")
    elif cell.summaries:
        text = "no score"
    else:
        text = "failed" if all(run.failure for run in cell.runs) else "unfinished"
    return text + _marks([cell])


def _marks(cells: Sequence[Cell]) -> str:
    marks = UNOFFICIAL * any(cell.unofficial for cell in cells) + INCOMPLETE * any(cell.incomplete for cell in cells)
    return f" {marks}" if marks else ""


def _overall(aggregate: Aggregate) -> str:
    interval = " [{:.1f}, {:.1f}]".format(*aggregate.interval) if aggregate.interval else ""
    return f"{aggregate.iqm:.1f}{interval}{_marks(aggregate.cells)}, {len(aggregate.cells)} tasks"


def _details(cells: Sequence[Cell]) -> Table:
    rows = [
        [
            cell.row,
            cell.column + ("" if cell.target_return is None else f", target return {cell.target_return:g}"),
            _score(cell),
            f"{len(cell.summaries)} of {len(cell.runs)}" if cell.incomplete else str(len(cell.runs)),
            " to ".join(f"{steps:,}" for steps in updates(cell)),
            str(cell.published or ""),
            cell.simulator,
        ]
        for cell in cells
    ]
    return Table("Details", ["Task", "Algorithm", "Score", "Seeds", "Updates", "Published", "Simulator"], rows)


def _estimates(cells: Sequence[Cell]) -> Table:
    """Rank the runs that `rlpipe ope` has estimated. Only estimates from the same logs and discount compare."""
    groups: dict[tuple[str, float], list[tuple[str, StoredValue]]] = {}
    for cell in cells:
        for run in cell.runs:
            if found := run.estimate:
                key = (f"{Path(found.data).name}, discount {found.discount:g}", found.logged.value)
                name = f"{cell.column}, seed {run.seed}, step {found.step:,}"
                groups.setdefault(key, [(LOGGED, found.logged)]).append((name, found.policy))
    rows = []
    for (logs, _), entries in groups.items():
        size = max(abs(each.value) for _, each in entries)
        for rank, (name, each) in enumerate(sorted(entries, key=lambda entry: -entry[1].value), 1):
            warnings = "; ".join(re.split("[:,.]", text)[0] for text in each.warnings)
            rows.append([logs, str(rank), name, with_interval(each, size), warnings])
    return Table("Estimates from logs", ["Logs", "Rank", "Policy", "Estimated return", "Warnings"], rows)


def _legend(cells: Sequence[Cell], overall: Mapping[str, Aggregate]) -> list[str]:
    names = dict.fromkeys(cell.published.source for cell in cells if cell.published)
    sources = [f"{name} ({CITATIONS[name]})" for name in names]
    task_sets = {tuple(cell.row for cell in aggregate.cells) for aggregate in overall.values()}
    lines = {
        "Scores are those of each run's last checkpoint: the mean ± the sample standard deviation over seeds. "
        "They are normalized unless the task names another measure.": True,
        f"In brackets stands the published score, from {' and '.join(sources)}.": sources,
        f"{UNOFFICIAL} marks data that is not verified as an official file.": any(cell.unofficial for cell in cells),
        f"{INCOMPLETE} marks unfinished or failed runs, which are left out of the score.": any(
            cell.incomplete for cell in cells
        ),
        "IQM is the interquartile mean of all finished runs' normalized scores, with a 95% interval from "
        f"{RESAMPLES:,} bootstrap samples, stratified by task.": overall,
        "An IQM has no interval where a task has a single seed.": any(not each.interval for each in overall.values()),
        "Scores from D4RL's simulators and from the stock ones are never averaged.": mixes_physics(cells),
        "The IQMs cover different tasks, so they do not compare.": len(task_sets) > 1,
        "Estimated returns come from `rlpipe ope`, with 90% intervals. They are discounted, and are no scores.": any(
            run.estimate for cell in cells for run in cell.runs
        ),
        "To rank runs that have no score, run `rlpipe ope` on them. Validation loss does not rank RL policies.": any(
            run.summary and not cell.scores and not run.estimate for cell in cells for run in cell.runs
        ),
    }
    return [line for line, applies in lines.items() if applies]


def _notes(cells: Sequence[Cell]) -> list[str]:
    notes = []
    for column in sorted({cell.column for cell in cells}):
        own = [cell for cell in cells if cell.column == column]
        tasks_by_changes: dict[str, list[str]] = {}
        for cell in own:
            # The details give the number of updates, and a column's name has what sets it apart.
            named = {_TRAINING_LENGTH, *(word.partition("=")[0] for word in column.split())}
            if changes := {key: value for key, value in cell.changes.items() if key not in named}:
                tasks_by_changes.setdefault(as_overrides(changes), []).append(cell.row)
        for text, tasks in tasks_by_changes.items():
            where = "" if len(tasks) == len(own) else f" on {', '.join(tasks)}"
            notes.append(f"{column}{where} departs from its default settings: {text}")
    for cell in cells:
        where = f"{cell.row}, {cell.column}, seed"
        notes += [f"{where} {run.seed}: {run.state}, in {run.folder}" for run in cell.incomplete]
        notes += [f"{where} {run.seed}: {run.folder} repeats it, and is not counted" for run in cell.repeats]
        for summary in cell.summaries:
            if stop := summary.get("stopped_by"):
                notes.append(f"{where} {summary['seed']}: stopped as soon as it had {as_overrides(stop)}")
    return notes
