"""Read the logs as each candidate sees them, and find the episodes that none has learned from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from rlpipe import schema
from rlpipe.analysis.ope.candidates import Candidate
from rlpipe.analysis.ope.logs import FOLDS, Logs
from rlpipe.buffers.table import Table
from rlpipe.coding import Coding
from rlpipe.config.settings import Settings
from rlpipe.errors import DataError, RlpipeError
from rlpipe.runs.dataset import Dataset, open_dataset
from rlpipe.tasks import TASKS

FEWEST_HELD_OUT = 30
MOST_ACTIONS = 1000

# All episodes are read, whole and at once. In other logs, the numbers of rows and episodes would mean other things.
_WHOLE = {"data.window": None, "data.qlearning_dataset": False, "data.best_fraction": 1.0, "data.weights": None}
_OTHER_SOURCE = {"data.format": None, "data.cut_at": None, "data.exclude_episodes": None}


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """The logs, with what each candidate would have done in them."""

    source: str
    logs: Logs
    chosen: np.ndarray
    """Each candidate's action for each row of `logs`."""
    trained_on: list[bool]
    """For each candidate, whether it has learned from the episodes that check it."""
    state_names: list[str]
    action_names: list[str]
    """The label of each discrete action, or the name of each value in a continuous one."""
    notes: list[str]
    warnings: list[str]
    """Those that hold for every estimate."""


def gather(candidates: Sequence[Candidate], data: str | None, discount: float, device: torch.device) -> Evidence:
    """Read `data`, or else the first run's own."""
    first = candidates[0]
    settings = first.settings.replace(_WHOLE | ({} if data is None else _OTHER_SOURCE | {"data.path": data}))
    if not _sources(settings):
        raise RlpipeError(f"{first.run} has no file of logs to read again. Name one with --data SOURCE")
    datasets: dict[Coding | None, Dataset] = {}
    for each in candidates:
        if each.coding not in datasets:
            datasets[each.coding] = _read(settings, each) if each.coding or not datasets else datasets[first.coding]
    table = datasets[first.coding].table
    coding = Coding.of(table.metadata)
    if schema.REWARD not in table.columns:
        advice = f". It is read with the columns of {first.run}, so put a run with a reward or a cost first"
        raise DataError(f"{table.source} has no rewards, so there is no return to estimate{advice * bool(coding)}")
    chosen = np.stack([_actions(each, datasets[each.coding].table, table, device) for each in candidates])

    count = _action_count(table, coding, chosen)
    logs, rows = Logs.of(table, discount, count)
    if coding and not any(settings.data.columns[role] for role in ("terminal", "not_terminal")):
        logs = replace(logs, timed_out=np.ones(logs.episodes, bool))  # no column says that an end was a terminal
    logs, state_names = _with_all_columns(logs, rows, [each.table for each in datasets.values()])
    unseen = np.stack([_unseen(each, datasets[each.coding], settings) for each in candidates])
    held_out = np.asarray(unseen.all(0))
    is_enough = data is None and held_out.sum() >= FEWEST_HELD_OUT
    logs = replace(logs, checked=held_out) if is_enough else logs
    trained_on = [not each[logs.checked].all() for each in unseen]
    notes = [_about_episodes(logs, int(held_out.sum()), any(trained_on), is_given=data is not None)]
    if len(rows) < len(table):
        notes.append(f"An episode ends at its first terminal, so {len(table) - len(rows):,} later rows are left out.")
    pieces = logs.in_pieces()
    cut = (
        f"There are too few episodes to resample, so they are cut into {pieces.episodes:,} pieces of about "
        f"{np.median(pieces.lengths):,.0f} steps. The value is the return of such a piece."
    )
    if pieces.episodes < FOLDS:
        raise DataError(f"{table.source} has only {len(logs):,} rows in {logs.episodes} episode(s), which is too few")
    names = coding and (coding.labels or coding.action_names)
    names = names or table.metadata.get("names", {}).get(schema.ACTION) or ()
    size = count or chosen.shape[-1]
    return Evidence(
        source=table.source,
        logs=pieces,
        chosen=np.ascontiguousarray(chosen[:, rows]),
        trained_on=trained_on,
        state_names=state_names,
        action_names=[*map(str, names), *(f"action {n}" if not names else "another" for n in range(size))][:size],
        notes=notes,
        warnings=[] if pieces is logs else [cut],
    )


def _sources(settings: Settings) -> list[str]:
    task = TASKS.get(settings.task)
    return settings.data.sources or [settings.task] * bool(task and task.has_data)


def _read(settings: Settings, candidate: Candidate) -> Dataset:
    """A policy observes its own columns. The other roles are those of the first run."""
    if candidate.coding:
        own = candidate.settings.data.columns
        settings = settings.replace({f"data.columns.{role}": own[role] for role in ("observation", "categorical")})
    return open_dataset(settings, None, images=False, coding=candidate.coding)


def _actions(candidate: Candidate, own: Table, shared: Table, device: torch.device) -> np.ndarray:
    """Return the candidate's actions in its own table, numbered as those of the shared one."""
    actions, logged = candidate.actions(own, device), shared.columns[schema.ACTION]
    kinds = [
        f"{each[0].numel()} continuous values" if each.is_floating_point() else "discrete"
        for each in (torch.from_numpy(actions), logged)
    ]
    if kinds[0] != kinds[1]:
        raise DataError(f"the actions of {candidate.run} are {kinds[0]}, but those of {shared.source} are {kinds[1]}")
    coding = Coding.of(shared.metadata)
    if coding and coding.labels and candidate.coding and candidate.coding.labels:
        actions = coding.indices(candidate.coding.labels)[actions]
        return np.where(actions < 0, len(coding.labels), actions)  # one more index for all that were never logged
    return actions


def _action_count(table: Table, coding: Coding | None, chosen: np.ndarray) -> int | None:
    if (logged := table.columns[schema.ACTION]).is_floating_point():
        return None
    count = max(int(logged.max()) + 1, int(chosen.max()) + 1, len(coding.labels or ()) if coding else 0)
    if logged.min() < 0 or count > MOST_ACTIONS:
        raise DataError(f"{table.source}: discrete actions must be numbered from 0, and be at most {MOST_ACTIONS:,}")
    return count


def _with_all_columns(logs: Logs, rows: np.ndarray, tables: Sequence[Table]) -> tuple[Logs, list[str]]:
    """Give FQE everything that any candidate observes. Also return the names of those values."""
    if (coding := Coding.of(tables[0].metadata)) is None:
        names = tables[0].metadata.get("names", {}).get(schema.name_of(schema.STATE), ())
        size = logs.states.shape[1]
        return logs, list(names) if len(names) == size else [f"observation {number}" for number in range(size)]
    names, states = list(coding.names), [logs.states]
    for table in tables[1:]:
        own = (Coding.of(table.metadata) or coding).names
        new = [place for place, name in enumerate(own) if name not in names]
        names += [own[place] for place in new]
        states.append(table.columns[schema.OBSERVATION].numpy()[:, new][rows])
    return replace(logs, states=np.hstack(states)), names


def _unseen(candidate: Candidate, dataset: Dataset, settings: Settings) -> np.ndarray:
    """Tell for each episode whether the candidate was trained without it."""
    own, table, unseen = candidate.settings, dataset.table, np.zeros(dataset.table.episodes, bool)
    if candidate.fingerprint != dataset.fingerprint:
        if not set(_sources(own)) & set(_sources(settings)):
            return ~unseen
        # It has read the same file otherwise, such as with another reward. Or the file has changed since.
        try:
            dataset = _read(own.replace(_WHOLE), candidate)
        except DataError:
            return unseen
        if candidate.fingerprint != dataset.fingerprint or not _line_up(table, dataset.table):
            return unseen
    if own.data.best_fraction == 1:  # or the held-out ones were picked by their returns
        unseen[dataset.held_out(own.data.holdout or 0).numpy()] = True
    return unseen


def _line_up(one: Table, other: Table) -> bool:
    return torch.equal(one.last, other.last) and torch.equal(one.columns[schema.ACTION], other.columns[schema.ACTION])


def _about_episodes(logs: Logs, held_out: int, trained_on: bool, *, is_given: bool) -> str:
    if not logs.checked.all():
        return f"The policies are checked on the {held_out:,} of {logs.episodes:,} episodes that every run held out."
    if not trained_on:
        return "The policies are checked on all episodes, which are taken to be new to them."
    if is_given:
        return "These episodes are not held out: a policy was trained on them."
    found = f"Only {held_out} episodes are held out by every run, and {FEWEST_HELD_OUT} are needed."
    return (
        f"{found if held_out else 'No episode is held out by every run.'} The estimates therefore use the training "
        "episodes. For a fair check, train with a larger data.holdout, or give other logs with --data."
    )
