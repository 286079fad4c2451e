"""A run's checkpoints: tensors and plain values, written atomically and read without running code."""

import functools
import logging
import math
import os
import pickle
import re
import zipfile
from dataclasses import dataclass, field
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
_FOLDER_BIT = 0x10

Checkpoint = dict[str, Any]


class Damaged(RlpipeError):
    """A checkpoint that cannot be read."""


@dataclass(frozen=True)
class Fingerprints:
    """Hashes of a run's data: of its rows, and of each info that the algorithm reads."""

    rows: str = ""
    infos: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Fingerprints":
        return cls(checkpoint["fingerprint"], checkpoint.get("info_fingerprints", {}))  # earlier releases kept none

    def changed_since(self, saved: "Fingerprints") -> list[str]:
        if self.rows != saved.rows:
            return ["its rows"]
        return [name for name, own in self.infos.items() if saved.infos.get(name, own) != own]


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
        with atomic(path) as partial, partial.open("wb") as file:
            try:
                torch.save({"format": FORMAT, "step": trainer.step, "policy": saved, **extra}, file)
            except RuntimeError as error:  # closing the archive fails too, and hides why a write did
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    def newest(self) -> Checkpoint | None:
        """Return the newest whole checkpoint, if there is one."""
        for step in reversed(self.steps()):
            try:
                return self.read(step)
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
            return _read(self.best)
        if not str(which).isdecimal() or int(which) not in self.steps():
            names = ["last", *(["best"] if self.best.exists() else []), *map(str, self.steps())]
            raise RlpipeError(f"{self.folder.parent} has no checkpoint {which!r}. It has: {', '.join(names)}")
        return self.read(int(which))

    def read(self, step: int) -> Checkpoint:
        match checkpoint := _read(self.path(step)):
            case {"fingerprint": str(), "training": {"objective": dict(), "phases": dict()}}:
                return checkpoint
        raise Damaged(f"{self.path(step)}: holds a policy, but not what resuming needs")


def _read(path: Path) -> Checkpoint:
    try:
        _verify(path)
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (Damaged, PermissionError, MemoryError):
        raise
    except pickle.UnpicklingError as error:
        raise Damaged(f"{path}: holds more than tensors and plain values, so it is not loaded") from error
    except Exception as error:  # a changed byte can raise nearly any
        raise Damaged(f"{path}: cut short or damaged") from error
    match checkpoint:
        case {"format": int(version)} if version != FORMAT:
            raise RlpipeError(f"{path} has format {version}, which needs a newer rlpipe")
        case {"format": int(), "step": int(), "policy": {"description": dict() | None, "weights": dict()}}:
            return checkpoint
    raise Damaged(f"{path}: not a checkpoint of rlpipe's")


def _verify(path: Path) -> None:
    """torch.load checks none of this."""
    if not path.is_file():
        raise Damaged(f"{path}: not a file")
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > path.stat().st_size:
            raise Damaged(f"{path}: declares more bytes than it has")  # a checkpoint is never compressed
        # An entry that one bit marks as a folder would be loaded as whatever is in memory.
        if any(entry.external_attr & _FOLDER_BIT for entry in archive.infolist()) or archive.testzip() is not None:
            raise Damaged(f"{path}: damaged")


def policy_of(checkpoint: Checkpoint, into: TensorDictModuleBase | None = None, **acting: Any) -> TensorDictModuleBase:
    if into is not None and acting:
        raise RlpipeError(f"{', '.join(acting)} cannot change in a policy that is already built")
    description, weights = checkpoint["policy"]["description"], checkpoint["policy"]["weights"]
    if into is not None:
        into.load_state_dict(weights)
    elif description is None:
        raise RlpipeError("this policy has classes that are not rlpipe's. Build it, and call load_policy(..., into=it)")
    return (rebuild(description, weights, acting) if into is None else into).eval().requires_grad_(False)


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
        try:
            if self.checkpoints.best.exists():
                return self.sign * _read(self.checkpoints.best).get(self.measure, -self.sign * math.inf)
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
        self.checkpoints.save(path, trainer, training=trainer.state_dict(), **self.hashes)
        self.whole = sorted({*self.whole, trainer.step})[-self.keep :]
        for step in self.checkpoints.steps():
            if step < trainer.step and step not in self.whole:
                self.checkpoints.path(step).unlink()
