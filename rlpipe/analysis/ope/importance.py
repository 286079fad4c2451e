"""Self-normalised importance sampling and the weighted doubly robust estimate (Thomas and Brunskill, 2016).

Both are per-decision. Policies act greedily, so a step's ratio is 1 / probability where the logs took the policy's
action, and 0 elsewhere.
"""

import numpy as np

from rlpipe.analysis.ope.intervals import Bootstrap
from rlpipe.analysis.ope.logs import Logs

_LARGEST_LOG_WEIGHT = 300


class ImportanceWeights:
    """The products of the ratios along each checked episode. An episode that has ended keeps its last weight."""

    def __init__(self, logs: Logs, matches: np.ndarray, probabilities: np.ndarray, bootstrap: Bootstrap) -> None:
        self.logs, self.bootstrap = logs, bootstrap
        follows = (self._so_far(~matches) == 0) & logs.checked[logs.episode] & (logs.step < logs.horizon(1e-6))
        self.rows = np.flatnonzero(follows)
        self.steps = int(logs.step[self.rows].max(initial=0)) + 1
        self.weights = np.exp(self._so_far(-np.log(probabilities))[self.rows].clip(max=_LARGEST_LOG_WEIGHT))
        self.totals = bootstrap.counts @ self._with_ended(self.weights)

        # The steps count as much as they do in a logged return.
        shares = logs.shares
        squares = self._with_ended(self.weights**2).sum(0)
        sizes = _ratio(self.totals[0] ** 2, squares)
        sizes = np.append(sizes, np.full(len(shares) - self.steps, effective_size(self.weights[logs.last[self.rows]])))
        self.reach = float(1 - shares[sizes == 0].sum())
        """The share of the return that lies in steps up to which some episode follows the policy."""
        self.effective_size = float(1 / (shares / sizes.clip(min=1)).sum()) * bool(len(self.rows))
        """The effective number of episodes, as a harmonic mean over the steps."""

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Return, for each bootstrap sample, the discounted sum over steps of the weighted mean of rows' values."""
        sums = self.bootstrap.counts @ self._by_group_and_step(self.weights * values[self.rows])
        return _ratio(sums, self.totals) @ self.logs.discount ** np.arange(self.steps)

    def doubly_robust(self, q: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Return the model's value of the first states, corrected by its weighted TD errors."""
        return self.bootstrap.means(v[self.logs.starts]) + self.mean(td_errors(self.logs, q, v))

    def _so_far(self, values: np.ndarray) -> np.ndarray:
        totals = values.cumsum()
        return totals - (totals - values)[self.logs.starts][self.logs.episode]

    def _by_group_and_step(self, values: np.ndarray) -> np.ndarray:
        places = self.bootstrap.group[self.logs.episode[self.rows]] * self.steps + self.logs.step[self.rows]
        return np.bincount(places, values, self.bootstrap.groups * self.steps).reshape(-1, self.steps)

    def _with_ended(self, values: np.ndarray) -> np.ndarray:
        last = self.logs.last[self.rows]
        return self._by_group_and_step(values * ~last) + self._by_group_and_step(values * last).cumsum(1)


def td_errors(logs: Logs, q: np.ndarray, v: np.ndarray) -> np.ndarray:
    return (logs.rewards + logs.onward * np.roll(v, -1, axis=-1) - q) * logs.has_target


def effective_size(weights: np.ndarray) -> float:
    return float(_ratio(weights.sum() ** 2, (weights**2).sum()))


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return above / np.where(below > 0, below, np.inf)
