"""What a run on a table decides from its data: the coding, the algorithm, its length and the scale of the rewards."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import gymnasium
import torch

from rlpipe import schema
from rlpipe.buffers.table import Table
from rlpipe.coding import Coding
from rlpipe.config import compose
from rlpipe.config.settings import TARGET, Settings, dotted
from rlpipe.data.options import LoadOptions
from rlpipe.data.tables import TableSource, with_tables
from rlpipe.errors import DataError, RlpipeError, unknown_name
from rlpipe.objectives.losses import NeedsContinuousActions
from rlpipe.policies.profile import Profile
from rlpipe.runs.context import FitArguments
from rlpipe.runs.dataset import Dataset, open_dataset
from rlpipe.runs.folder import RunFolder
from rlpipe.runs.objective import build_objective
from rlpipe.runs.profile import reward_scale_of

log = logging.getLogger(__name__)

_UPDATES = (3000, 100_000)
_ROWS_PER_UPDATE = 10
_WITHOUT_PRESET = 10
"""An algorithm with no preset for tables keeps its paper's learning rates, and needs this many times the updates."""


def open_coded(settings: Settings, given: FitArguments, envs: Sequence[gymnasium.Env], *, images: bool) -> Dataset:
    """Open a run's data. A table is read with the coding of the run that this one resumes or starts from, if any."""
    stored = _stored_coding(settings) if _names_a_table(settings, given) else None
    dataset = open_dataset(settings, given.data, images=images, coding=stored)
    if (found := Coding.of(dataset.table.metadata)) is None:
        return dataset
    if stored := stored or _stored_coding(settings):
        _require_same_coding(stored, found, dataset.table.source)
    elif _names_a_table(settings, given) and _wants_amounts(settings, given, found, envs):
        log.info("This run needs continuous actions, so %r is read as an amount", found.action[0])
        return open_dataset(settings, given.data, images=images, coding=replace(found, labels=None))
    return dataset


def _names_a_table(settings: Settings, given: FitArguments) -> bool:
    sources = settings.data.sources if given.data is None else given.data
    options = LoadOptions(
        columns=settings.data.columns, format=settings.data.format, follow_links=settings.data.follow_links
    )
    found = with_tables(sources if isinstance(sources, list | tuple) else [sources], options)
    return any(isinstance(each, TableSource) for each in found)


def _stored_coding(settings: Settings) -> Coding | None:
    checkpoint = RunFolder(settings.resume).checkpoints.newest() if settings.resume else None
    if checkpoint is None and settings.init:
        checkpoint = RunFolder(settings.init).checkpoints.load("last")
    return Coding.of(checkpoint["policy"]["description"] or checkpoint.get("profile") or {}) if checkpoint else None


def _require_same_coding(stored: Coding, found: Coding, source: str) -> None:
    count = len(stored.labels or ())
    if (
        stored.observation != found.observation
        or (stored.labels or ())[: len(found.labels or ())] != (found.labels or ())[:count]
    ):
        raise DataError(
            f"{source} was coded when it was loaded, and not as the earlier run's table was. "
            "Give the table itself, with data.columns, so that it is read with that run's coding"
        )
    if new := (found.labels or ())[count:]:
        raise DataError(f"{source} has the action {new[0]!r}, which the earlier run's policy lacks. Start a new run")


def _wants_amounts(settings: Settings, given: FitArguments, coding: Coding, envs: Sequence[gymnasium.Env]) -> bool:
    """Tell whether whole numbers, which are choices by default, must be a continuous action for this run."""
    declared = settings.data.columns["categorical"] or ()
    if not coding.labels or coding.action_mask or any(type(label) is not int for label in coding.labels):
        return False
    if coding.action[0] in ([declared] if isinstance(declared, str) else declared):
        return False
    if envs:
        return isinstance(envs[0].action_space, gymnasium.spaces.Box)
    if settings.action.low is not None or settings.action.high is not None:
        return True
    if given.objective or not ("algo" in given.typed or settings.resume):
        return False
    try:
        build_objective(
            settings.algo, Profile(observation_mean=torch.zeros(1), observation_std=torch.ones(1), action_count=2)
        )
    except RlpipeError as error:
        return isinstance(error, NeedsContinuousActions)
    return False


def decided_early(settings: Settings, given: FitArguments) -> Settings:
    """Apply a table's defaults before the builder does, for a sweep or a group of seeds, whose folders they name."""
    if settings.resume or not _names_a_table(settings, given):
        return settings
    return with_table_defaults(settings, given, open_coded(settings, given, (), images=False).table)


def with_table_defaults(settings: Settings, given: FitArguments, table: Table) -> Settings:
    """Return the settings of a new run, with a table's defaults in place of those that were not typed."""
    typed, own_objective = given.typed, given.objective is not None
    if settings.resume or settings.task != compose.CUSTOM or (coding := Coding.of(table.metadata)) is None:
        return settings
    if "algo" not in typed and f"algo.{TARGET}" not in typed and not own_objective:
        name = "bc" if schema.REWARD not in table.columns else "iql" if coding.labels is None else "discrete_iql"
        if name != settings.algo_name:
            log.info("No algo is given, so it is %s, which suits this table", name)
            settings = _with_algorithm(settings, name, typed)
    now = dotted(settings.model_dump())
    usual = compose.defaults(settings.algo_name if settings.algo_name in compose.ALGORITHMS else "iql", compose.CUSTOM)
    steps = min(max(len(table) // _ROWS_PER_UPDATE // 1000 * 1000, _UPDATES[0]), _UPDATES[1])
    preset = {} if own_objective else compose.preset(settings.algo_name, compose.TABLE)
    if not preset or preset == compose.preset(settings.algo_name, compose.CUSTOM):
        steps *= _WITHOUT_PRESET
    wanted: dict[str, Any] = {"train.steps": steps, "log.every": steps // 20, "eval.every": steps // 5}
    wanted |= {} if settings.has_simulator else {"data.holdout": 0.2}
    wanted |= preset
    return settings.replace({key: wanted[key] for key in wanted if key not in typed and now[key] == usual[key]})


def _with_algorithm(settings: Settings, name: str, typed: Mapping[str, Any]) -> Settings:
    algo = {key[5:]: value for key, value in compose.defaults(name, compose.CUSTOM).items() if key.startswith("algo.")}
    for key in (key[5:] for key in typed if key.startswith("algo.")):
        if key not in algo:
            raise RlpipeError(f"{name} suits this table, but has an {unknown_name('setting', key, algo)}")
        algo[key] = settings.algo[key]
    return settings.replace({"algo_name": name, "algo": algo})


def with_reward_scale(settings: Settings, table: Table | None) -> Settings:
    """Return the settings with a number for `data.reward_scale`, wherever the rewards are to be scaled."""
    scale = settings.data.reward_scale
    if isinstance(scale, float) or (settings.resume and scale is None):
        return settings
    if settings.init:  # its critic has learned values in that scale
        with suppress(RlpipeError):  # a fault of that folder is reported when its weights are read
            earlier = RunFolder(settings.init).recorded().data.reward_scale
            if earlier is not None:
                return settings.replace({"data.reward_scale": earlier})
    has_rewards = table is not None and schema.REWARD in table.columns
    if scale is not None and not has_rewards:
        raise RlpipeError("data.reward_scale=auto needs recorded rewards. Give a number in its place")
    if table is None or not has_rewards or (scale is None and Coding.of(table.metadata) is None):
        return settings
    return settings.replace({"data.reward_scale": reward_scale_of(table)})
