"""A run's checkpoints: tensors and plain values, written atomically and read without running code."""

import contextlib
import functools
import logging
import math
import os
import pickle
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any, Literal

import torch
from tensordict.nn import TensorDictModuleBase

from rlpipe.errors import RlpipeError
from rlpipe.files import atomic
from rlpipe.policies.stored import describe, rebuild
from rlpipe.training.groups import require_one_run
from rlpipe.training.hook import ClosingHook
from rlpipe.training.meter import Diverged
from rlpipe.training.trainer import Trainer

log = logging.getLogger(__name__)

FORMAT = 1

Checkpoint = dict[str, Any]


class Damaged(RlpipeError):
    """A checkpoint that cannot be read."""


class Checkpoints:
    """`step-N.pt` holds all that resuming needs. `best.pt` holds a policy, and its return or its validation loss."""

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"
        self.best = self.folder / "best.pt"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:09d}.pt"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)\.pt", path.name) for path in self.folder.glob("*"))
        return sorted(int(name[1]) for name in names if name)

    def save(self, path: Path, trainer: Trainer, **extra: Any) -> None:
        policy = trainer.objective.policy
        saved = {"description": describe(policy), "weights": policy.state_dict()}
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            with atomic(path) as partial:
                torch.save({"format": FORMAT, "step": trainer.step, "policy": saved, **extra}, partial)
        except (OSError, RuntimeError) as error:
            raise RlpipeError(
                f"cannot write {path}; is the disk full? Earlier checkpoints are kept ({error})"
            ) from error

    def newest(self) -> Checkpoint | None:
        """Return the newest whole checkpoint, if there is one."""
        for step in reversed(self.steps()):
            try:
                return read(self.path(step))
            except Damaged as error:
                log.warning("Skipping %s", error)
        return None

    def load(self, which: str | int) -> Checkpoint:
        """Return the checkpoint named `last`, `best` or by its step."""
        if not self.folder.parent.is_dir():
            raise RlpipeError(f"{self.folder.parent}: no such run folder")
        require_one_run(self.folder.parent)
        if which == "last":
            if (checkpoint := self.newest()) is None:
                raise RlpipeError(f"{self.folder.parent} holds no checkpoint")
            return checkpoint
        if which == "best":
            if not self.best.exists():
                raise RlpipeError(
                    f"{self.folder.parent} has no best checkpoint, because the run was never evaluated or validated"
                )
            return read(self.best)
        if not str(which).isdecimal() or int(which) not in self.steps():
            names = ["last", *(["best"] if self.best.exists() else []), *map(str, self.steps())]
            raise RlpipeError(f"{self.folder.parent} has no checkpoint {which!r}. It has: {', '.join(names)}")
        return read(self.path(int(which)))


def read(path: Path) -> Checkpoint:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not check the archive's checksums
            if archive.testzip() is not None:
                raise Damaged(f"{path}: damaged")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise Damaged(f"{path}: holds more than tensors and plain values, so it is not loaded") from error
    except (zipfile.BadZipFile, zlib.error, OSError, RuntimeError, EOFError, ValueError) as error:
        raise Damaged(f"{path}: cut short or damaged") from error
    if not isinstance(checkpoint, dict) or "format" not in checkpoint:
        raise Damaged(f"{path}: not a checkpoint of rlpipe's")
    if checkpoint["format"] != FORMAT:
        raise RlpipeError(f"{path} has format {checkpoint['format']}, which needs a newer rlpipe")
    return checkpoint


def policy_of(checkpoint: Checkpoint, into: TensorDictModuleBase | None = None, **acting: Any) -> TensorDictModuleBase:
    if into is not None and acting:
        raise RlpipeError(f"{', '.join(acting)} cannot change in a policy that is already built")
    description = checkpoint["policy"]["description"]
    if into is None and description is None:
        raise RlpipeError("this policy has classes that are not rlpipe's. Build it, and call load_policy(..., into=it)")
    policy = rebuild(description, acting) if into is None else into
    policy.load_state_dict(checkpoint["policy"]["weights"])
    return policy.eval().requires_grad_(False)


def load_policy(
    run_folder: str | os.PathLike[str],
    checkpoint: str | int = "last",
    *,
    into: TensorDictModuleBase | None = None,
    **acting: Any,
) -> TensorDictModuleBase:
    """Return a run's policy on the CPU: a raw `observation` in, the environment's greedy `action` out.

    Args:
        run_folder: The run's `out`.
        checkpoint: `last`, `best` or a step.
        into: A module to load the weights into. Only policies with classes of your own need it.
        acting: Other values for `execute`, `ensemble`, `sampler`, `sampling_steps`, `plan`, `samples`,
            `iterations` or `target_return`, where the policy has them.
    """
    return policy_of(Checkpoints(Path(run_folder).expanduser()).load(checkpoint), into, **acting)


class Best:
    """Keeps the policy with the highest return, or with the lowest validation loss."""

    def __init__(self, checkpoints: Checkpoints, measure: Literal["return", "validation_loss"]) -> None:
        self.checkpoints = checkpoints
        self.measure = measure
        self.sign = 1 if measure == "return" else -1

    def offer(self, value: float, trainer: Trainer) -> None:
        if self.sign * value > self._highest:
            self._highest = self.sign * value
            self.checkpoints.save(self.checkpoints.best, trainer, **{self.measure: value})

    @functools.cached_property
    def _highest(self) -> float:
        with contextlib.suppress(Damaged, KeyError):  # also when there is none yet
            return self.sign * read(self.checkpoints.best)[self.measure]
        return -math.inf


class SaveCheckpoints(ClosingHook):
    """Saves all that resuming needs, and keeps the newest `keep`."""

    def __init__(self, checkpoints: Checkpoints, *, every: int, keep: int, fingerprint: str) -> None:
        self.checkpoints = checkpoints
        self.every = every
        self.keep = keep
        self.fingerprint = fingerprint

    def after_updates(self, trainer: Trainer) -> None:
        for name, weight in trainer.objective.named_parameters():
            if not weight.isfinite().all():
                raise Diverged(f"{name} became non-finite by step {trainer.step}")
        path = self.checkpoints.path(trainer.step)
        self.checkpoints.save(path, trainer, training=trainer.state_dict(), fingerprint=self.fingerprint)
        # Later steps can only be damaged files, which a resume has skipped. They must not count as the newest.
        for step in [step for step in self.checkpoints.steps() if step <= trainer.step][: -self.keep]:
            self.checkpoints.path(step).unlink()
