"""End a run when a metric reaches a bound."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from rlpipe.errors import unknown_name
from rlpipe.training.hook import Hook
from rlpipe.training.trainer import Trainer

log = logging.getLogger(__name__)


class StopAt(Hook):
    """Stops the run when a logged `metric` reaches a bound. In its name, a dot may stand for a slash."""

    def __init__(self, metric: str, at_least: float | None = None, at_most: float | None = None) -> None:
        self.metric = metric.replace("/", ".")
        self.at_least = math.inf if at_least is None else at_least
        self.at_most = -math.inf if at_most is None else at_most
        self.reached: dict[str, float] = {}
        self.seen: set[str] = set()
        self.warned = False

    def on_start(self, trainer: Trainer) -> None:
        # A resumed run that had stopped stays stopped, unless its bound has moved.
        earlier, self.reached = self.reached, {}
        self._check(trainer, earlier)

    def on_metrics(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        named = {name.replace("/", "."): value for name, value in metrics.items()}
        self.seen.update(named)
        if any(name.partition(".")[0] == self.metric.partition(".")[0] for name in named):
            self._warn_if_unseen()
        self._check(trainer, named)

    def on_end(self, trainer: Trainer) -> None:
        if trainer.finished and self.seen:
            self._warn_if_unseen()

    def state_dict(self) -> dict[str, Any]:
        return {"reached": self.reached}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reached = state["reached"]

    def _check(self, trainer: Trainer, named: Mapping[str, float]) -> None:
        value = named.get(self.metric, math.nan)
        if not self.reached and (value >= self.at_least or value <= self.at_most):
            self.reached = {self.metric: float(value)}
            log.info("Stopping at step %s: %s is %.4g", f"{trainer.step:,}", self.metric, value)
            trainer.stop()

    def _warn_if_unseen(self) -> None:
        if self.metric not in self.seen and not self.warned and not self.reached:
            self.warned = True
            log.warning("stop.metric cannot stop the run: %s", unknown_name("metric", self.metric, self.seen))
