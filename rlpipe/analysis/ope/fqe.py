"""Fitted Q evaluation (Le, Voloshin and Yue, 2019), with one stacked network for each candidate and fold."""

import logging
from collections import deque

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlpipe.analysis.ope.fitting import fit
from rlpipe.analysis.ope.logs import FOLDS, Logs, standardised
from rlpipe.networks.mlp import MLP, StackedLinear
from rlpipe.objectives.base import Objective, frozen_copy
from rlpipe.objectives.stages import Adam, Descend, Stage, Track
from rlpipe.schema import Key
from rlpipe.training.compile.cxx import has_compiler

log = logging.getLogger(__name__)

LR, TAU, WEIGHT_DECAY = 3e-3, 0.2, 0.1
UPDATES = (500, 10_000)
WORTH_COMPILING = 5 * 10**8  # updates times weights


class Critics(nn.Module):
    """Stacked Q networks. Every candidate's networks start from the same weights, so its place changes nothing."""

    def __init__(self, inputs: int, width: int, candidates: int) -> None:
        super().__init__()
        self.body = MLP(inputs, [width], width, copies=FOLDS, layer_norm=True)
        self.head = StackedLinear(width, 1, FOLDS)
        for parameter in self.parameters():
            parameter.data = parameter.data.repeat(candidates, 1, 1)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values and the last layer's features, for inputs of shape (candidates, FOLDS, rows, size)."""
        hidden = self.body(inputs.flatten(0, 1))
        features = nn.functional.layer_norm(hidden, hidden.shape[-1:]).relu()
        return self.head(features).view(inputs.shape[:3]), features.unflatten(0, inputs.shape[:2])


class FQE(Objective):
    """Regresses Q(s, a) on r + discount * Q(s', policy(s')).

    A network gives the difference from the logged return-to-go at the same step, in units of that return's spread.
    """

    def __init__(self, logs: Logs, chosen: np.ndarray, device: torch.device) -> None:
        """`chosen` holds each candidate's action for each row."""
        super().__init__()
        self.logs, self.candidates, self.count = logs, len(chosen), logs.action_count
        self.baseline, self.scale = _baseline(logs)
        actions, chosen = (each if self.count else standardised(each, logs.actions) for each in (logs.actions, chosen))
        following = np.minimum(np.arange(len(logs)) + 1, len(logs) - 1)
        shaped = logs.rewards + logs.onward * self.baseline[following] - self.baseline
        floats = {
            "reward": shaped / self.scale,
            "onward": logs.onward,
            "next_bounds": (np.array(logs.bounds) - self.baseline[following, None]) / self.scale,
        }
        arrays = {"input": logs.inputs, "action": actions}
        arrays |= {"next_input": logs.inputs[following], "next_chosen": chosen.swapaxes(0, 1)[following]}
        arrays |= {name: values.astype(np.float32) for name, values in floats.items()}
        self.columns: dict[Key, Tensor] = {name: torch.from_numpy(each).to(device) for name, each in arrays.items()}
        self.chosen = torch.from_numpy(chosen).to(device)
        size = logs.inputs.shape[1] + (self.count or actions.shape[1])
        self.critics = Critics(size, 64 if self.count or size < 16 else 128, self.candidates)
        self.targets = frozen_copy(self.critics)

    def stages(self) -> list[Stage]:
        optimizer = Adam(LR, weight_decay=WEIGHT_DECAY, schedule="cosine")
        return [Descend(self.loss, self.critics, optimizer), Track(self.critics, self.targets, TAU)]

    def loss(self, batch: TensorDictBase) -> Tensor:
        with torch.no_grad():
            next_q = self.targets(self._joined(batch["next_input"], batch["next_chosen"].movedim(2, 0)))[0]
            target = batch["reward"] + batch["onward"] * next_q.clamp(*batch["next_bounds"].unbind(-1))
        return (self.critics(self._joined(batch["input"], batch["action"]))[0] - target).square().mean(-1).sum()

    def fit(self) -> None:
        steps = updates_for(self.logs)
        compile = steps * sum(each.numel() for each in self.critics.parameters()) >= WORTH_COMPILING and has_compiler()
        log.info("Fitting FQE for %s updates (%s)", f"{steps:,}", "compiled" if compile else "eager")
        # Early rows count most in a discounted return, so half of the draws follow the discount.
        weights, rows = self.logs.discount**self.logs.step, self.logs.outside_folds()
        rows = [np.repeat(own, 1 + (weights[own] / weights[own].mean()).round().astype(int)) for own in rows]
        deque(fit(self, self.columns, rows, steps=steps, pauses=1, compile=compile))

    def predict(self, rows: Tensor, *, logged: bool) -> tuple[Tensor, Tensor]:
        """Return what `Critics` does for (FOLDS, size) rows, with the logged actions or else each candidate's."""
        actions = self.columns["action"][rows] if logged else self.chosen[:, rows]
        return self.critics(self._joined(self.columns["input"][rows], actions))

    def _joined(self, inputs: Tensor, actions: Tensor) -> Tensor:
        if self.count:
            actions = 2.0 * (actions[..., None] == torch.arange(self.count, device=actions.device))
        return torch.cat([each.expand(self.candidates, -1, -1, -1) for each in (inputs, actions)], -1)


def updates_for(logs: Logs) -> int:
    """More rows and longer episodes need more updates."""
    return int(np.clip(len(logs) / 50 * np.sqrt(logs.mean_steps), *UPDATES))


def _baseline(logs: Logs) -> tuple[np.ndarray, float]:
    """Return the mean logged return-to-go at each row's step, and the spread of the returns around it."""
    to_go, total = np.empty(len(logs)), 0.0
    for row, reward, onward in zip(range(len(logs))[::-1], logs.rewards[::-1], logs.onward[::-1], strict=True):
        to_go[row] = total = reward + onward * total
    basis = logs.time_basis
    baseline = basis @ (to_go @ basis / basis.sum(0, dtype=np.float64).clip(min=1e-9))
    return baseline, float((to_go - baseline).std()) or 1.0
