"""Start from an earlier run: `resume` continues it, and `init` borrows its weights."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from rlpipe import schema
from rlpipe.config.settings import TARGET, Settings, dotted, matches
from rlpipe.errors import DataError, RlpipeError
from rlpipe.objectives import Objective, Track
from rlpipe.policies.policy import Policy
from rlpipe.policies.stored import describe
from rlpipe.runs.dataset import Dataset
from rlpipe.runs.folder import RunFolder
from rlpipe.runs.profile import warn_if_out_of_bounds
from rlpipe.training.checkpoints import Fingerprints
from rlpipe.training.online import OnlinePhase
from rlpipe.training.trainer import Trainer

log = logging.getLogger(__name__)

_MOST_COLUMNS = 10_000  # a run's settings are limited in size, and a table can be very wide
_CHANGEABLE = (
    "train.steps",
    "online.*",
    "data.path",
    "data.follow_links",
    "data.frames",
    "algo.pretrained",
    "algo.table",
    "encoder.kwargs.pretrained",
    "env.instruction",
    "device",
    "amp",
    "compile",
    "cuda.*",
    "eval.*",
    "log.*",
    "checkpoint.*",
    "stop.*",
)


def resumed_folder(overrides: Mapping[str, Any]) -> Path:
    folder = Path(str(overrides["resume"])).expanduser()
    if "out" in overrides and Path(str(overrides["out"])).expanduser().resolve() != folder.resolve():
        raise RlpipeError("resume continues a run in its own folder. To start a new one from its weights, use init")
    return folder


def resumed_settings(path: Path, overrides: Mapping[str, Any], *, own_objective: bool = False) -> Settings:
    """Return a run's settings to continue with. If Python gives its `own_objective`, the folder's is not imported."""
    folder = RunFolder(path)
    changes = {key: value for key, value in overrides.items() if key not in ("resume", "out")}
    builds = ("encoder", "env", "eval", *["algo"] * (not own_objective))
    settings, recorded = folder.read_settings(changes, _CHANGEABLE, builds=builds), folder.recorded()
    # A setting that is not recorded was left to a constructor's default, so giving it now changes the run.
    fixed = ["encoder.kwargs.*", *["env.kwargs.*"] * bool(recorded.env.ids)]
    fixed += ["algo.*"] * (not own_objective and not str(recorded.algo.get(TARGET)).startswith("rlpipe."))
    for key in changes.keys() - dotted(recorded.model_dump(), sections=True).keys():
        if matches(key, fixed):
            raise RlpipeError(f"{key} cannot change here: the run has left it to its default")
    if (settings.algo.get("pretrained") is None) != (recorded.algo.get("pretrained") is None):
        raise RlpipeError("algo.pretrained may move, but with or without it the network differs. Start a new run")
    if (settings.data.frames == "compact") != (recorded.data.frames == "compact"):
        raise RlpipeError("data.frames may change, but not to or from compact, whose pixels differ. Start a new run")
    return settings.replace({"resume": str(folder.path)})


def restore(trainer: Trainer, settings: Settings, dataset: Dataset | None, fingerprints: Fingerprints) -> None:
    """Bring a resumed run to its newest whole checkpoint."""
    folder = RunFolder(str(settings.resume))
    checkpoint = folder.checkpoints.newest()
    if checkpoint is None:
        if folder.checkpoints.steps():
            raise RlpipeError(f"every checkpoint in {folder.checkpoints.folder} is damaged. Remove them to start over")
        log.info("The run has no checkpoint yet, so it starts from the beginning")
        initialise(trainer.objective, settings, dataset)
        return
    if online := checkpoint["training"]["phases"].get(OnlinePhase.name):
        _require_same_online_settings(settings, folder.recorded(), online["ring"]["written"])
    if changed := fingerprints.changed_since(Fingerprints.of(checkpoint)):
        _require_correction(changed, dataset, folder)
    if checkpoint["step"] > settings.train.steps and not online:
        raise RlpipeError(
            f"train.steps={settings.train.steps}, but the run has made {checkpoint['step']} updates already"
        )
    _require_same_shapes(trainer.objective.state_dict(), checkpoint["training"]["objective"], f"resume={folder.path}")
    trainer.load_state_dict(checkpoint["training"])
    log.info("Resuming from step %d", trainer.step)
    if trainer.step and trainer.compile and not trainer.compiled and folder.recorded().compile:
        log.info("Running eager instead, as the run did before")  # the two paths round differently
        trainer.compile = False


def initialise(objective: Objective, settings: Settings, dataset: Dataset | None) -> None:
    """Load the policy of the run `init`, with its normaliser, and all else that the two objectives share.

    Pretrained weights are fetched unless that run has every weight.
    """
    if settings.init is None:
        objective.load_pretrained()
        return
    checkpoint, what = RunFolder(settings.init).checkpoints.load("last"), f"init={settings.init}"
    here, there = describe(objective.policy), checkpoint["policy"]["description"]
    for name in ("inputs", "action_shape", "action_count", "relative_to", "has_action_range"):
        if here and there and here.get(name) != there.get(name):
            how = ". data.columns and data.cameras choose what is read" * bool(dataset and columns_read(dataset))
            how = ". Repeat its data.normalize and action.*" if name in ("relative_to", "has_action_range") else how
            found = f"{there.get(name)} there and {here.get(name)} here"
            raise DataError(f"{what} does not fit this data: {name} is {found}{how}")
    own, saved = objective.state_dict(), checkpoint["training"]["objective"]
    shared = {name: saved[name] for name in own if name in saved}
    _require_same_shapes({name: own[name] for name in shared}, shared, what)
    fresh = {name: weight for name, weight in objective.named_parameters() if name not in shared}
    if len(fresh) == len(list(objective.parameters())):
        raise RlpipeError(f"{what} has none of this algorithm's weights")

    if fresh:
        objective.load_pretrained()
    objective.load_state_dict(shared, strict=False)
    for stage in objective.stages():
        if isinstance(stage, Track):  # a target that the other algorithm lacks starts from its source
            for source, target in zip(stage.sources, stage.targets, strict=True):
                if any(target is weight for weight in fresh.values()):
                    target.copy_(source.detach())
    log.info("Starting from step %d of %s", checkpoint["step"], settings.init)
    if parts := dict.fromkeys(name.partition(".")[0] for name in fresh if fresh[name].requires_grad):
        log.info("That run lacks some or all weights of: %s. Those start afresh", ", ".join(parts))
    policy = objective.policy
    if dataset and isinstance(policy, Policy) and policy.action_count is None:
        table = dataset.table
        low, high = policy.module.action_low.cpu(), policy.module.action_high.cpu()
        warn_if_out_of_bounds(table.columns[schema.ACTION], low, high, source=table.source)


def columns_read(dataset: Dataset) -> dict[str, list[str]] | None:
    """Return the source's columns by role, for the run to record, if its reader tells them."""
    found = dataset.table.metadata.get("columns")
    if not isinstance(found, dict) or not all(isinstance(names, list) for names in found.values()):
        return None  # a user's own metadata may have that name
    if sum(map(len, found.values())) > _MOST_COLUMNS:
        return None
    return {str(role): list(map(str, names)) for role, names in found.items()}


def _require_correction(changed: list[str], dataset: Dataset | None, folder: RunFolder) -> None:
    """Refuse data that has changed, unless this release corrects how the run's own release read it."""
    source = dataset.table.source if dataset else "no data"
    if dataset and dataset.corrections:
        log.warning(
            "%s gives other rows than the run was trained on, because its release misread it: %s. The run goes on with "
            "the corrected rows",
            source,
            "; ".join(sorted(dataset.corrections)),
        )
        return
    before, now = folder.recorded().data.columns_read or {}, (dataset and columns_read(dataset)) or {}
    roles = [role for role in before | now if before.get(role) != now.get(role)] if before and now else []
    columns = "".join(f"Its {role} was {before.get(role, [])}, and is {now.get(role, [])}. " for role in roles)
    raise DataError(
        f"{source} differs from the data that the run was trained on, in {', '.join(changed)}. {columns}"
        "If Python gave it as data=, give that again, or its source in place of a loaded buffer. "
        f"To go on with other data, start a new run with init={folder.path}"
    )


def _require_same_online_settings(settings: Settings, recorded: Settings, collected: int) -> None:
    """Once a run has gone online, only its end may move."""
    if settings.online.steps < collected:
        raise RlpipeError(f"online.steps={settings.online.steps}, but the run has made {collected} steps already")
    now, before = dotted(settings.model_dump()), dotted(recorded.model_dump())
    for key in ("train.steps", *(key for key in now if key.startswith("online.") and key != "online.steps")):
        if now[key] != before[key]:
            raise RlpipeError(f"{key} cannot change once the run is online. It has {before[key]}")


def _require_same_shapes(own: Mapping[str, Any], saved: Mapping[str, Any], what: str) -> None:
    for name in dict.fromkeys([*own, *saved]):
        here, there = (
            tuple(value.shape) if isinstance(value := side.get(name), Tensor) else None for side in (own, saved)
        )
        if here != there:
            raise RlpipeError(f"{what} has other network sizes: {name} has shape {there} there and {here} here")
