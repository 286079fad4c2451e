"""A run folder: its files, its lock and its recorded settings."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from rlpipe.errors import RlpipeError
from rlpipe.experiments.settings import Settings, validated
from rlpipe.files import write_text
from rlpipe.training.checkpoints import Checkpoints
from rlpipe.training.groups import require_one_run, seed_folders

FORMAT = 1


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
        files = (self.config, self.metrics, self.summary, self.checkpoints.folder)
        if any(path.exists() for path in files) or (not for_seeds and seed_folders(self.path)):
            raise RlpipeError(
                f"{self.path} already holds a run. Continue it with resume={self.path}, or choose another out"
            )

    def write_settings(self, settings: Settings) -> None:
        values = {"format": FORMAT, **settings.model_dump(exclude={"out", "resume", "seeds"})}
        write_text(self.config, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))

    def read_settings(self, overrides: Mapping[str, Any], changeable: tuple[str, ...]) -> Settings:
        """Return the recorded settings with `overrides` applied. Only keys that match `changeable` may differ."""
        values = validated(self.recorded() | {"out": str(self.path), "resume": None}).model_dump()
        for key, value in overrides.items():
            *sections, leaf = ("algo_name" if key == "algo" else key).split(".")
            section: Any = values
            for name in sections:
                section = section.get(name) if isinstance(section, dict) else None
            if not isinstance(section, dict):
                raise RlpipeError(f"unknown setting {key!r}")
            if leaf in section and section[leaf] != value and not any(fnmatchcase(key, free) for free in changeable):
                raise RlpipeError(
                    f"{key} cannot change here: the run has {section[leaf]}. These can: {', '.join(changeable)}"
                )
            section[leaf] = value
        settings = validated(values)
        if any(":" in name for name in settings.env.ids):  # Gymnasium imports what stands before the colon
            require_consent("env.id", settings.env.id, overrides)
        if (env := settings.eval.env) is not None and (":" in env or "." in env):
            require_consent("eval.env", env, overrides)
        return settings

    def write_json(self, path: Path, values: Mapping[str, Any]) -> None:
        write_text(path, json.dumps({"format": FORMAT, **values}, indent=2) + "\n")

    def read_json(self, path: Path) -> dict[str, Any]:
        try:
            values = json.loads(path.read_bytes())
        except ValueError as error:
            raise RlpipeError(f"{path} is not valid JSON: {error}") from error
        return _without_format(values, path)

    def recorded(self) -> dict[str, Any]:
        if not self.config.is_file():
            require_one_run(self.path)
            raise RlpipeError(f"{self.path} is not a run folder: it has no config.yaml")
        try:
            # Plain YAML, not OmegaConf: someone else's folder gets no interpolation.
            values = yaml.safe_load(self.config.read_bytes())
        except yaml.YAMLError as error:
            raise RlpipeError(f"{self.config} is not valid YAML: {error}") from error
        return _without_format(values, self.config)


def _without_format(values: Any, path: Path) -> dict[str, Any]:
    if not isinstance(values, dict) or "format" not in values:
        raise RlpipeError(f"{path} is not the {path.stem} of an rlpipe run")
    if (version := values.pop("format")) != FORMAT:
        raise RlpipeError(f"{path} has format {version}, which needs a newer rlpipe")
    return values


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out. The lock goes when the process does, however it ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise RlpipeError(f"{folder} is in use by another run") from error
    except OSError as error:
        raise RlpipeError(f"cannot write the folder {folder}: {error.strerror}") from error
    with lock:
        yield


def require_consent(key: str, value: object, overrides: Mapping[str, Any]) -> None:
    """Refuse a recorded setting that would import someone's module, unless the command repeats it."""
    if key not in overrides:
        raise RlpipeError(f"the run's {key} imports code that is not rlpipe's. If you trust it, add {key}={value}")
