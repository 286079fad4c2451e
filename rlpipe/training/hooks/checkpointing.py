"""Save checkpoints during training, and keep the best policy."""

import functools
import logging
import math
from typing import Literal

from rlpipe.policies.stored import describe
from rlpipe.training.checkpoints import Checkpoint, Checkpoints, Damaged, Fingerprints, read_checkpoint
from rlpipe.training.hook import ClosingHook
from rlpipe.training.meter import Diverged
from rlpipe.training.trainer import Trainer

log = logging.getLogger(__name__)


def _policy_entries(trainer: Trainer) -> Checkpoint:
    policy = trainer.objective.policy
    stored = {"description": describe(policy), "weights": policy.state_dict()}
    # The user's own classes are built again from the profile.
    own = {"profile": trainer.profile.to_plain()} if trainer.profile and stored["description"] is None else {}
    return {"step": trainer.step, "policy": stored, **own}


class Best:
    """Keeps the policy with the highest return, or with the lowest validation loss."""

    def __init__(self, checkpoints: Checkpoints, measure: Literal["return", "validation_loss"]) -> None:
        self.checkpoints = checkpoints
        self.measure = measure
        self.sign = 1 if measure == "return" else -1

    def offer(self, value: float, trainer: Trainer) -> None:
        if self.sign * value > self._highest:
            self._highest = self.sign * value
            self.checkpoints.save(self.checkpoints.best, _policy_entries(trainer) | {self.measure: value})

    @functools.cached_property
    def _highest(self) -> float:
        try:
            if self.checkpoints.best.exists():
                return self.sign * read_checkpoint(self.checkpoints.best).get(self.measure, -self.sign * math.inf)
        except Damaged as error:
            log.warning("Replacing %s. The best policy is now chosen from here on", error)
        return -math.inf


class SaveCheckpoints(ClosingHook):
    """Saves all that resuming needs, and keeps the newest `keep`."""

    def __init__(self, checkpoints: Checkpoints, *, every: int, keep: int, fingerprints: Fingerprints) -> None:
        self.checkpoints = checkpoints
        self.every = every
        self.keep = keep
        self.hashes = {"fingerprint": fingerprints.rows, "info_fingerprints": fingerprints.infos}
        self.whole: list[int] = []

    def on_start(self, trainer: Trainer) -> None:
        # Later steps are damaged files, which a resume has skipped. They must not take a whole one's place.
        self.whole = [step for step in self.checkpoints.steps() if step <= trainer.step]
        for unfinished in self.checkpoints.folder.glob(".*.pt.part"):
            unfinished.unlink()

    def after_updates(self, trainer: Trainer) -> None:
        for name, weight in trainer.objective.named_parameters():
            if not weight.isfinite().all():
                raise Diverged(f"{name} became non-finite by step {trainer.step}")
        path = self.checkpoints.path(trainer.step)
        self.checkpoints.save(path, _policy_entries(trainer) | {"training": trainer.state_dict()} | self.hashes)
        self.whole = sorted({*self.whole, trainer.step})[-self.keep :]
        for step in self.checkpoints.steps():
            if step < trainer.step and step not in self.whole:
                self.checkpoints.path(step).unlink()
