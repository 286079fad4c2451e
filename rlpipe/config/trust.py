"""The settings in someone else's run folder must not choose what is imported."""

import importlib.util
import json
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from rlpipe.config.settings import TARGET, Settings
from rlpipe.errors import RlpipeError


def require_consent(settings: Settings, overrides: Mapping[str, Any], sections: tuple[str, ...]) -> None:
    """Refuse a run's recorded settings in `sections` that could import a module, unless the command repeats them."""
    unasked = " ".join(
        shlex.quote(f"{key}={_typed(value)}")
        for key, value in _able_to_import(settings)
        if key.partition(".")[0] in sections and not overrides.keys() & {key, ".".join(key.split(".")[:2])}
    )
    if unasked:
        raise RlpipeError(f"{settings.out} may import code that is not rlpipe's. If you trust it, add {unasked}")


def _able_to_import(settings: Settings) -> Iterator[tuple[str, Any]]:
    if TARGET in settings.algo and not str(target := settings.algo[TARGET]).startswith("rlpipe.objectives."):
        yield f"algo.{TARGET}", target
    if settings.encoder.is_import:
        yield "encoder.name", settings.encoder.name
    if any(":" in name for name in settings.env.ids):  # Gymnasium imports what stands before the colon
        yield "env.id", settings.env.id
    if re.search("[:.]", settings.eval.env or ""):
        yield "eval.env", settings.eval.env
    yield from ((key, value) for key, value in settings.env_arguments.items() if _may_name_code(value))


def _may_name_code(argument: Any) -> bool:
    """Some environments import what an argument names as `module.Class`. With no module `ant`, `ant.xml` is a file."""
    if isinstance(argument, dict | list):
        return any(map(_may_name_code, [*argument, *argument.values()] if isinstance(argument, dict) else argument))
    if isinstance(argument, str):
        named = re.match(r"([^/.:]+)[.:]", argument)
        return named is not None and (named[1] in sys.modules or importlib.util.find_spec(named[1]) is not None)
    return not isinstance(argument, int | float | None)


def _typed(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_typed, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_typed(each)}' for key, each in value.items())}}}"
    if not isinstance(value, str):
        return json.dumps(value, default=str)
    bare = re.fullmatch(r"[A-Za-z_][\w-]*[.:/][\w.:/-]+", value, re.ASCII)
    return value if bare else QuotedString(value, Quote.double).with_quotes()
