"""Change rows on their way into a batch: with a TorchRL transform, or by scaling their rewards."""

import copy
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlpipe import schema
from rlpipe.buffers.frame_cache import Frames
from rlpipe.buffers.samplers import seeded_torch
from rlpipe.buffers.storage import Batch, Storage
from rlpipe.buffers.table import Table
from rlpipe.errors import RlpipeError
from rlpipe.schema import Key

log = logging.getLogger(__name__)


class TransformedStorage(Storage):
    """Applies a buffer's transform to the rows of every gathering.

    Args:
        read: Returns the transformed rows, given their numbers in `original` and the keys that the transform gets.
    """

    def __init__(self, original: Table, read: Callable[[Tensor, list[Key]], Batch]) -> None:
        self.read, self.whole_row = read, original.keys
        with seeded_torch(0):
            self.table = self._transformed_once(original)
        """The rows after one pass through the transform. Statistics, fingerprints and validation use these."""
        self.source, self.columns = original.source, self.table.columns
        self.keys, self.on_request = self.table.keys, self.table.on_request

    def __len__(self) -> int:
        return len(self.table)

    def over(self, table: Table) -> "TransformedStorage":
        """Return the same storage over a view of `self.table` that has more keys."""
        view = copy.copy(self)
        view.table, view.on_request = table, table.on_request
        return view

    def gather(self, index: Tensor, keys: Iterable[Key]) -> Batch:
        rows, gathered = self._read(index.flatten(), self.whole_row), self.table.gather(index, keys)
        rows |= {alias: rows[key] for alias, key in self.table.aliases.items() if key in rows}
        return {key: _like(rows[key], old) if key in rows else old for key, old in gathered.items()}

    def shifted(self, index: Tensor, offsets: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        return self.table.shifted(index, offsets)

    def _read(self, rows: Tensor, keys: list[Key]) -> Batch:
        try:
            with torch.no_grad():
                batch = self.read(rows, keys)
        except (RuntimeError, ValueError, KeyError, NotImplementedError) as error:
            cause = str(error).partition(" in tensordict ")[0].strip('"')
            hint = '. Rewards stand under "next", so give it in_keys=[("next", "reward")]' * ("'reward' not" in cause)
            raise RlpipeError(f"the buffer's transform failed on a batch of rows: {cause}{hint}") from error
        if any(len(value) != len(rows) for value in batch.values()):
            raise RlpipeError("the buffer's transform must keep the number of rows")
        return batch

    def _keys_of_pass(self, original: Table) -> list[Key]:
        """Leave out the frames that would have to be decoded, if the transform makes nothing new of them."""
        frames = [key for key in original.keys if original.observed.get(key, key) in original.decoders]
        if not frames:
            return original.keys
        row, others = torch.zeros(1, dtype=torch.int64), [key for key in original.keys if key not in frames]
        with seeded_torch(0), suppress(RlpipeError):
            whole, plain = self._read(row, original.keys), original.gather(row, frames)
            kept = all(key in whole and whole[key].shape == plain[key].shape for key in frames)
            if kept and whole.keys() - frames == self._read(row, others).keys():
                return others
        log.info("The buffer's transform needs the frames, so all of them are decoded once before training")
        return original.keys

    def _transformed_once(self, original: Table) -> Table:
        keys = self._keys_of_pass(original)
        parts: dict[Key, list[Tensor]] = {}
        every, alone = torch.arange(len(original)), int(keys != original.keys)
        blocks = [every[:alone], *every[alone:].split(2**8 if original.cameras else 2**16)]
        for rows in filter(len, blocks):
            # The first row is read whole, so that every key has its place.
            for key, value in self._read(rows, keys if parts else original.keys).items():
                camera = original.cameras.get(key[-1]) if schema.within(key, schema.IMAGES) else None
                if camera and camera.pixels.shape[1:] == value.shape[1:]:
                    value = value[:0]  # too many to copy, and no statistic is taken of them
                successor = schema.within(key, schema.NEXT_OBSERVATION)
                parts.setdefault(key, []).append(value[original.last[rows]] if successor else value)
        found = {key: torch.cat(values) for key, values in parts.items()}
        columns = {key: old for key, old in original.columns.items() if key not in original.final_observations}
        cameras, finals = {}, {}
        for key, new in found.items():
            if schema.within(key, schema.NEXT_OBSERVATION):
                continue
            if schema.within(key, schema.IMAGES):
                old = original.cameras.get(key[-1])
                if new.dtype != torch.uint8 or new.ndim != 4 or new.shape[1] != 3:
                    raise RlpipeError(f"the buffer's transform must leave {key!r} as uint8 frames of shape (3, H, W)")
                size = old.recorded_size if old else (new.shape[2], new.shape[3])
                cameras[key[-1]] = Frames(new, size) if len(new) or not old else old
                new = cameras[key[-1]].pixels
            elif schema.within(key, schema.OBSERVATION):
                new = new.float().reshape(len(new), *(new.shape[1:] or (1,)))
            elif key in columns and new.numel() == columns[key].numel():
                new = new.reshape(columns[key].shape)
            columns[key] = new.float() if new.dtype == torch.float64 else new
            if schema.within(key, schema.OBSERVATION):
                blank = new.new_zeros(original.episodes, *new.shape[1:])
                if new.is_meta:  # its decoder has the final frames too
                    finals[key] = blank
                    continue
                if (final := found.get(schema.next_key(key), blank)).numel() != blank.numel():
                    raise RlpipeError(f"the buffer's transform must give {key!r} and its successor the same shape")
                finals[key] = _like(final, blank)
        return Table(
            TensorDict(columns, [len(original)]),
            last=original.last,
            final_observations=finals,
            cameras=cameras,
            source=original.source,
            metadata=original.metadata,
            shares=original.shares,
        )


def _like(value: Tensor, example: Tensor) -> Tensor:
    return value.to(example.dtype).reshape(example.shape).contiguous()


def scaled_rewards(scale: float, batch: Batch, rng: np.random.Generator, *, decimal: bool = False) -> Batch:
    """Multiply the rewards, whether they were recorded or collected online. `decimal` takes them `as_written`."""
    if (rewards := batch.get(schema.REWARD)) is None:
        return batch
    return batch | {schema.REWARD: ((as_written(rewards) if decimal else rewards) * scale).to(rewards.dtype)}


def as_written(values: Tensor) -> Tensor:
    """Return float32 values as the decimals of 7 digits that they stand for, in float64.

    float32 holds 1234 cents exactly, but not 12.34 euros. Training would amplify that difference into another policy.
    """
    values = values.double()
    unit = 10 ** (values.abs().clamp(min=1e-45).log10().floor() - 6)
    return (values / unit).round() * unit
