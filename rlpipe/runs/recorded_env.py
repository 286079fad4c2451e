"""Take the environment and the reference returns that a data set names, as Minari's do."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from rlpipe.buffers.table import Table
from rlpipe.config.settings import Settings, validated
from rlpipe.envs.make import make_env
from rlpipe.errors import RlpipeError
from rlpipe.runs.profile import profile_of

log = logging.getLogger(__name__)

_UNSEEN_WRAPPERS = ("RecordEpisodeStatistics", "RecordVideo", "DataCollector", "OrderEnforcing", "PassiveEnvChecker")


def with_recorded_env(settings: Settings, table: Table, *, images: bool) -> Settings:
    """Return the settings with the data's environment. If it cannot be used, say why and change nothing."""
    if not (text := table.metadata.get("eval_env_spec") or table.metadata.get("env_spec")):
        return settings
    try:
        spec = json.loads(text)
        changed = _with_env(settings, spec, table.metadata)
        with make_env(changed.env.specs[0]) as env:
            profile_of(table, env, images=images)
        wrappers = [
            each["name"] for each in spec.get("additional_wrappers") or () if each["name"] not in _UNSEEN_WRAPPERS
        ]
    except (RlpipeError, ValueError, TypeError, KeyError, AttributeError, AssertionError, RecursionError) as error:
        log.warning("The environment that the data names is not used: %s. To choose one, give env.id", error)
        return settings
    log.info("Using the environment that the data names: %s", changed.env.id)
    if wrappers:
        log.warning("The data was recorded through wrappers, which are not applied: %s", ", ".join(map(str, wrappers)))
    return changed


def _with_env(settings: Settings, spec: Mapping[str, Any], metadata: Mapping[str, Any]) -> Settings:
    """Only a registered id is taken from a file, never its entry point, and no argument that could name code."""
    kwargs = {name: value for name, value in (spec.get("kwargs") or {}).items() if name != "render_mode"}
    if ":" in str(spec["id"]) or not _is_plain(kwargs):
        raise RlpipeError(f"{spec['id']} with the arguments {kwargs} may name code or files")
    values = settings.model_dump()
    values["env"] |= {"id": spec["id"], "kwargs": kwargs | settings.env.kwargs, "one_hot": False}
    for use in ("eval", "online"):
        values[use]["max_steps"] = values[use]["max_steps"] or spec.get("max_episode_steps")
    returns = [metadata.get("ref_min_score"), metadata.get("ref_max_score")]
    if None not in returns and returns[0] != returns[1]:
        values["eval"]["reference_returns"] = settings.eval.reference_returns or returns
    return validated(values)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, str) or bool(re.fullmatch(r"[\w -]*", value))
