"""Solve the last layer of FQE's networks exactly, and find how much each row counts towards the estimate.

Gradient steps carry a reward back only a few steps at a time. On fixed features, FQE's fixed point is one linear
system (LSTD). The transposed system gives each row's weight, which is a marginalised importance ratio.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlpipe.analysis.ope.fitting import chunks
from rlpipe.analysis.ope.fqe import FQE
from rlpipe.analysis.ope.logs import FOLDS

RIDGE, _TIME_RIDGE = 30.0, 0.01  # in rows


class Values(NamedTuple):
    """Each candidate's values in reward units. A row's come from the network that was fitted without its fold."""

    q: np.ndarray
    """(candidates, rows), of the logged actions."""
    v: np.ndarray
    """(candidates, rows), of the candidates' actions."""
    weights: np.ndarray
    """(emphases, candidates, rows). They weigh TD errors, as the discounted importance ratios would."""
    by_network: np.ndarray
    """(candidates, FOLDS): each network's mean value of the first states."""
    unrefitted: np.ndarray
    """The same from gradient steps alone."""


def refit(fqe: FQE, emphases: Sequence[np.ndarray]) -> Values:
    """Return the values, and the rows' weights for each emphasis.

    Each has the shape (candidates, rows). A row's weight is its emphasis times a linear function of its features.
    """
    logs, solver = fqe.logs, _Solver(fqe)
    emphases = [each * logs.has_target for each in emphases]
    first_values, first_features = solver.first_states()
    matrix, errors = solver.system(logs.outside_folds(), np.ones(emphases[0].shape))
    solutions = [torch.linalg.solve(matrix, errors)]
    for emphasis in emphases:
        matrix, _ = solver.system([np.flatnonzero(emphasis.any(0))] * FOLDS, emphasis)
        solutions.append(torch.linalg.solve(matrix.mT, logs.episodes * first_features))
    q, v, *ratios = solver.apply(torch.stack(solutions, -1))
    by_network = first_values + (first_features * solutions[0]).sum(-1)
    return Values(
        q * fqe.scale + fqe.baseline,
        v * fqe.scale + fqe.baseline,
        np.array(ratios) * emphases,
        *(each.numpy() * fqe.scale + fqe.baseline[0] for each in (by_network, first_values)),
    )


class _Solver:
    """Sums over rows, a chunk at a time. The first two axes of each result are the candidate and the fold."""

    def __init__(self, fqe: FQE) -> None:
        self.fqe, self.logs, self.device = fqe, fqe.logs, fqe.chosen.device
        self.basis = torch.from_numpy(self.logs.time_basis).to(self.device)

    @torch.no_grad()
    def predict(self, rows: Tensor, *, logged: bool) -> tuple[Tensor, Tensor]:
        values, features = self.fqe.predict(rows, logged=logged)
        return values, torch.cat([features, self.basis[rows].expand(len(features), -1, -1, -1)], -1)

    def first_states(self) -> tuple[Tensor, Tensor]:
        """Return their mean value and their mean features."""
        parts = (self.predict(rows, logged=False) for rows, _ in chunks([self.logs.starts] * FOLDS, self.device))
        sums = [[each.sum(2).double().cpu() for each in part] for part in parts]
        values, features = (torch.stack(each).sum(0) / self.logs.episodes for each in zip(*sums, strict=True))
        return values, features

    def system(self, chosen_rows: list[np.ndarray], emphasis: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return LSTD's matrix and the TD errors' side of its equations, for rows that count as `emphasis` says."""
        columns, counts = self.fqe.columns, torch.from_numpy(emphasis).float().to(self.device)
        size = self.fqe.critics.head.weight.shape[1] + self.basis.shape[1]
        sums = torch.zeros(len(counts), FOLDS, size, 2 * size + 1, dtype=torch.float64)
        for rows, is_real in chunks(chosen_rows, self.device):
            q, features = self.predict(rows, logged=True)
            v, following = self.predict((rows + 1).clamp(max=len(self.logs) - 1), logged=False)
            onward = columns["onward"][rows]
            errors = columns["reward"][rows] + onward * v - q
            weighted = features * (counts[:, rows] * is_real)[..., None]
            sums += (weighted.mT @ torch.cat([features, following * onward[..., None], errors[..., None]], -1)).cpu()
        gram, flow, errors = sums.split(size, -1)
        unit = torch.from_numpy(emphasis.sum(1) / (emphasis > 0).sum(1).clip(min=1)).clamp(min=1)
        return gram + self._ridge(gram, flow, unit).diag_embed() - flow, errors[..., 0]

    def apply(self, solutions: Tensor) -> np.ndarray:
        """Return every row's refitted q and v, and its product with each further solution."""
        solutions = solutions.float().to(self.device)
        found = np.empty((solutions.shape[-1] + 1, len(solutions), len(self.logs)))
        for rows, is_real in chunks(self.logs.inside_folds(), self.device):
            (q, features), (v, own) = self.predict(rows, logged=True), self.predict(rows, logged=False)
            change, *ratios = (features @ solutions).unbind(-1)
            results = torch.stack([q + change, v + (own @ solutions)[..., 0], *ratios])
            found[..., rows[is_real].cpu().numpy()] = results[..., is_real].cpu().numpy()
        return found

    def _ridge(self, gram: Tensor, flow: Tensor, unit: Tensor) -> Tensor:
        """Return the penalty on each feature. It grows for each network whose backups would otherwise diverge."""
        knots = self.basis.shape[1]
        ridge = torch.full(gram.shape[:3], RIDGE, dtype=torch.float64) * unit[:, None, None]
        ridge[..., -knots:] *= _TIME_RIDGE / RIDGE
        diverges = torch.ones(gram.shape[:2], dtype=torch.bool)
        for attempt in range(12):
            backup = torch.linalg.solve(gram[diverges] + ridge[diverges].diag_embed(), flow[diverges])
            radius = torch.linalg.eigvals(backup).abs().amax(-1)
            diverges[diverges.clone()] = radius > min((1 + self.logs.discount) / 2, 0.9999)
            if not diverges.any():
                break
            ridge[..., : -knots if attempt < 6 else None] *= torch.where(diverges, 10, 1)[..., None]
        return ridge
