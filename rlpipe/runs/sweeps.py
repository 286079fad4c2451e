"""One job of a sweep. Its settings decide its folder, so a repeated sweep finds what it did before."""

import hashlib
import json
import logging
import os
import re
import subprocess
from collections import deque
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from rlpipe.config.compose import ALGORITHMS
from rlpipe.config.paths import changed_paths, with_absolute_paths
from rlpipe.config.settings import FILLED_IN, NEUTRAL, RECORDED_ONLY, Settings, dotted, is_neutral, matches
from rlpipe.errors import DataError
from rlpipe.runs import resume, seeds, tables
from rlpipe.runs.context import FitArguments
from rlpipe.runs.folder import RunFolder
from rlpipe.runs.inputs import reads_images
from rlpipe.training.checkpoints import Fingerprints
from rlpipe.training.seed_folders import seed_folder, seed_folders
from rlpipe.training.signals import Interrupted, under_submitit, was_requeued

log = logging.getLogger(__name__)

_OWN_LEVELS = ("task", "algo", "seed", "seeds", "out")
_LONGEST_NAME = 100
# What an existing run must have in common with the job. The others may have been filled in, or changed on resuming.
_COMPARED = ("task", "algo.*", "train.batch_size", "data.*", "encoder.*", "replay.*", "env.id", "eval.env")
_fingerprints: dict[tuple[str, str, bool], Fingerprints] = {}
"""Those of the data that this process has checked, since a sweep's jobs mostly share it."""


def run_job(settings: Settings, overrides: Mapping[str, Any], root: Path, swept: Collection[str]) -> dict[str, Any]:
    """Skip the job's finished runs, resume its broken ones and start the others. Return as `train_seeds` does.

    `swept` holds the keys that differ among the sweep's jobs.
    """
    while True:
        try:
            return _attempt(settings, overrides, root, swept)
        except Interrupted:
            if not under_submitit():
                raise
            # It ignores SIGTERM, since a job that ends by itself is not queued again.
            log.info("Going on until the scheduler ends the job")
        except subprocess.CalledProcessError as error:
            if not was_requeued(error):
                raise
            raise SystemExit(1) from None  # an error would be stored as the job's result, and end the sweep


def _attempt(settings: Settings, overrides: Mapping[str, Any], root: Path, swept: Collection[str]) -> dict[str, Any]:
    settings = tables.decided_early(with_absolute_paths(settings), FitArguments(overrides))
    named_per_job = "${" in str(overrides.get("out"))
    group = (Path(str(settings.out)) if named_per_job else _group(root, settings, overrides, swept)).expanduser()
    wanted = [seeds.seed_settings(settings, group, seed) for seed in settings.seeds or [settings.seed]]
    if named_per_job and not settings.seeds:
        wanted = [settings]
    seeds.complete_group(group)
    finished, unfinished = [], []
    typed_only = settings.algo_name in ALGORITHMS and not named_per_job
    for run in wanted:
        folder = RunFolder(str(run.out))
        if folder.config.exists():
            run = resume.resumed_settings(folder.path, _carried_over(run, overrides, typed_only=typed_only))
        if folder.summary.exists():
            summary = folder.read_json(folder.summary)
            _require_same_data(folder, run, summary)
            log.info("Skipping %s, which is finished", folder.path)
            finished.append(summary | {"out": str(folder.path)})
        else:
            unfinished.append(run)
    result = seeds.train_seeds(unfinished, group, FitArguments(overrides))
    return result | {"runs": finished + result["runs"]}


def _require_same_data(folder: RunFolder, settings: Settings, summary: Mapping[str, Any]) -> None:
    """A finished run stands for the job only if the data is still what it was trained on."""
    if not (recorded := summary.get("dataset", {}).get("fingerprint")):
        return
    try:
        key = settings.task, settings.data.model_dump_json(), reads_images(settings, FitArguments())[0]
        if key not in _fingerprints:
            dataset = tables.open_coded(settings, FitArguments(), (), images=key[2])
            deque(dataset.scan(), maxlen=0)
            _fingerprints[key] = dataset.fingerprints(dataset.table.keys)
    except DataError as error:
        log.warning("The data of %s cannot be compared with what it was trained on: %s", folder.path, error)
        return
    now = _fingerprints[key]
    checkpoint = folder.checkpoints.newest() if now.infos else None
    if now.changed_since(Fingerprints.of(checkpoint) if checkpoint else Fingerprints(recorded)):
        raise DataError(
            f"the data has changed since {folder.path} was trained on it. To train again, choose another out, "
            "or move that folder away"
        )


def _group(root: Path, settings: Settings, overrides: Mapping[str, Any], swept: Collection[str]) -> Path:
    """Return the job's folder. A setting that changes no score names it only if a sweep compares its values."""
    parent = root.expanduser() / settings.task / settings.algo_name
    needed = {key: overrides[key] for key in overrides if key in swept or not is_neutral(key, overrides[key])}
    for named in (overrides, needed):
        if (folder := parent / _name(named)).exists():
            return folder
    # From another working directory, the same paths are spelled differently.
    for named in (overrides, needed):
        for folder in sorted(parent.glob("*")):
            runs = seed_folders(folder) if _keys_in(folder.name) == _keys_in(_name(named)) else []
            if runs and _is_same_job(RunFolder(runs[0]).recorded(), settings, named):
                return folder
    return parent / _name(needed)


def _keys_in(name: str) -> list[str]:
    return re.findall(r"(?:^|,)([\w.]+)=", name)


def _is_same_job(recorded: Settings, wanted: Settings, named: Collection[str]) -> bool:
    """Compare by real paths.

    Unless they are `named`, pass over rlpipe's own defaults, what a run fills in, and what changes no score.
    """
    old, new = (changed_paths(dotted(each.model_dump()), os.path.realpath) for each in (recorded, wanted))
    if wanted.init and old["init"] == os.path.realpath(seed_folder(Path(wanted.init), recorded.seed)):
        old["init"] = new["init"]
    filled_in = (
        *FILLED_IN,
        *RECORDED_ONLY,
        "data.cameras",
        *["env.*", "*.max_steps", "eval.reference_returns"] * (not wanted.has_simulator),
    )
    return all(
        old.get(key) == new.get(key)
        for key in old.keys() | new.keys()
        if not matches(key, _OWN_LEVELS)
        and (wanted.algo_name not in ALGORITHMS or _is_typed(key, named))
        and (key in named or not (matches(key, filled_in) or all(is_neutral(key, own.get(key)) for own in (old, new))))
    )


def _name(overrides: Mapping[str, Any]) -> str:
    """Spell out the overrides. Where that takes too many or odd characters, a hash tells similar ones apart."""
    given = {key: value for key, value in sorted(overrides.items()) if key not in _OWN_LEVELS}
    exact = ",".join(f"{key}={_text(value)}" for key, value in given.items()) or "default"
    if len(exact) <= _LONGEST_NAME and re.fullmatch(r"[a-z0-9_.,=-]+", exact):
        return exact
    short = ",".join(f"{key}={Path(_text(value)).name}" for key, value in given.items())
    readable = re.sub(r"[^\w.,=-]+", "_", short, flags=re.ASCII)[:_LONGEST_NAME]
    return f"{readable}-{hashlib.sha256(exact.encode(errors='replace')).hexdigest()[:8]}"


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _is_typed(key: str, overrides: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{each}.") for each in overrides if each not in _OWN_LEVELS)


def _carried_over(settings: Settings, overrides: Mapping[str, Any], *, typed_only: bool) -> dict[str, Any]:
    """Return what to resume with: what the run must have, which also vouches for any code it names, or may take on.

    With `typed_only`, the run keeps its own values for the rest, since rlpipe's defaults may have changed.
    """
    return settings.env_arguments | {
        key: value
        for key, value in dotted(settings.model_dump()).items()
        if not typed_only or key == "task" or _is_typed(key, overrides)
        if (value is not None and matches(key, _COMPARED) and key not in RECORDED_ONLY)
        or (key in overrides and matches(key, NEUTRAL))
    }
