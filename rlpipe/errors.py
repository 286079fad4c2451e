"""Errors that a user can fix. Commands print them without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

# These declare an old MuJoCo that they do not need, so pip must not follow their dependencies.
_AFTER_EXTRA = {"xarm": "pip install --no-deps gym-xarm==0.1.1", "metaworld": "pip install --no-deps metaworld==3.1.2"}


class RlpipeError(Exception):
    """A mistake in the settings or the setup, or a run that cannot continue."""


class DataError(RlpipeError, ValueError):
    """Data that cannot be used. The message names the file, the key or episode, and the cause."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    """Say that `name` is unknown, and which known names come nearest."""
    nearest = difflib.get_close_matches(name.lower(), list(known), n=4, cutoff=0)
    return f"unknown {kind} {name!r}. Nearest: {', '.join(nearest)}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        more = f", then {_AFTER_EXTRA[extra]}" if extra in _AFTER_EXTRA else ""
        install = f"pip install '.[{extra}]' in a clone{more}"
        raise RlpipeError(f"{module} is needed. It comes with the `{extra}` extra: {install} ({error})") from error
