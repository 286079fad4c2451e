"""Change rows on their way into a batch: with a TorchRL transform, or by shifting frames at random."""

from collections.abc import Callable, Iterable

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

_NEXT_IMAGES = schema.next_key(schema.IMAGES)


class RandomShift:
    """Moves each row's frames by up to `pixels` in each direction, and repeats the edge (Kostrikov et al., 2020).

    Each camera and its successor move on their own. The frames of one window move together.
    """

    def __init__(self, pixels: int) -> None:
        self.pixels = pixels

    def __call__(self, batch: Batch, rng: np.random.Generator) -> Batch:
        keys = [key for key in batch if schema.within(key, schema.IMAGES) or schema.within(key, _NEXT_IMAGES)]
        return batch | {key: self._shifted(batch[key], rng) for key in keys}

    def _shifted(self, frames: Tensor, rng: np.random.Generator) -> Tensor:
        count, (height, width) = len(frames), frames.shape[-2:]
        padded = torch.nn.functional.pad(frames.flatten(1, -3), (self.pixels,) * 4, mode="replicate")
        top, left = torch.from_numpy(rng.integers(2 * self.pixels + 1, size=(2, count))).to(frames.device)
        crops = padded.unfold(2, height, 1).unfold(3, width, 1)
        return crops[torch.arange(count, device=frames.device), :, top, left].reshape(frames.shape).contiguous()


class TransformedStorage(Storage):
    """Applies a buffer's transform to the rows of every gathering.

    Args:
        read: Returns the transformed rows, given their numbers in `original`.
    """

    def __init__(self, original: Table, read: Callable[[Tensor], Batch]) -> None:
        self.read = read
        with seeded_torch(0):
            self.table = self._transformed_once(original)
        """The rows after one pass through the transform. Statistics, fingerprints and validation use these."""
        self.source, self.columns = original.source, self.table.columns
        self.keys, self.on_request = self.table.keys, self.table.on_request

    def __len__(self) -> int:
        return len(self.table)

    def gather(self, index: Tensor, keys: Iterable[Key]) -> Batch:
        rows, gathered = self._read(index.flatten()), self.table.gather(index, keys)
        return {key: _like(rows[key], old) if key in rows else old for key, old in gathered.items()}

    def shifted(self, index: Tensor, offsets: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        return self.table.shifted(index, offsets)

    def _read(self, rows: Tensor) -> Batch:
        try:
            with torch.no_grad():
                batch = self.read(rows)
        except (RuntimeError, ValueError, KeyError, NotImplementedError) as error:
            cause = str(error).partition(" in tensordict ")[0].strip('"')
            hint = '. Rewards stand under "next", so give it in_keys=[("next", "reward")]' * ("'reward' not" in cause)
            raise RlpipeError(f"the buffer's transform failed on a batch of rows: {cause}{hint}") from error
        if any(len(value) != len(rows) for value in batch.values()):
            raise RlpipeError("the buffer's transform must keep the number of rows")
        return batch

    def _transformed_once(self, original: Table) -> Table:
        parts: dict[Key, list[Tensor]] = {}
        for rows in torch.arange(len(original)).split(2**8 if original.cameras else 2**16):
            for key, value in self._read(rows).items():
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
        )


def _like(value: Tensor, example: Tensor) -> Tensor:
    return value.to(example.dtype).reshape(example.shape).contiguous()
