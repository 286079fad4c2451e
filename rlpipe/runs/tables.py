"""What a run on a table decides from its data: the algorithm, the run's length and the scale of the rewards."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rlpipe import schema
from rlpipe.buffers.table import Table
from rlpipe.coding import CODING, Coding
from rlpipe.config import compose
from rlpipe.config.settings import TARGET, Settings, dotted
from rlpipe.errors import DataError, RlpipeError, unknown_name
from rlpipe.runs.folder import RunFolder
from rlpipe.runs.profile import reward_scale_of
from rlpipe.training.checkpoints import Checkpoint

log = logging.getLogger(__name__)

_UPDATES = (3000, 100_000)
_ROWS_PER_UPDATE = 4


def stored_coding(settings: Settings) -> Coding | None:
    """Return the coding of the run that this one resumes or starts from, if that was trained on a table."""
    if not any(settings.data.columns.values()):
        return None
    checkpoint = RunFolder(settings.resume).checkpoints.newest() if settings.resume else None
    if checkpoint is None and settings.init:
        checkpoint = RunFolder(settings.init).checkpoints.load("last")
    return _coding_in(checkpoint) if checkpoint else None


def _coding_in(checkpoint: Checkpoint) -> Coding | None:
    return Coding.of(checkpoint["policy"]["description"] or checkpoint.get("profile") or {})


def require_same_actions(stored: Coding | None, table: Table) -> None:
    found = Coding.of(table.metadata)
    if stored and found and (new := (found.labels or ())[len(stored.labels or ()) :]):
        raise DataError(
            f"{table.source} has the action {new[0]!r}, which the run that this one goes on from cannot choose. "
            "Start a new run without init"
        )


def with_table_defaults(settings: Settings, typed: Mapping[str, Any], table: Table, *, own_objective: bool) -> Settings:
    """Return the settings of a new run, with a table's defaults in place of those that were not `typed`."""
    if settings.resume or settings.task != compose.CUSTOM or (coding := Coding.of(table.metadata)) is None:
        return settings
    if "algo" not in typed and f"algo.{TARGET}" not in typed and not own_objective:
        name = "bc" if schema.REWARD not in table.columns else "iql" if coding.labels is None else "discrete_iql"
        settings = _with_algorithm(settings, name, typed)
        log.info("No algo is given, so it is %s, which suits this table", name)
    now = dotted(settings.model_dump())
    usual = compose.defaults(settings.algo_name if settings.algo_name in compose.ALGORITHMS else "iql", compose.CUSTOM)
    steps = min(max(len(table) // _ROWS_PER_UPDATE // 1000 * 1000, _UPDATES[0]), _UPDATES[1])
    wanted = {"train.steps": steps, "log.every": steps // 20, "eval.every": steps // 5}
    wanted |= {} if settings.has_simulator else {"data.holdout": 0.2}
    wanted |= compose.preset(settings.algo_name, compose.TABLE) if not own_objective else {}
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
    if table is None or not has_rewards or (scale is None and CODING not in table.metadata):
        return settings
    scale = reward_scale_of(table)
    log.info("Training multiplies the rewards by %.4g (data.reward_scale). All returns stay in their own units", scale)
    return settings.replace({"data.reward_scale": scale})
