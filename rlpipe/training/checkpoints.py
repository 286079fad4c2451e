"""A run's checkpoints: tensors and plain values, written atomically and read without running code."""

import logging
import pickle
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlpipe.errors import RlpipeError
from rlpipe.files import atomic
from rlpipe.training.seed_folders import require_one_run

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
    """Saves and loads a run's checkpoints. `step-N.pt` holds all that resuming needs, and `best.pt` the best policy."""

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"
        self.best = self.folder / "best.pt"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:09d}.pt"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)\.pt", path.name) for path in self.folder.glob("*"))
        return sorted(int(name[1]) for name in names if name)

    def save(self, path: Path, checkpoint: Checkpoint) -> None:
        import torch  # here, so that a report reads run folders without it

        self.folder.mkdir(parents=True, exist_ok=True)
        with atomic(path) as partial, partial.open("wb") as file:
            try:
                torch.save({"format": FORMAT, **checkpoint}, file)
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
                    f"{self.folder.parent} has no best checkpoint. One is chosen by the return in a simulator or, "
                    "for imitation alone, by the validation loss, and this run has neither yet. Use the last one, "
                    "or choose one from the logs with rlpipe ope --pick-best"
                )
            return read_checkpoint(self.best)
        if not str(which).isdecimal() or int(which) not in self.steps():
            names = ["last", *(["best"] if self.best.exists() else []), *map(str, self.steps())]
            raise RlpipeError(f"{self.folder.parent} has no checkpoint {which!r}. It has: {', '.join(names)}")
        return self.read(int(which))

    def read(self, step: int) -> Checkpoint:
        match checkpoint := read_checkpoint(self.path(step)):
            case {"fingerprint": str(), "training": {"objective": dict(), "phases": dict()}}:
                return checkpoint
        raise Damaged(f"{self.path(step)}: holds a policy, but not what resuming needs")


def read_checkpoint(path: Path) -> Checkpoint:
    import torch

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
    """Check the archive's sizes and checksums, which `torch.load` does not."""
    if not path.is_file():
        raise Damaged(f"{path}: not a file")
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > path.stat().st_size:
            raise Damaged(f"{path}: declares more bytes than it has")  # a checkpoint is never compressed
        # An entry that one bit marks as a folder would be loaded as whatever is in memory.
        if any(entry.external_attr & _FOLDER_BIT for entry in archive.infolist()) or archive.testzip() is not None:
            raise Damaged(f"{path}: damaged")
