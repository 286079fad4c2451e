"""One job of a sweep. Its settings decide its folder, so a repeated sweep finds what it did before."""

import hashlib
import json
import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from rlpipe.config.resolve import with_absolute_paths
from rlpipe.config.settings import NEUTRAL, Settings, dotted, matches
from rlpipe.runs import resume, seeds
from rlpipe.runs.context import FitArguments
from rlpipe.runs.folder import RunFolder
from rlpipe.training.signals import Interrupted, under_submitit

log = logging.getLogger(__name__)

_OWN_LEVELS = ("task", "algo", "seed", "seeds", "out")
_LONGEST_NAME = 100
# What an existing run must have in common with the job. The others may have been filled in, or changed on resuming.
_COMPARED = ("task", "algo.*", "train.batch_size", "data.*", "replay.*", "env.id", "eval.env")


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


def _attempt(settings: Settings, overrides: Mapping[str, Any], root: Path, swept: Collection[str]) -> dict[str, Any]:
    settings = with_absolute_paths(settings)
    named_per_job = "${" in str(overrides.get("out"))
    group = Path(str(settings.out)) if named_per_job else _group(root, settings, overrides, swept)
    members = [seeds.seed_settings(settings, group.expanduser(), seed) for seed in settings.seeds or [settings.seed]]
    if named_per_job and not settings.seeds:
        members = [settings]
    finished, open_runs = [], []
    for member in members:
        folder = RunFolder(str(member.out))
        if folder.config.exists():
            member = resume.resumed_settings(folder.path, _carried_over(member, overrides))
        if folder.summary.exists():
            log.info("Skipping %s, which is finished", folder.path)
            finished.append(folder.read_json(folder.summary) | {"out": str(folder.path)})
        else:
            open_runs.append(member)
    result = seeds.train_seeds(open_runs, group, FitArguments())
    return result | {"runs": finished + result["runs"]}


def _group(root: Path, settings: Settings, overrides: Mapping[str, Any], swept: Collection[str]) -> Path:
    """A setting that changes no score names a folder only in a sweep that compares its values, or once did."""
    parent = root / settings.task / settings.algo_name
    if (spelled_out := parent / _name(overrides)).exists():
        return spelled_out
    return parent / _name({key: overrides[key] for key in overrides if key in swept or not matches(key, NEUTRAL)})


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


def _carried_over(settings: Settings, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return what to resume with: what the run must have, which also vouches for any code it names, or may take on."""
    return settings.env_arguments | {
        key: value
        for key, value in dotted(settings.model_dump()).items()
        if (value is not None and matches(key, _COMPARED)) or (key in overrides and matches(key, NEUTRAL))
    }
