"""Turn logs and the candidates' actions into estimates, warnings and a choice."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch

from rlpipe.analysis.ope.behaviour import clone
from rlpipe.analysis.ope.fqe import FQE
from rlpipe.analysis.ope.importance import ImportanceWeights, effective_size, td_errors
from rlpipe.analysis.ope.intervals import Bootstrap, Interval
from rlpipe.analysis.ope.logs import Logs
from rlpipe.analysis.ope.refit import refit

FEWEST_EPISODES = 20
SMALL_SAMPLE, _TINY_SAMPLE = 100, 30
MOST_UNSUPPORTED = 0.1
RISK = 0.025
"""The chance that noise alone makes any of the candidates look credibly better than the logs."""


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A discounted return per episode, in reward units, with its 90% interval."""

    value: float
    low: float
    high: float
    warnings: list[str] = field(default_factory=list)
    effective_sample_size: float | None = None

    def plain(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(Estimate)}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class PolicyEstimate(Estimate):
    gain: Interval
    """The difference from the logged behaviour."""
    is_supported: bool
    """Whether the logs have enough episodes, and enough rows like the policy's own."""
    credibly_better: bool
    estimators: dict[str, Estimate]
    unsupported: np.ndarray
    """For each row, whether the logs have next to nothing like the policy's action there."""


class _Samples(NamedTuple):
    """An estimate on the data and on each bootstrap sample, and the error that resampling does not show."""

    values: np.ndarray
    error: float
    effective_size: float


def estimate(
    logs: Logs, chosen: np.ndarray, *, trained_on: Sequence[bool], device: torch.device, warnings: Sequence[str] = ()
) -> tuple[Estimate, list[PolicyEstimate]]:
    """Return the logged behaviour's estimate and each candidate's.

    Args:
        chosen: Each candidate's action for each row.
        trained_on: For each candidate, whether it has learned from the checked episodes.
        warnings: Those to give with every estimate.
    """
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        estimator = _Estimator(logs, chosen, device, warnings)
    logged = Estimate(**estimator.bootstrap.interval(estimator.logged)._asdict(), warnings=estimator.shared_warnings)
    return logged, [estimator.judge(number, seen) for number, seen in enumerate(trained_on)]


class _Estimator:
    def __init__(self, logs: Logs, chosen: np.ndarray, device: torch.device, warnings: Sequence[str]) -> None:
        self.logs, self.chosen, self.bootstrap = logs, chosen, Bootstrap(logs.episodes)
        self.logged = self.bootstrap.means(logs.returns)
        few = f"There are only {logs.episodes} episodes, so the interval is rough."
        self.shared_warnings = [*warnings, *[few] * (logs.episodes < FEWEST_EPISODES)]
        torch.manual_seed(0)
        self.behaviour = clone(logs, chosen, device)
        self.probabilities = self.behaviour.probabilities if logs.probabilities is None else logs.probabilities
        # The fitted estimate learns from every logged action, and the strict one only from the policy's own.
        emphases = [np.broadcast_to(logs.checked[logs.episode], chosen.shape[:2]).astype(np.float32)]
        if self.probabilities is not None:
            emphases.append(emphases[0] * (chosen == logs.actions) / self.probabilities)
        torch.manual_seed(0)
        fqe = FQE(logs, chosen, device)
        fqe.fit()
        self.values = refit(fqe, emphases)

    def judge(self, number: int, trained_on: bool) -> PolicyEstimate:
        logs, bootstrap, by_network = self.logs, self.bootstrap, self.values.by_network[number]
        fitted, strict = (self._corrected(emphasis, number) for emphasis in (0, -1))
        # The strict estimate is less biased and noisier, so it moves the value only by what noise does not explain.
        gap = strict.values - fitted.values
        noise = 2 * bootstrap.deviations(gap, np.sqrt(max(strict.error**2 - fitted.error**2, 0))).var()
        is_luck = trained_on and gap[0] > 0  # a policy remembers which of its training rows turned out well
        value = fitted.values[0] + (0 if is_luck or gap[0] ** 2 <= noise else gap[0] - noise / gap[0])

        refitting = abs(by_network.mean() - self.values.unrefitted[number].mean())
        fit_error = max(by_network.std(ddof=1), refitting / 2)
        both = [each._replace(error=float(np.hypot(each.error, fit_error))) for each in (fitted, strict)]
        intervals = [self._clipped(bootstrap.interval(each.values, each.error)) for each in both]
        overall = self._clipped(_spanning(value, intervals))
        gain = overall.value - self.logged[0]
        estimators = {"fqe": Estimate(**intervals[0]._asdict())} | self._weighted(number)

        unsupported = self.behaviour.unsupported[number]
        outside = float(np.average(unsupported, weights=logs.discount**logs.step))
        size = min(fitted.effective_size, strict.effective_size)
        scale = max(abs(self.logged[0]), abs(overall.value), logs.returns.std())
        gains = _spanning(gain, [bootstrap.interval(each.values - self.logged, each.error) for each in both])
        is_supported = outside <= MOST_UNSUPPORTED and size >= _TINY_SAMPLE and logs.episodes >= FEWEST_EPISODES / 2
        is_above = gain > 1e-3 * scale and self._is_above_logs(both, trained_on)
        is_better = bool(is_supported and is_above and not logs.is_thin)
        checks = {
            f"It leaves the data's support: in {outside:.0%} of the states, the logs have next to no action like its "
            "own. The true value may lie far outside the interval.": outside > MOST_UNSUPPORTED,
            "It may drift out of the data's support: over many steps, continuous actions can lead to states that the "
            "logs lack. The true value may lie far below the interval.": logs.is_thin,
            f"The effective sample size is small: the estimate rests on about {size:.0f} rows.": size < SMALL_SAMPLE,
            f"FQE has not settled: separate fits differ by about {fit_error:.3g}.": fit_error > 0.05 * scale,
            "It was trained on these episodes, so the estimate may be too high.": trained_on,
            "The gain is clear in only one of FQE's two corrections, so its interval includes 0.": is_better
            and gains.low <= 0,
        }
        warnings = self.shared_warnings + [text for text, applies in checks.items() if applies]
        return PolicyEstimate(
            **overall._asdict(),
            warnings=warnings + _disagreements(estimators, intervals[1], 0.02 * scale),
            effective_sample_size=size,
            gain=gains,
            is_supported=is_supported,
            credibly_better=is_better,
            estimators=estimators,
            unsupported=unsupported,
        )

    def _is_above_logs(self, both: Sequence[_Samples], trained_on: bool) -> bool:
        """One of the two estimates must be well above the logs, and the other must agree."""
        gains = [(each.values - self.logged, each.error) for each in both]
        fitted, strict = (gain[0] / (self.bootstrap.deviations(gain, error).std() + 1e-300) for gain, error in gains)
        margin = NormalDist().inv_cdf(1 - RISK / len(self.chosen))
        if trained_on:
            return fitted > 1.5 * margin and strict > margin
        return (fitted > margin and strict > 0.5) or (strict > margin and fitted > -1)

    def _clipped(self, interval: Interval) -> Interval:
        return Interval(*np.clip(interval, *self.logs.bounds).tolist())

    def _corrected(self, emphasis: int, number: int) -> _Samples:
        """Return FQE's value of the first states, plus the weighted TD errors of rows that its networks never saw."""
        logs, values, weights = self.logs, self.values, self.values.weights[emphasis, number]
        errors = td_errors(logs, values.q[number], values.v[number])
        samples = self.bootstrap.means(values.v[number, logs.starts] + logs.per_episode(weights * errors))
        # A rare outcome, such as a click, may be missing from the rows that count. Allow for one more of the largest.
        typical = (weights**2).sum() / max(np.abs(weights).sum(), 1e-300)
        return _Samples(samples, float(typical * np.abs(errors).max() / logs.episodes), effective_size(weights))

    def _weighted(self, number: int) -> dict[str, Estimate]:
        if self.probabilities is None:
            return {}
        logs, bootstrap = self.logs, self.bootstrap
        weights = ImportanceWeights(logs, self.chosen[number] == logs.actions, self.probabilities, bootstrap)
        found = {
            "importance_sampling": weights.mean(logs.rewards),
            "doubly_robust": weights.doubly_robust(self.values.q[number], self.values.v[number]),
        }
        size, warnings = weights.effective_size, []
        if weights.reach < 0.99:
            warnings = [f"No episode follows the policy through the last {1 - weights.reach:.0%} of the return."]
        elif size < SMALL_SAMPLE:
            warnings = [f"The effective sample size is only {size:.0f} episodes."]
        return {
            name: Estimate(**bootstrap.interval(samples)._asdict(), warnings=warnings, effective_sample_size=size)
            for name, samples in found.items()
        }


def _disagreements(estimators: dict[str, Estimate], strict: Interval, slack: float) -> list[str]:
    """Name the estimators that have enough data, and whose intervals lie clear of FQE's."""
    fqe, others = estimators["fqe"], dict[str, Estimate | Interval]()
    others |= {name.replace("_", " "): each for name, each in estimators.items() if not each.warnings}
    others["the rows that have the policy's own action"] = strict
    apart = [
        f"{each.value:.4g} by {name}"
        for name, each in others.items()
        if each.low > fqe.high + slack or each.high < fqe.low - slack
    ]
    return [f"The estimators disagree: {fqe.value:.4g} by FQE, but {' and '.join(apart)}."] if apart else []


def _spanning(value: float, intervals: Sequence[Interval]) -> Interval:
    return Interval(float(value), min(each.low for each in intervals), max(each.high for each in intervals))
