"""Make the paths among the settings absolute, so that a run means the same from any working directory."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rlpipe.config.settings import Settings, dotted, matches
from rlpipe.hub import is_hub_id
from rlpipe.tasks import is_minari_id, named_task

# For each setting that may hold a path: a test for the values that are names instead.
_PATHS: dict[str, Callable[[str], bool]] = {
    "data.path": lambda name: (
        is_hub_id(name) or is_minari_id(name) or bool(named_task(name) and not Path(name).exists())
    ),
    "algo.pretrained": is_hub_id,
    "encoder.kwargs.pretrained": is_hub_id,
    **dict.fromkeys(("init", "algo.table", "eval.policies.*"), lambda name: False),
}


def absolute(path: str) -> str:
    whole = Path(path).expanduser().absolute()
    return os.path.join(os.path.realpath(whole.parent), whole.name) if ".." in whole.parent.parts else str(whole)  # noqa: PTH118


def with_absolute_paths(settings: Settings) -> Settings:
    values = dotted(settings.model_dump())
    if "_target_" not in settings.algo:  # Python has made the objective, and these only record its arguments
        values = {key: value for key, value in values.items() if key[:5] != "algo."}
    elif not str(settings.algo.get("_target_")).startswith("rlpipe."):  # there, such a word may be any kind of name
        values = {key: value for key, value in values.items() if key[:5] != "algo." or os.path.lexists(str(value))}
    return settings.replace({key: new for key, new in changed_paths(values, absolute).items() if new != values[key]})


def changed_paths(values: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Return dotted settings with `change` applied to each path."""

    def changed(value: Any, is_name: Callable[[str], bool]) -> Any:
        if isinstance(value, list):
            return [changed(each, is_name) for each in value]
        return change(value) if isinstance(value, str) and not is_name(value) else value

    paths = {key: changed(values[key], test) for kind, test in _PATHS.items() for key in values if matches(key, [kind])}
    return {**values, **paths}
