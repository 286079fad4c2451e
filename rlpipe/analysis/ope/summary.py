"""Write an evaluation as JSON, and as a table with its warnings."""

from functools import partial
from typing import Any

from rlpipe.analysis.ope.departures import departs
from rlpipe.analysis.ope.evaluation import Entry, Evaluation
from rlpipe.analysis.ope.intervals import LEVEL
from rlpipe.analysis.report.estimates import LOGGED, with_interval
from rlpipe.analysis.report.markup import aligned, one_line
from rlpipe.analysis.report.tables import Table

FORMAT = 1

_WEIGHTED = {"importance_sampling": "Importance sampling", "doubly_robust": "Doubly robust"}


def as_object(evaluation: Evaluation) -> dict[str, Any]:
    evidence, logs, best = evaluation.evidence, evaluation.evidence.logs, evaluation.best
    policies = []
    for entry, entries in zip(evaluation.policies, evaluation.checkpoints, strict=True):
        candidate, found, actions = entry
        own = {"run": candidate.run, "algo": candidate.settings.algo_name, "step": candidate.step, **found.plain()}
        own |= {"gain": found.gain._asdict(), "credibly_better": found.credibly_better}
        own |= {"departs": float(departs(logs, actions).mean()), "unsupported": float(found.unsupported.mean())}
        own |= {"estimators": {name: each.plain() for name, each in found.estimators.items()}}
        steps = [{"step": each.candidate.step, **each.estimate.plain()} for each in entries]
        policies.append(own | ({"checkpoints": steps} if len(steps) > 1 else {}))
    return {
        "format": FORMAT,
        "data": evidence.source,
        "rows": len(logs),
        "episodes": logs.episodes,
        "checked_episodes": int(logs.checked.sum()),
        "held_out": not any(evidence.trained_on),
        "discount": logs.discount,
        "level": LEVEL,
        "notes": notes(evaluation),
        "logged": evaluation.logged.plain(),
        "policies": policies,
        "best": best and best.candidate.run,
    }


def as_text(evaluation: Evaluation) -> str:
    remarks = [*notes(evaluation), *(f"Warning, {name}: {text}" for name, text in warnings(evaluation))]
    parts = [one_line(heading(evaluation)), aligned(table(evaluation), one_line)]
    return "\n\n".join([*parts, "\n".join(f"- {one_line(text)}" for text in remarks), one_line(verdict(evaluation))])


def heading(evaluation: Evaluation) -> str:
    logs = evaluation.evidence.logs
    return (
        f"Return per episode at a discount of {logs.discount:g}, with {LEVEL:.0%} intervals, "
        f"from {len(logs):,} rows in {logs.episodes:,} episodes of {evaluation.evidence.source}"
    )


def named(evaluation: Evaluation) -> list[tuple[str, Entry]]:
    """Return every estimated checkpoint with its name."""
    return [
        (entry.candidate.run + f", step {entry.candidate.step:,}" * (len(entries) > 1), entry)
        for entries in evaluation.checkpoints
        for entry in entries
    ]


def table(evaluation: Evaluation) -> Table:
    logs, logged, entries = evaluation.evidence.logs, evaluation.logged, named(evaluation)
    size = max(abs(each.value) for each in (logged, *(entry.estimate for _, entry in entries)))
    shown = partial(with_interval, size=size)
    # Weighting whole episodes says little where few of them follow a policy.
    usable = [
        {name: each for name, each in entry.estimate.estimators.items() if not each.warnings} for _, entry in entries
    ]
    weighted = [name for name in _WEIGHTED if any(name in own for own in usable)]
    rows = [[LOGGED, shown(logged), "", "", *[""] * len(weighted)]]
    for (name, (_, found, actions)), own in zip(entries, usable, strict=True):
        others = [shown(own[each]) if each in own else "too few episodes" for each in weighted]
        marked = name + " (!)" * bool(found.warnings)
        rows.append(
            [marked, shown(found), shown(found.gain, sign="+"), f"{departs(logs, actions).mean():.0%}", *others]
        )
    return Table("Estimates", ["Policy", "Value", "Gain", "Departs", *(_WEIGHTED[name] for name in weighted)], rows)


def notes(evaluation: Evaluation) -> list[str]:
    logs = evaluation.evidence.logs
    cloned = "The logs have no probabilities, so those of a cloned policy stand in for them."
    return evaluation.notes + [cloned] * bool(logs.action_count and logs.probabilities is None)


def warnings(evaluation: Evaluation) -> list[tuple[str, str]]:
    """Return each warning once, with the names of the policies that have it."""
    entries, names = named(evaluation), dict[str, list[str]]()
    for name, entry in entries:
        for text in entry.estimate.warnings:
            names.setdefault(text, []).append(name)
    return [("every policy" if len(own) == len(entries) > 1 else ", ".join(own), text) for text, own in names.items()]


def verdict(evaluation: Evaluation) -> str:
    if (best := evaluation.best) is None:
        return f"Best: the {LOGGED}. No policy is credibly better."
    return f"Best: {next(name for name, entry in named(evaluation) if entry is best)}"
