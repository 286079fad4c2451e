"""The policies to evaluate, and what each of them would do in the logged states."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictModuleBase

from rlpipe import schema
from rlpipe.analysis.report.cells import run_folders
from rlpipe.buffers.table import Table, nested
from rlpipe.coding import Coding
from rlpipe.config.settings import Settings
from rlpipe.envs.evaluator import evaluating
from rlpipe.envs.observing import needs_a_task
from rlpipe.errors import DataError, RlpipeError
from rlpipe.policies.stored import acting_names
from rlpipe.runs.folder import RunFolder
from rlpipe.runs.policy import OWN_CLASSES, open_policy

MOST_CANDIDATES = 100
_BATCH_SIZE = 4096


@dataclass(frozen=True, eq=False)
class Candidate:
    """One checkpoint of a run."""

    run: str
    """The folder, as the user has spelled it."""
    settings: Settings
    policy: TensorDictModuleBase
    step: int

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.run)

    @property
    def coding(self) -> Coding | None:
        return getattr(self.policy, "coding", None)

    @cached_property
    def fingerprint(self) -> str | None:
        """The hash of the rows that it was trained on."""
        return self.folder.checkpoints.load("last").get("fingerprint")

    def actions(self, table: Table, device: torch.device) -> np.ndarray:
        """Return its greedy action for every row: an index, or flat values."""
        policy, parts = self.policy.to(device), []
        keys = [key for key in table.columns if schema.parts(key)[0] in (schema.OBSERVATION, schema.INFO)]
        with evaluating(policy, device, seed=0):
            for rows in [torch.arange(1), *torch.arange(len(table)).split(_BATCH_SIZE)]:
                items = table.gather(rows, keys)
                if schema.ACTION_MASK in items:  # the logs may have actions that it does not know
                    known = items[schema.ACTION_MASK][:, : getattr(policy, "action_count", None)].bool()
                    items[schema.ACTION_MASK] = known | ~known.any(1, keepdim=True)
                try:
                    parts.append(policy(nested(items, rows.shape).to(device))[schema.ACTION].cpu())
                except DataError as error:
                    raise DataError(f"{self.run} cannot act on {table.source}: {error}") from error
                if getattr(policy, "memory", None) is not None:  # one row is enough to find that out
                    raise RlpipeError(
                        f"{self.run} cannot be evaluated from logs: the actions of {self.settings.algo_name} depend on "
                        "what it remembers of the episode, and FQE needs a policy that acts on the observation alone"
                    )
        actions = torch.cat(parts[1:]).reshape(len(table), -1)
        if not actions.isfinite().all():
            raise RlpipeError(f"{self.run} gives actions that are not finite on {table.source}")
        return actions.float().numpy() if actions.is_floating_point() else actions[:, 0].long().numpy()


def open_candidates(
    paths: Sequence[str], checkpoint: str | int | None, overrides: Mapping[str, Any]
) -> list[list[Candidate]]:
    """Return each run's candidates: one checkpoint, or all that it has kept if that is None."""
    known = [*(f"algo.{name}" for name in acting_names()), *OWN_CLASSES]
    if unknown := [key for key in overrides if key not in known]:
        raise RlpipeError(f"{unknown[0]} cannot change here. These can: {', '.join(known)}")
    runs = [run for path in paths for run in _runs_in(path)]
    wanted: list[Sequence[str | int]] = [
        [checkpoint] if checkpoint is not None else RunFolder(run).checkpoints.steps() or ["last"] for run in runs
    ]
    if (count := sum(map(len, wanted))) > MOST_CANDIDATES:
        raise RlpipeError(f"these are {count} policies, and at most {MOST_CANDIDATES} can be evaluated at once")
    return [[_open(run, which, overrides) for which in own] for run, own in zip(runs, wanted, strict=True)]


def _runs_in(path: str) -> list[str]:
    if (folder := RunFolder(path)).config.exists():
        return [path]
    if not (found := list(run_folders([folder.path]))):
        raise RlpipeError(f"found no run in {path}")
    return list(map(str, found))


def _open(run: str, checkpoint: str | int, overrides: Mapping[str, Any]) -> Candidate:
    settings = RunFolder(run).recorded()
    policy, step, _ = open_policy(Path(run), checkpoint, overrides)
    if getattr(policy, "cameras", None):
        raise RlpipeError(f"{run} cannot be evaluated from logs: it reads cameras, and FQE here takes only states")
    if needs_a_task(policy):
        raise RlpipeError(
            f"{run} cannot be evaluated from logs: it takes a goal or an instruction, and FQE here does not"
        )
    return Candidate(run, settings, policy, step)
