"""Find a policy's inputs in an array, or in a dict that uses the source's own column names."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe import schema
from rlpipe.errors import DataError
from rlpipe.policies.inputs import Input
from rlpipe.schema import Key

_PREFIXES = ("observation.", "", "observations.", "obs.")


def find_inputs(observation: Any, types: Mapping[Key, Input], optional: Iterable[Key]) -> dict[Key, Tensor]:
    """Return a checked tensor for each key of `types`, and one for each `optional` key that is there."""
    given = dict(_leaves(observation, ())) if hasattr(observation, "items") else {schema.OBSERVATION: observation}
    values = {_spelling(name): value for name, value in given.items()}
    inputs = {}
    for key, kind in types.items():
        names = kind.names(key, only_one=sum(type(other) is type(kind) for other in types.values()) == 1)
        names = [prefix + name for name in names for prefix in _PREFIXES] + [schema.OBSERVATION] * (len(types) == 1)
        if (value := _first(values, names)) is None:
            needed = ", ".join(".".join(schema.parts(each)) for each in types)
            found = f"the keys {list(given)}" if hasattr(observation, "items") else "one array"
            raise DataError(
                f"the observation lacks {'.'.join(schema.parts(key))}. The policy needs a dict with {needed}, "
                f"but got {found}"
            )
        inputs[key] = kind.check(key, kind.convert(key, _tensor(key, value)))
    for key in optional:
        parts = schema.parts(key)
        if (
            key not in inputs
            and (value := _first(values, [".".join(parts), f"infos.{parts[-1]}", parts[-1]])) is not None
        ):
            inputs[key] = _tensor(key, value)
    return inputs


def _leaves(tree: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        here = (*path, *map(str, name if isinstance(name, tuple) else [name]))
        yield from _leaves(value, here) if hasattr(value, "items") else [(".".join(here), value)]


def _spelling(name: str) -> str:
    """Sources join nested names with dots, slashes or underscores."""
    return re.sub(r"[./]", "_", name.lstrip("/"))


def _first(values: Mapping[str, Any], names: Iterable[str]) -> Any:
    return next((values[name] for name in map(_spelling, names) if name in values), None)


def _tensor(key: Key, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().clone()  # a policy with a memory keeps it
    try:
        array = np.asarray(value)
        return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
    except (TypeError, ValueError) as error:
        raise DataError(f"the observation needs numbers for {key!r}, but has {value!r:.80}") from error
