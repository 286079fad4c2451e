"""Find a policy's inputs in an array, or in a dict that uses the source's own column names."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe import schema
from rlpipe.errors import DataError
from rlpipe.policies.inputs import Input, OptionalCamera
from rlpipe.schema import Key

_PREFIXES = ("observation.", "", "observations.", "obs.")


def find_inputs(
    observation: Any,
    types: Mapping[Key, Input],
    optional: Iterable[Key],
    parts: Mapping[str, Mapping[str, int]] | None = None,
    embed: Callable[[Any], Any] | None = None,
) -> dict[Key, Tensor]:
    """Return a checked tensor for each key of `types`, and one for each `optional` key that is there.

    An optional camera may be absent. `parts` has the source's columns in each joined input, with their widths.
    `embed` is given the instruction, or None.
    """
    given = dict(_leaves(observation, ())) if hasattr(observation, "items") else {schema.OBSERVATION: observation}
    values = {_spelling(name): value for name, value in given.items()}
    inputs = {}
    for key, kind in types.items():
        alike = sum(isinstance(other, type(kind)) or isinstance(kind, type(other)) for other in types.values())
        names = kind.names(key, only_one=alike == 1)
        names = [prefix + name for name in names for prefix in _PREFIXES]
        names += [schema.OBSERVATION] * (types.keys() - {schema.INSTRUCTION} == {key})
        own = (parts or {}).get(schema.name_of(key), {})
        value = _joined(values, own, _first(values, names), kind.shape)
        value = embed(value) if embed and key == schema.INSTRUCTION else value
        if value is None and isinstance(kind, OptionalCamera):
            continue
        if value is None:
            needed = ", ".join(
                name for each in types for name in (parts or {}).get(schema.name_of(each)) or [_dotted(each)]
            )
            found = f"the keys {list(given)}" if hasattr(observation, "items") else "one array"
            lacking = ", ".join(name for name in own if _column(values, name) is None) or _dotted(key)
            raise DataError(f"the observation lacks {lacking}. The policy needs a dict with {needed}, but got {found}")
        inputs[key] = kind.check(key, kind.convert(key, _tensor(key, value)))
    if (text := inputs.get(schema.INSTRUCTION)) is not None and text.ndim == 1:  # one instruction serves a batch
        key, first = next(iter(inputs.items()))
        inputs[schema.INSTRUCTION] = text.expand(*first.shape[: -len(types[key].shape)], -1)
    for key in optional:
        leaf = schema.parts(key)[-1]
        if key not in inputs and (value := _first(values, [_dotted(key), f"infos.{leaf}", leaf])) is not None:
            inputs[key] = _tensor(key, value)
    return inputs


def _joined(values: Mapping[str, Any], widths: Mapping[str, int], whole: Any, shape: tuple[int, ...]) -> Any:
    """Join the source's columns into one input. Without them, return the `whole` one, if that is given."""
    found = {name: _tensor(name, value) for name in widths if (value := _column(values, name)) is not None}
    if not found:
        return whole
    if whole is not None and _tensor(schema.OBSERVATION, whole).shape[-len(shape) :] == shape:
        # The first column often has the name of the whole, and is narrower.
        return next(iter(found.values())) if len(widths) == 1 else whole
    if len(found) < len(widths):
        return None
    if len(found) == 1:
        return next(iter(found.values()))
    counts = {name: value.numel() / widths[name] for name, value in found.items()}
    if len(set(counts.values())) > 1 or not (count := next(iter(counts.values()))).is_integer():
        shapes = {name: tuple(value.shape) for name, value in found.items()}
        raise DataError(f"the policy needs columns of the widths {dict(widths)}, but got the shapes {shapes}")
    is_batch = count != 1 or all(value.ndim > (widths[name] > 1) and len(value) == 1 for name, value in found.items())
    is_batch = is_batch and (count != 1 or any(value.ndim > 1 for value in found.values()))
    rows = torch.cat([value.float().reshape(-1, widths[name]) for name, value in found.items()], dim=1)
    return rows if is_batch else rows[0]


def _column(values: Mapping[str, Any], name: str) -> Any:
    """Find a source's column, with or without the group that its file has it in."""
    bare = re.sub(r"^/?(observations?|obs)[./]", "", name)
    return _first(values, [name, *(prefix + bare for prefix in _PREFIXES)])


def _dotted(key: Key) -> str:
    return "task" if key == schema.INSTRUCTION else ".".join(schema.parts(key))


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
