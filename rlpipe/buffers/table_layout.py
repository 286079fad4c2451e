"""Lay validated episodes out as a table."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from rlpipe import schema
from rlpipe.buffers import frame_modes
from rlpipe.buffers.table import Table
from rlpipe.data.episodes import ids
from rlpipe.data.sources import LoadOptions
from rlpipe.data.validation import NoState
from rlpipe.errors import DataError
from rlpipe.schema import Episodes, Key


def build_table(episodes: Episodes, options: LoadOptions, *, shards: float = 1, quiet: bool = False) -> Table:
    """Return the table. `shards` and `quiet` are for one of several shards, as in `frame_modes.prepare`."""
    if not episodes.observations:
        raise NoState(f"{episodes.source} has no state, and none of its cameras is in use")
    last, known = np.zeros(len(episodes), bool), np.ones(len(episodes), bool)
    last[episodes.ends], known[episodes.ends] = True, episodes.known
    stored = dict(episodes.columns)
    terminal, timeout = stored.pop(schema.TERMINAL), stored.pop(schema.TIMEOUT)
    per_row = {
        schema.KNOWN: known,
        **{key: stored.pop(key) for key in (schema.REWARD, schema.SUCCESS) if key in stored},
        schema.TERMINAL: terminal,
        schema.TIMEOUT: timeout,
        schema.DONE: terminal | timeout if options.use_timeout_as_done else terminal,
        schema.TERMINATED: terminal,
        schema.TRUNCATED: timeout,
    }
    columns: dict[Key, np.ndarray] = {
        schema.ACTION: stored.pop(schema.ACTION),
        **dict(zip((schema.EPISODE, schema.STEP), ids(episodes.ends), strict=True)),
        **{key: array[:, None] for key, array in per_row.items()},
        **stored,
    }
    cameras, final_frames = frame_modes.prepare(episodes, options, shards=shards, quiet=quiet)
    observations = _tensors(episodes.observations, {name: frames.pixels for name, frames in cameras.items()})
    final_observations = _tensors(episodes.final_observations, final_frames)
    for key, final in final_observations.items():
        if (after := tuple(final.shape[1:])) != (now := tuple(observations[key].shape[1:])):
            raise DataError(f"{episodes.source}: {key!r} has rows of shape {now}, but its successors have {after}")
    # Zeros that take no memory.
    blanks = {key: part.new_zeros(()).expand(len(episodes.ends), *part.shape[1:]) for key, part in observations.items()}
    return Table(
        TensorDict(observations | {key: _tensor(array) for key, array in columns.items()}, [len(episodes)]),
        last=_tensor(last),
        final_observations=blanks | final_observations,
        cameras={name: cameras[name] for name in sorted(cameras)},
        source=episodes.source,
        metadata=episodes.metadata,
        shares=episodes.shares,
    )


def _tensors(parts: dict[Key, Any], frames: dict[str, torch.Tensor]) -> dict[Key, torch.Tensor]:
    """Return the parts in their order. A camera that `frames` lacks is left out."""
    found = {key: frames.get(key[-1]) if schema.within(key, schema.IMAGES) else _tensor(parts[key]) for key in parts}
    return {key: tensor for key, tensor in found.items() if tensor is not None}


def _tensor(array: np.ndarray) -> torch.Tensor:
    array = np.asarray(array)
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
