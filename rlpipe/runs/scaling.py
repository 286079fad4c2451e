"""Measure the data for quantile normalisation and for relative actions."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe import schema
from rlpipe.config.settings import Settings
from rlpipe.errors import DataError, RlpipeError
from rlpipe.policies.profile import Profile
from rlpipe.runs.dataset import Dataset, ShardedDataset

log = logging.getLogger(__name__)

_QUANTILES = (0.01, 0.99)
_MOST_VALUES = 2**24
_GRIPPER = re.compile("gripper|finger|jaw", re.IGNORECASE)


def with_scaling(
    profile: Profile, settings: Settings, dataset: Dataset | None, untrained: Tensor, offsets: Sequence[int]
) -> Profile:
    """Return the profile that `data.normalize` and `action.relative` ask for. `offsets` are those of a chunk."""
    by_quantiles, fields = settings.data.normalize == "quantile", dict[str, Any]()
    if dataset is None:
        raise RlpipeError("data.normalize and action.relative are measured on recorded data, and this run has none")
    relative_to = _places_in_state(profile, settings.action.absolute) if settings.action.relative else None
    parts = zip(*_samples(profile, dataset, untrained, offsets if relative_to else [0]), strict=True)
    states, actions = (torch.cat(each) for each in parts)
    if by_quantiles and states.numel():
        low, high = (side.reshape(profile.observation_mean.shape) for side in _range(states, by_quantiles=True))
        fields |= {"observation_mean": (low + high) / 2, "observation_std": (high - low) / 2}
        fields |= {"observation_low": low, "observation_high": high}
    for column, place in enumerate(relative_to or ()):
        if place is not None:
            actions[..., column] -= states[:, place, None]
    if profile.action_count is None:
        actions = actions.flatten(0, 1)
        fields |= {"action_range": _range(actions, by_quantiles=by_quantiles), "relative_to": relative_to}
        fields |= {"action_mean": actions.mean(0), "action_std": actions.std(0, correction=0)}
    return replace(profile, **fields)


def _samples(
    profile: Profile, dataset: Dataset, untrained: Tensor, offsets: Sequence[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield flat states and their windows of actions, from evenly spaced rows of each table."""
    sharded = isinstance(dataset, ShardedDataset)
    total = dataset.shards.rows if isinstance(dataset, ShardedDataset) else len(dataset.table)
    stride = math.ceil(total * (profile.observation_size + len(offsets) * profile.action_size) / _MOST_VALUES)
    for table in islice(dataset.scan(), int(sharded and bool(len(untrained))), None):  # held-out files come first
        rows = torch.arange(len(table))
        rows = (rows if sharded else rows[~torch.isin(table.columns[schema.EPISODE], untrained)])[::stride]
        keys = [schema.OBSERVATION] if schema.OBSERVATION in table.columns else profile.vector_inputs
        states = torch.cat([torch.empty(len(rows), 0), *(table.columns[key][rows].flatten(1) for key in keys)], 1)
        yield states, table.columns[schema.ACTION][table.shifted(rows, tuple(offsets))[0]].float()


def _range(values: Tensor, *, by_quantiles: bool) -> Tensor:
    """Return the lows and highs, stacked. A column with equal quantiles, such as a gripper, gets its extremes."""
    extremes = torch.stack(values.aminmax(dim=0))
    if not by_quantiles:
        return extremes
    quantiles = torch.from_numpy(np.quantile(values.numpy(), _QUANTILES, axis=0)).float()
    return quantiles.where(quantiles[1] > quantiles[0], extremes)


def _places_in_state(profile: Profile, absolute: Sequence[int | str] | None) -> list[int | None]:
    """Match each value of an action with the state's: by name if both have names, or else by place."""
    key, shape = next(iter(profile.vector_inputs.items()), (None, ()))
    if key not in (schema.OBSERVATION, schema.STATE) or len(profile.action_shape) != 1:
        raise DataError("action.relative needs the robot's state, and actions that are one vector of numbers")
    size, names = profile.action_size, list(profile.names.get(schema.ACTION, ()))
    state_names = list(profile.names.get(schema.name_of(schema.STATE), ()))
    labels: list[int | str] = [*names] if len(names) == size else [*range(size)]
    if absolute is None and not names:
        raise RlpipeError(
            "the actions have no names that tell which is a gripper. List the places of those that stay absolute, "
            "from 0, as in action.absolute=[6], or give action.absolute=[]"
        )
    if unknown := [each for each in absolute or () if each not in labels and each not in range(size)]:
        raise RlpipeError(f"action.absolute has {unknown[0]!r}, but the actions are {labels}")
    kept = [name for name in names if _GRIPPER.search(name)] if absolute is None else absolute
    moving = {column: label for column, label in enumerate(labels) if column not in kept and label not in kept}
    if names and state_names and set(names) & set(state_names):
        if lacking := [label for label in moving.values() if label not in state_names]:
            raise DataError(
                f"the state has no {lacking[0]!r} for that action to be relative to. Add it to action.absolute"
            )
        places = {column: state_names.index(str(label)) for column, label in moving.items()}
    elif math.prod(shape) == size:
        places = {column: column for column in moving}
    else:
        raise DataError(
            f"action.relative needs a state with the actions' names or with their {size} values, "
            f"but it has {math.prod(shape)} values with other names or none"
        )
    stay = [label for column, label in enumerate(labels) if column not in moving]
    log.info("Actions are learned relative to the state%s", f", except {stay}" * bool(stay))
    return [places.get(column) for column in range(size)]
