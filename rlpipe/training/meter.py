"""Averages the updates' metrics, and notices when one stops being finite."""

from collections import defaultdict
from typing import Any

import torch

from rlpipe.errors import RlpipeError
from rlpipe.training.compile.tracing import UpdateMetrics

_MUST_BE_FINITE = ("loss", "grad_norm/")
_NOT_AVERAGED = ("lr/", "amp/scale")


class Diverged(RlpipeError):
    """A loss or a gradient is NaN or infinite."""


class Meter:
    def __init__(self) -> None:
        self.totals: dict[str, tuple[float, int]] = {}
        self.updates = 0
        self.seconds = 0.0

    def add(self, metrics: list[UpdateMetrics], first_step: int) -> None:
        """Add the metrics of consecutive updates. This is the only place where their values reach the host."""
        values = iter(torch.cat([update.values for update in metrics]).tolist())
        series = defaultdict(list)
        for step, update in enumerate(metrics, start=first_step):
            for name, value in zip(update.names, values, strict=False):
                if not abs(value) < float("inf") and name.startswith(_MUST_BE_FINITE):
                    raise Diverged(f"{name} became {value} (non-finite) at step {step}")
                series[name].append(value)
        for name, new in series.items():
            total, count = self.totals.get(name, (0.0, 0))
            self.totals[name] = (new[-1], 1) if name.startswith(_NOT_AVERAGED) else (total + sum(new), count + len(new))
        self.updates += len(metrics)

    def read(self) -> dict[str, float]:
        """Return the means since the last call."""
        means = {name: total / count for name, (total, count) in self.totals.items()}
        if self.updates:
            means["seconds_per_update"] = self.seconds / self.updates
        self.totals, self.updates, self.seconds = {}, 0, 0.0
        return means

    def state_dict(self) -> dict[str, Any]:
        """Return the running totals, since a checkpoint may fall between two calls of `read`."""
        return {"totals": dict(self.totals), "updates": self.updates, "seconds": self.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.totals, self.updates, self.seconds = dict(state["totals"]), state["updates"], state["seconds"]
