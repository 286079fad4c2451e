"""Record the arguments that an objective was made with, so that a run can store and compare them."""

import dataclasses
import hashlib
import inspect
import math
from argparse import Namespace
from collections.abc import Mapping
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
from pydantic import BaseModel
from torch import Tensor, nn

from rlpipe.policies.profile import Profile

DESCRIBED = "_class_"
"""Marks a dict that only describes an argument, which cannot be made from it."""

_LONGEST_LIST, _LONGEST_TEXT, _DEEPEST = 100, 1000, 6


def plain_arguments(kind: type, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call to a class by name, with their defaults and without the profile."""
    signature = inspect.signature(kind.__init__)  # type: ignore[misc]
    try:
        bound = signature.bind(None, *args, **kwargs)
    except TypeError:  # a copy is being made, or the constructor is about to say what is wrong
        return {}
    bound.apply_defaults()
    named: dict[str, Any] = {}
    for name, value in list(bound.arguments.items())[1:]:
        named |= value if signature.parameters[name].kind == inspect.Parameter.VAR_KEYWORD else {name: value}
    found = {name: plain(value) for name, value in named.items() if not isinstance(value, Profile)}
    large = [name for name in found if len(repr(found[name])) > 5 * _LONGEST_TEXT]
    return found | {name: {DESCRIBED: type(named[name]).__name__, "values": _digest(found[name])} for name in large}


def plain(value: Any, depth: int = 0) -> Any:
    """Return a value as YAML can hold it. Any other object is described, so that different ones tend to differ."""
    value = value.item() if isinstance(value, np.generic) else str(value) if isinstance(value, PurePath) else value
    if value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value)):
        return value
    if type(value) is str and len(value) <= _LONGEST_TEXT:
        return value
    described = {DESCRIBED: getattr(value, "__name__", type(value).__name__)}
    if isinstance(value, nn.Module):
        layers = [type(each).__name__ for each in value.modules()] + [each.shape for each in value.parameters()]
        numbers = {name: each for name, each in vars(value).items() if type(each) in (int, float) and name[0] != "_"}
        return described | {"layers": _digest(layers)} | plain(numbers)
    if depth == _DEEPEST:
        return described
    if isinstance(value, list | tuple | range):
        items = [plain(each, depth + 1) for each in value[: 10**5]]
        return items if len(items) <= _LONGEST_LIST else described | {"values": _digest(items)}
    if isinstance(value, Mapping) and len(value) <= _LONGEST_LIST:
        named = {str(key): plain(each, depth + 1) for key, each in value.items()}
        return named if all(isinstance(key, str) for key in value) else described | named
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Profile):
        return described | plain(vars(value), depth + 1)
    if isinstance(value, Namespace | SimpleNamespace | BaseModel):  # a configuration object
        return described | plain(vars(value), depth + 1)
    if isinstance(value, Tensor | np.ndarray):
        return described | {"values": _digest(value.tolist())}
    return (
        described | {"value": str(value)[:_LONGEST_TEXT]} if isinstance(value, float | int | str | Enum) else described
    )


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
