"""The phase that acts in the environment between updates."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from statistics import fmean
from typing import Any

from rlpipe.buffers.batch_loader import BatchLoader
from rlpipe.buffers.ring import Ring
from rlpipe.buffers.samplers import Sampler
from rlpipe.buffers.storage import Batch
from rlpipe.envs.collector import Collector
from rlpipe.training.exploration import Explorer
from rlpipe.training.phases import Phase


@dataclass(frozen=True, kw_only=True)
class UpdateSchedule:
    """Alternates environment steps and updates. No update is made for the first `warmup` of the `steps`."""

    steps: int
    warmup: int
    updates_per_step: float
    by_episode: bool = False

    @cached_property
    def _rate(self) -> Fraction:
        return Fraction(self.updates_per_step).limit_denominator(10**6)  # in floats, 100 * 0.29 is less than 29

    @cached_property
    def updates(self) -> int:
        return math.floor((self.steps - self.warmup) * self._rate)

    def steps_before(self, update: int) -> int:
        """Return the environment steps that the phase's update number `update`, from 0, waits for."""
        if update + 1 >= self.updates:
            return self.steps
        return self.warmup + math.ceil((update + 1) / self._rate)


class OnlinePhase(Phase):
    """Collects and trains, after `start` updates. `sampler` draws collected rows; `batches` may add recorded ones.

    Args:
        uniform_with: The number of recorded rows, if a collected row is to be drawn as often as a recorded one.
    """

    name = "online"

    def __init__(
        self,
        sampler: Sampler,
        batches: BatchLoader,
        collector: Collector,
        explorer: Explorer,
        schedule: UpdateSchedule,
        *,
        start: int,
        uniform_with: int | None = None,
    ) -> None:
        super().__init__(sampler, batches, start + schedule.updates)
        self.ring: Ring = sampler.windows.storage
        self.collector = collector
        self.explorer = explorer
        self.schedule = schedule
        self.start = start
        self.uniform_with = uniform_with
        self.episodes = 0
        self.episodes_owed = 0
        """The number of episodes that must end before the next update."""
        self.reported_steps = self.rows_drawn = self.online_rows_drawn = 0
        self.reported_seconds = 0.0

    @property
    def env_steps(self) -> int:
        return self.ring.written

    @property
    def begun(self) -> bool:
        return self.env_steps > 0

    def ready(self, step: int) -> bool:
        owing = self.episodes_owed > 0 and self.env_steps < self.schedule.steps
        return not owing and self.env_steps >= self.schedule.steps_before(step - self.start)

    def prepare(self) -> None:
        """Step every environment once."""
        if self.schedule.by_episode and self.episodes_owed <= 0:
            self.episodes_owed = self.ring.num_envs
        actions = self.explorer.act(self.collector.inputs(), self.env_steps)
        before = len(self.collector.finished)
        slots = self.ring.add(self.collector.step(actions[: self.schedule.steps - self.env_steps]))
        self.episodes += (ended := len(self.collector.finished) - before)
        self.episodes_owed -= ended
        self.sampler.add(slots)

    def batch(self, step: int) -> Batch:
        if self.uniform_with:
            self.batches.set_share(self.sampler, len(self.ring) / (len(self.ring) + self.uniform_with))
        self.rows_drawn += self.batches.size
        self.online_rows_drawn += self.batches.sizes.get(self.sampler, 0)
        return super().batch(step)

    def report(self) -> dict[str, float]:
        if not self.rows_drawn:
            return {}
        metrics = {
            "env_steps": self.env_steps,
            "env_steps_per_second": (self.env_steps - self.reported_steps) / (self.seconds - self.reported_seconds),
            "online_share": self.online_rows_drawn / self.rows_drawn,
            "online/episodes": self.episodes,
        }
        if self.collector.finished:
            returns, lengths = zip(*self.collector.finished, strict=True)
            metrics |= {"online/return_mean": fmean(returns), "online/length_mean": fmean(lengths)}
        if (epsilon := self.explorer.epsilon(self.env_steps)) is not None:
            metrics["epsilon"] = epsilon
        self.collector.finished.clear()
        self.reported_steps, self.reported_seconds = self.env_steps, self.seconds
        self.rows_drawn = self.online_rows_drawn = 0
        return metrics

    def summary(self) -> dict[str, float]:
        rate = self.env_steps / self.seconds if self.env_steps else 0.0
        return {"env_steps": self.env_steps, "episodes": self.episodes, "env_steps_per_second": rate}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"ring": self.ring.state_dict(), "episodes_started": self.collector.started}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.ring.load_state_dict(state["ring"])
        # Every episode so far has ended now, and one that had no row yet is skipped.
        self.episodes = self.collector.started = state["episodes_started"]
        self.reported_steps, self.reported_seconds = self.env_steps, self.seconds
