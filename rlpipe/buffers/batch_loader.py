"""Make the batch of each update from one or more samplers, and bring it to the device."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from rlpipe import schema
from rlpipe.buffers.samplers import CPU, Sampler, seeded_torch
from rlpipe.buffers.storage import Batch

BatchTransform = Callable[[Batch, np.random.Generator], Batch]
"""Changes a batch on the device, and keeps its shapes. It takes all its random numbers from the generator."""

_AHEAD = 2
# Small batches are gathered in blocks, since each gathering has a fixed cost.
_BLOCK_UPDATES, _BLOCK_BYTES = 32, 2**21


class BatchLoader:
    """Gives the batch of an update by its number. Each has `sizes[sampler]` rows from each sampler.

    Its random numbers follow from the seed and that number, so a resumed run gets the same batches. Each transform
    has a random stream of its own, so adding one changes no drawn row.

    Args:
        rank: This process gets every `world_size`-th row of the draw, from this one on.
    """

    def __init__(
        self,
        sizes: Mapping[Sampler, int],
        *,
        seed: int,
        transforms: Sequence[BatchTransform] = (),
        device: torch.device = CPU,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.sizes = {sampler: size for sampler, size in sizes.items() if size}
        self.size = sum(sizes.values())
        self.seed = seed
        self.transforms = transforms
        self.device = device
        self.rank, self.world_size, self.share = rank, world_size, slice(rank, None, world_size)
        # Only frames, or a copy to another device, take long enough to repay a thread.
        prefetch = all(
            sampler.device == CPU and (device != CPU or sampler.windows.reads(schema.IMAGES)) and sampler.stateless
            for sampler in self.sizes
        )
        self.uses_torch_rng = any(sampler.uses_torch_rng for sampler in self.sizes)
        self.reader = ThreadPoolExecutor(1) if prefetch and not self.uses_torch_rng else None
        self.pending: dict[int, Future[list[Batch]]] = {}
        self.ready: dict[int, Batch] = {}

    def __getitem__(self, update: int) -> Batch:
        if self._span == 1:
            self.ready = {update: self._fetch(update)}
        elif update not in self.ready:
            first = update - update % self._span
            block = self._fetch(first)
            batches = zip(*(values.chunk(self._span) for values in block.values()), strict=True)
            self.ready = {first + place: dict(zip(block, batch, strict=True)) for place, batch in enumerate(batches)}
        batch = self.ready.pop(update)
        for stream, transform in enumerate(self.transforms, start=1):
            batch = transform(batch, np.random.default_rng((self.seed, update, stream, self.rank)))
        return batch

    def example(self) -> Batch:
        """Return a batch to compile for, also while a storage is still empty."""
        with seeded_torch(0):
            return self._joined([sampler.example(size // self.world_size) for sampler, size in self.sizes.items()])

    def set_share(self, sampler: Sampler, share: float) -> None:
        """Divide later batches anew between two samplers. Each keeps at least one row."""
        if len(self.sizes) == 2:
            rows = min(max(round(share * self.size), 1), self.size - 1)
            self.sizes = {each: rows if each is sampler else self.size - rows for each in self.sizes}

    def update_priorities(self, priorities: Tensor) -> None:
        """Take in the priorities of the last batch's rows."""
        for sampler, share in zip(self.sizes, priorities.cpu().split(list(self.sizes.values())), strict=True):
            sampler.update_priorities(share)

    def close(self) -> None:
        if self.reader:
            self.reader.shutdown(cancel_futures=True)

    @cached_property
    def _span(self) -> int:
        """The number of updates in a block."""
        sampler, *others = self.sizes
        if others or not sampler.uniform or self.uses_torch_rng:
            return 1
        row_bytes = sum(values.nbytes for values in sampler.example(1).values())
        return max(1, min(_BLOCK_UPDATES, _BLOCK_BYTES // (row_bytes * self.size)))

    def _fetch(self, first: int) -> Batch:
        if self.reader is None:
            return self._joined(self._block(first))
        self.pending = {
            number: self.pending.get(number) or self.reader.submit(self._prefetch, number)
            for number in range(first, first + (1 + _AHEAD) * self._span, self._span)
        }
        return self._joined(self.pending.pop(first).result())

    def _block(self, first: int) -> list[Batch]:
        """Return each sampler's rows for the block of updates that starts with `first`."""
        rngs = [np.random.default_rng((self.seed, update)) for update in range(first, first + self._span)]
        if len(rngs) == 1:
            with seeded_torch(self.seed, first) if self.uses_torch_rng else nullcontext():
                return [sampler.draw(size, rngs[0], first, self.share) for sampler, size in self.sizes.items()]
        return [sampler.draw_block(self.size, rngs, self.share) for sampler in self.sizes]

    def _prefetch(self, first: int) -> list[Batch]:
        if self.device.type != "cuda":
            return self._block(first)
        with torch.cuda.device(self.device):  # a new thread would wake the first GPU
            return [{key: values.pin_memory() for key, values in part.items()} for part in self._block(first)]

    def _joined(self, parts: Sequence[Batch]) -> Batch:
        batch = {}
        for key in parts[0]:
            moved = [part[key].to(self.device, non_blocking=self.device.type == "cuda") for part in parts]
            # `cat` also aligns NumPy's floats as PyTorch does. BLAS may round by alignment, and resuming is exact.
            copied = len(moved) > 1 or (moved[0].is_cpu and moved[0].is_floating_point())
            batch[key] = torch.cat(moved) if copied else moved[0]
        return batch
