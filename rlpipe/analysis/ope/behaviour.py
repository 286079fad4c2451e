"""Clone the logged behaviour, to estimate its probabilities and to tell where a policy leaves the logs."""

from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlpipe.analysis.ope.fitting import chunks, fit
from rlpipe.analysis.ope.logs import FOLDS, Logs, standardised
from rlpipe.networks.mlp import MLP
from rlpipe.objectives.base import Objective
from rlpipe.objectives.stages import Adam, Descend, Stage
from rlpipe.schema import Key

UPDATES = (200, 3000)
_FEW_MATCHES = 4


class Behaviour(NamedTuple):
    probabilities: np.ndarray | None
    """The cloned probability of each logged action, if actions are discrete."""
    unsupported: np.ndarray
    """(candidates, rows): whether the logs have next to nothing like the candidate's action there."""


class Cloning(Objective):
    """A categorical or a Gaussian policy for each fold."""

    def __init__(self, inputs: int, outputs: int, *, discrete: bool) -> None:
        super().__init__()
        self.discrete = discrete
        self.net = MLP(inputs, [64, 64], outputs if discrete else 2 * outputs, copies=FOLDS, layer_norm=True)

    def stages(self) -> list[Stage]:
        return [Descend(self.loss, self.net, Adam(5e-3, weight_decay=0.1, schedule="cosine"))]

    def loss(self, batch: TensorDictBase) -> Tensor:
        return self.surprise(batch["input"], batch.get("mask", None), batch["action"][None])[0].mean(-1).sum()

    def surprise(self, inputs: Tensor, mask: Tensor | None, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (sets of actions, FOLDS, rows) negative log-likelihoods, and how unusual each action is."""
        outputs = self.net(inputs)
        if self.discrete:
            surprise = -(outputs if mask is None else outputs.where(mask, -30)).log_softmax(-1)
            surprise = surprise.take_along_dim(actions.movedim(0, -1), -1).movedim(-1, 0)
            return surprise, surprise
        mean, spread = outputs.chunk(2, -1)
        spread = torch.nn.functional.softplus(spread) + 0.02
        distance = ((actions - mean) / spread).square().mean(-1)
        return distance / 2 + spread.log().mean(-1), distance


def clone(logs: Logs, chosen: np.ndarray, device: torch.device) -> Behaviour:
    """Fit the clones, keep them as they were when they best predicted unseen episodes, and judge `chosen` by them."""
    every = np.concatenate([logs.actions[None], chosen])
    actions = torch.from_numpy(every if logs.action_count else standardised(every, logs.actions)).to(device)
    arrays = {"input": logs.inputs} | ({} if logs.masks is None else {"mask": logs.masks})
    columns: dict[Key, Tensor] = {name: torch.from_numpy(each).to(device) for name, each in arrays.items()}
    columns["action"] = actions[0]
    cloning = Cloning(logs.inputs.shape[1], logs.action_count or every.shape[-1], discrete=bool(logs.action_count))

    @torch.no_grad()
    def judged() -> np.ndarray:
        found = np.empty((2, len(actions), len(logs)), np.float32)
        for rows, is_real in chunks(logs.inside_folds(), device):
            mask = columns["mask"][rows] if "mask" in columns else None
            both = torch.stack(cloning.surprise(columns["input"][rows], mask, actions[:, rows]))
            found[..., rows[is_real].cpu().numpy()] = both[..., is_real].cpu().numpy()
        return found

    steps = int(np.clip(len(logs) / 40, *UPDATES))
    pauses = fit(cloning, columns, logs.outside_folds(), steps=steps, pauses=6, compile=False)
    logged, *unusual = min((judged() for _ in pauses), key=lambda stage: stage[0, 0].mean())[1]
    if not logs.action_count:
        return Behaviour(None, np.array(unusual) > np.quantile(logged, 0.99))
    matches = chosen == logs.actions
    unsupported = [never_taken(*each, logs.action_count) for each in zip(unusual, matches, strict=True)]
    return Behaviour(np.exp(-logged.astype(np.float64)).clip(min=0.01 / logs.action_count), np.array(unsupported))


def never_taken(surprise: np.ndarray, matches: np.ndarray, action_count: int) -> np.ndarray:
    """Mark the rows where a policy's action is least likely, as far as the logs have next to no match among them.

    The clone only sorts the rows. Counting decides, since small cloned probabilities are often far off.
    """
    order = np.argsort(-surprise, kind="stable")
    allowed = np.maximum(_FEW_MATCHES, np.arange(len(order)) * min(1e-3, 0.05 / action_count))
    count = np.flatnonzero(matches[order].cumsum() <= allowed)[-1] + 1
    return (order.argsort() < count) & ~matches
