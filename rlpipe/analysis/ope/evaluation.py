"""Evaluate runs from logs, and record the result in their folders."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlpipe.analysis.ope.candidates import Candidate, open_candidates
from rlpipe.analysis.ope.estimates import Estimate, PolicyEstimate, estimate
from rlpipe.analysis.ope.sources import Evidence, gather
from rlpipe.analysis.report.estimates import ESTIMATE_FILE
from rlpipe.errors import RlpipeError
from rlpipe.training.devices import choose_device

log = logging.getLogger(__name__)

DISCOUNT = 0.99


class Entry(NamedTuple):
    """A candidate with its estimate, and its action in each row."""

    candidate: Candidate
    estimate: PolicyEstimate
    actions: np.ndarray


@dataclass(frozen=True)
class Evaluation:
    evidence: Evidence
    logged: Estimate
    checkpoints: list[list[Entry]]
    """For each run, every checkpoint that was estimated."""
    notes: list[str]

    @property
    def policies(self) -> list[Entry]:
        """Each run's highest checkpoint. One that is credibly better than the logs comes before any other."""
        return [max(reversed(entries), key=_rank) for entries in self.checkpoints]

    @property
    def best(self) -> Entry | None:
        """The highest policy among those that are credibly better than the logs."""
        highest = max(self.policies, key=_rank)
        return highest if highest.estimate.credibly_better else None


def evaluate(
    runs: Sequence[str],
    *,
    data: str | None = None,
    discount: float | None = None,
    checkpoint: str | int | None = "last",
    overrides: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Estimate the runs' returns. With `checkpoint=None`, estimate all the checkpoints that they have kept."""
    by_run = open_candidates(runs, checkpoint, overrides or {})
    candidates, notes = [each for own in by_run for each in own], []
    for each in candidates if checkpoint is None else ():
        if each.settings.has_simulator and each.settings.eval.episodes:
            raise RlpipeError(f"{each.run} has a simulator, which has chosen its best checkpoint already")
    if discount is None:
        found = [each.settings.algo.get("discount") for each in candidates]
        discount, *others = dict.fromkeys(g for g in found if isinstance(g, int | float) and 0 <= g <= 1) or [DISCOUNT]
        notes += [f"The runs differ in their discounts. All are judged at {discount:g}; see --discount."] * bool(others)
    device = choose_device("auto")
    evidence = gather(candidates, data, float(discount), device)
    logged, estimates = estimate(
        evidence.logs, evidence.chosen, trained_on=evidence.trained_on, device=device, warnings=evidence.warnings
    )
    entries = iter(map(Entry, candidates, estimates, evidence.chosen))
    return Evaluation(evidence, logged, [[next(entries) for _ in own] for own in by_run], evidence.notes + notes)


def save(evaluation: Evaluation, *, as_best: bool) -> None:
    """Write `ope.json` into each run's folder, for reports. With `as_best`, also replace its `best.pt`."""
    evidence = evaluation.evidence
    shared = {"data": evidence.source, "discount": evidence.logs.discount, "logged": evaluation.logged.plain()}
    for candidate, found, _ in evaluation.policies:
        folder = candidate.folder
        if as_best:
            stored = folder.checkpoints.load(candidate.step)
            kept = {name: stored[name] for name in ("step", "policy", "profile") if name in stored}
            folder.checkpoints.save(folder.checkpoints.best, kept | {"estimate": found.value})
            log.info("Saved step %s as %s", f"{candidate.step:,}", folder.checkpoints.best)
        try:
            folder.write_json(folder.path / ESTIMATE_FILE, shared | {"step": candidate.step, "policy": found.plain()})
        except (OSError, RlpipeError) as error:
            log.warning("The estimate is not saved in %s: %s", folder.path, error)


def _rank(entry: Entry) -> tuple[bool, bool, float]:
    return entry.estimate.credibly_better, entry.estimate.is_supported, entry.estimate.value
