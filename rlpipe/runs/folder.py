"""A run folder: its files, its lock and its recorded settings."""

import errno
import json
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import SoftFileLease, Timeout

from rlpipe.config.settings import Settings, dotted, matches, validated
from rlpipe.config.trust import require_consent
from rlpipe.errors import RlpipeError
from rlpipe.files import lock_at, write_text
from rlpipe.training.checkpoints import Checkpoints
from rlpipe.training.seed_folders import require_one_run, seed_folders

FORMAT = 1

_LARGEST_FILE = 2**22
_DEEPEST = 20
_MOST_VALUES = 50_000
_LONGEST_VALUE = 10_000
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.json"
        self.failure = self.path / "failed.json"
        self.curves = self.path / "curves.png"
        self.predictions = self.path / "predictions.png"
        self.videos = self.path / "videos"
        self.checkpoints = Checkpoints(self.path)

    def require_unused(self, *, for_seeds: bool = False) -> None:
        """New seeds may join a folder of other seeds."""
        if self._holds_a_run() or (not for_seeds and seed_folders(self.path)):
            raise RlpipeError(
                f"{self.path} already holds a run. Continue it with resume={self.path}, or choose another out"
            )
        for path in (self.config, self.metrics, self.summary, self.checkpoints.folder):
            if path.exists():
                raise RlpipeError(f"{self.path} has a {path.name} already, but no run to resume. Choose another out")

    def is_writable(self) -> bool:
        return all(os.access(path, os.W_OK) for path in (self.path, self.videos) if path.exists())

    def _holds_a_run(self) -> bool:
        try:
            self.recorded()
        except (RlpipeError, OSError):
            return False
        return True

    @contextmanager
    def lock(self, *, new: bool) -> Iterator[None]:
        """Hold the folder for a run to write in."""
        with locked(self.path):
            if new:
                self.require_unused()  # now that no other run can slip in
            yield

    def write_settings(self, settings: Settings) -> None:
        values = {"format": FORMAT, **settings.model_dump(exclude={"out", "resume", "seeds"})}
        write_text(self.config, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))

    def read_settings(
        self,
        overrides: Mapping[str, Any],
        changeable: tuple[str, ...],
        *,
        builds: tuple[str, ...] = ("algo", "encoder", "env", "eval"),
    ) -> Settings:
        """Return the recorded settings with `overrides` applied. Only keys that match `changeable` may differ.

        `builds` names the sections from which the caller makes an objective or an environment.
        """
        recorded = self.recorded()
        if recorded.env.id is None and "env.*" not in changeable:  # a run without an environment may be given one
            changeable += ("env.*",)
        changes = {"algo_name" if key == "algo" else key: value for key, value in overrides.items()}
        before = dotted(recorded.model_dump(), sections=True)
        for key, value in changes.items():
            if before.get(key, value) != value and not matches(key, changeable):
                key, old = "algo" if key == "algo_name" else key, before[key]
                raise RlpipeError(f"{key} cannot change here: the run has {old}. These can: {', '.join(changeable)}")
        settings = recorded.replace(changes)
        require_consent(settings, overrides, builds)
        return settings

    def write_json(self, path: Path, values: Mapping[str, Any]) -> None:
        write_text(path, json.dumps({"format": FORMAT, **values}, indent=2) + "\n")

    def read_json(self, path: Path) -> dict[str, Any]:
        try:
            values = json.loads(_content(path))
        except (ValueError, RecursionError) as error:
            raise RlpipeError(f"{path} is not valid JSON: {error}") from error
        return _without_format(values, path)

    def recorded(self) -> Settings:
        """Return the settings as they stand in the folder. Nothing may be built from them unchecked."""
        if not self.config.is_file():
            require_one_run(self.path)
            hint = ". If its run ended before training began, start it again" if (self.path / ".lock").exists() else ""
            raise RlpipeError(f"{self.path} is not a run folder: it has no config.yaml{hint}")
        try:
            # Plain YAML, not OmegaConf: someone else's folder gets no interpolation.
            values = yaml.load(_content(self.config), _TreeLoader)
        except (yaml.YAMLError, ValueError) as error:
            raise RlpipeError(f"{self.config} cannot be read: {error}") from error
        return validated(_without_format(values, self.config) | {"out": str(self.path), "resume": None, "seeds": None})


class _TreeLoader(yaml.SafeLoader):
    """Reads a tree of modest size. With aliases, a few lines could stand for billions of values."""

    depth = values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise ValueError("it uses an alias (*NAME). Write the value out")
        if self.depth == _DEEPEST:
            raise ValueError(f"it is nested more than {_DEEPEST} levels deep")
        if self.values == _MOST_VALUES or len(getattr(self.peek_event(), "value", "")) > _LONGEST_VALUE:
            raise ValueError(f"it may have {_MOST_VALUES:,} values, of up to {_LONGEST_VALUE:,} characters")
        self.values += 1
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def _content(path: Path) -> bytes:
    if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
        raise RlpipeError(f"{path} must be a file of at most {_LARGEST_FILE:,} bytes")
    return path.read_bytes()


def _without_format(values: Any, path: Path) -> dict[str, Any]:
    if not isinstance(values, dict) or "format" not in values:
        raise RlpipeError(f"{path} is not the {path.stem} of an rlpipe run")
    if (version := values.pop("format")) != FORMAT:
        raise RlpipeError(f"{path} has format {version}, which needs a newer rlpipe")
    return values


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out. The lock goes when the process does, however it ends."""
    with writing_in(folder):
        lock = lock_at(folder / ".lock")
        try:
            # The lease of a run that was killed has to expire first.
            held = lock.acquire(timeout=1.5 * lock.lease_duration if isinstance(lock, SoftFileLease) else 0)
        except Timeout as error:
            raise RlpipeError(f"{folder} is in use by another run") from error
    with held:
        yield


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Create a folder, and name it in the error if that or the block fails to write."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise RlpipeError(f"cannot write the folder {folder}: {error.strerror}") from error


@contextmanager
def noticing_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        begun = RunFolder(folder).config.exists() or seed_folders(folder)
        then = f"Its checkpoints are kept: make room, and continue with resume={folder}" if begun else "Make room"
        raise RlpipeError(f"the disk of {folder} is full ({os.strerror(error.errno)}). {then}") from error


def new_folder(settings: Settings) -> str:
    # The random part keeps apart runs that start in the same second.
    return f"runs/{settings.task}-{settings.algo_name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
