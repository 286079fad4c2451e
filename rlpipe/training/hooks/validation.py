"""Validate a policy on held-out episodes, which needs no simulator."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from rlpipe import schema
from rlpipe.buffers.hindsight import Hindsight, observed_keys
from rlpipe.buffers.mixture import weighted_parts
from rlpipe.buffers.samplers import usable_rows
from rlpipe.buffers.table import Table
from rlpipe.buffers.windows import Windows
from rlpipe.envs.evaluator import evaluating
from rlpipe.errors import DataError
from rlpipe.policies.policy import ChunkSpec, Policy
from rlpipe.training.hook import Hook
from rlpipe.training.hooks.checkpointing import Best
from rlpipe.training.trainer import Trainer

log = logging.getLogger(__name__)

# Limits that keep a validation as cheap as a few dozen updates.
_LOSS_BATCHES = 32
_PREDICTED_STEPS = 2000
_PLANS = 32


@dataclass(frozen=True)
class Predictions:
    """A policy's actions for recorded observations, with shape (steps, values), over consecutive held-out steps."""

    predicted: Tensor
    recorded: Tensor
    episode: Tensor
    sources: Sequence[tuple[float, int]] = ()
    """Each weighted source's share of the error, and its number of steps."""

    @property
    def error(self) -> float:
        """The mean absolute difference, in the actions' own units. For discrete actions, the share that differ."""
        difference = self.predicted - self.recorded
        errors = (difference.abs() if self.predicted.is_floating_point() else difference != 0).float()
        shares, steps = zip(*self.sources or [(1.0, len(errors))], strict=True)
        return sum(share * float(own.mean()) for share, own in zip(shares, errors.split(steps), strict=True))


def predict(
    policy: TensorDictModuleBase, table: Table, episodes: Tensor, device: torch.device, *, batch_size: int
) -> Predictions:
    """Predict the actions of recorded episodes. Chunks follow each other from each episode's start, with no overlap."""
    spec = policy.chunk_spec if isinstance(policy, Policy) else ChunkSpec()
    act = policy.predict_chunk if isinstance(policy, Policy) else lambda batch: policy(batch)[schema.ACTION]
    span, read = spec.length, [*policy.in_keys, *spec.recorded_keys]
    most = min(math.ceil(_PREDICTED_STEPS / span), _PLANS if spec.expensive else _PREDICTED_STEPS)
    sources = [
        (share, _chunk_starts(table, firsts, span, math.ceil(share * most)))
        for share, firsts in weighted_parts(table.shares, table.starts[episodes])
    ]
    starts = torch.cat([own for _, own in sources])
    keys = [key for key in (*table.keys, *table.on_request) if any(schema.within(key, group) for group in read)]
    inputs = Windows(table, keys, spec.windows)
    goal_keys = observed_keys(keys) if any(schema.within(key, schema.GOAL) for key in read) else []

    def batch_at(rows: Tensor) -> TensorDictBase:
        batch = inputs.take(rows).set(schema.IS_INIT, torch.ones(len(rows), 1, dtype=torch.bool))
        if goal_keys:  # the goal is where the episode ends
            hindsight, episode = Hindsight(table, goal_keys, rows), table.columns[schema.EPISODE][rows].numpy()
            batch.update(hindsight.observations((schema.GOAL,), hindsight.ends[episode], episode))
        return batch.to(device)

    with evaluating(policy, device, seed=0):
        parts = [act(batch_at(rows)) for rows in starts.split(batch_size)]
    predicted = torch.cat(parts).cpu().reshape(len(starts), span, -1)
    recorded = Windows(
        table, [schema.ACTION, schema.EPISODE], dict.fromkeys([schema.ACTION, schema.EPISODE], range(span))
    ).take(starts)
    real = recorded[schema.MASK, schema.ACTION]
    actions = recorded[schema.ACTION].reshape(predicted.shape)
    masks = real.split([len(own) for _, own in sources])
    steps = [(share, int(mask.sum())) for (share, _), mask in zip(sources, masks, strict=True)]
    return Predictions(predicted[real], actions[real], recorded[schema.EPISODE][real], steps)


def _chunk_starts(table: Table, firsts: Tensor, span: int, count: int) -> Tensor:
    """Return the first row of at most `count` chunks, given the first row of each episode."""
    ends = table.ends[table.columns[schema.EPISODE][firsts[:count]]]
    starts = [torch.arange(first, end, span) for first, end in zip(firsts.tolist(), ends.tolist(), strict=False)]
    return torch.cat(starts)[:count]


class Validate(Hook):
    """Measures the objective's loss, on the same rows and with the same noise each time to keep values comparable.

    Weighted sources count by their weights, as they do in training.
    """

    def __init__(
        self,
        windows: Windows[Table],
        episodes: Tensor,
        *,
        every: int,
        best: Best | None,
        draw: Callable[[Predictions], None],
    ) -> None:
        rows = usable_rows(windows)
        self.rows = rows[torch.isin(windows.storage.columns[schema.EPISODE][rows], episodes)]
        self.windows = windows
        self.episodes = episodes
        self.every = every
        self.best = best
        self.draw = draw
        self.step: int | None = None
        self.results: dict[str, float] = {}

    def on_start(self, trainer: Trainer) -> None:
        if self.windows.reads(schema.NEXT_OBSERVATION):
            log.info("Validation loss does not rank RL policies. With no simulator, compare them with rlpipe ope")
        if self.best and self.step == trainer.step:  # this replaces a damaged best.pt, also in a finished run
            self.best.offer(self.results["loss"], trainer)

    def measure(self, trainer: Trainer) -> Mapping[str, float]:
        if trainer.interrupted or self.step == trainer.step:
            return {}
        device, size = trainer.precision.device, trainer.batch_size
        with trainer.precision.autocast(frozen=True):
            measured = self._measure(trainer)
            predictions = predict(
                trainer.objective.policy, self.windows.storage, self.episodes, device, batch_size=size
            )
        self.step = trainer.step
        self.results = {"episodes": len(self.episodes), **measured, "action_error": predictions.error}
        self.draw(predictions)
        if self.best:
            self.best.offer(measured["loss"], trainer)
        if not trainer.finished:
            log.info("%s: %s", trainer.position, describe_validation(self.results))
        return {f"validation/{name}": self.results[name] for name in self.results if name != "episodes"}

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "results": self.results}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.results = state["step"], state["results"]

    def _measure(self, trainer: Trainer) -> dict[str, float]:
        size, device = trainer.batch_size, trainer.precision.device
        if not (sources := weighted_parts(self.windows.storage.shares, self.rows)):
            raise DataError(f"{self.windows.storage.source}: no held-out row has a TD target. Change data.holdout")
        spread = [(share, rows[:: math.ceil(len(rows) / (share * _LOSS_BATCHES * size))]) for share, rows in sources]
        parts = [(share * len(part) / len(rows), part) for share, rows in spread for part in rows.split(size)]
        loss, rng = 0.0, np.random.default_rng(0)
        tallies: dict[str, Tensor] = {}
        with evaluating(trainer.objective, device, seed=0):
            for weight, part in parts:
                batch = self.windows.take(part)
                if goals := trainer.objective.goals:
                    hindsight = Hindsight(self.windows.storage, observed_keys(self.windows.keys), self.rows)
                    batch.update(hindsight.draw(batch, goals, [rng], len(part)))
                with torch.enable_grad():  # a loss may take gradients itself, as a gradient penalty does
                    outputs = trainer.objective(batch := batch.to(device)).detach()
                loss += weight * sum(float(value) for name, value in outputs.items() if name.startswith("loss"))
                for name, counts in trainer.objective.tallies(batch).items():
                    tallies[name] = torch.stack(counts) + tallies.get(name, 0)
        ratios = {name: float(right / count) if count else 1.0 for name, (right, count) in tallies.items()}
        return {"loss": loss, **ratios}


def describe_validation(results: Mapping[str, float]) -> str:
    values = ", ".join(f"{name.replace('_', ' ')} {results[name]:.4g}" for name in results if name != "episodes")
    return f"validation {values} ({results['episodes']} held-out episodes)"
