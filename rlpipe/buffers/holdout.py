"""Choose what is never trained on."""

import hashlib
from collections.abc import Collection, Iterator

import numpy as np
import torch
from torch import Tensor

from rlpipe import schema
from rlpipe.buffers.table import Table

ALL_COPIES = "%s: every episode is held out or a copy of one that is, so validation says nothing about new data"


def shuffled(count: int) -> np.ndarray:
    """Return the same order whatever the seed. NumPy keeps this generator's stream in every release, for resuming."""
    return np.random.RandomState(0).permutation(count)


def held_out_count(count: int, share: float) -> int:
    """At least one, and never all."""
    return min(max(1, round(share * count)), count - 1) if share else 0


def digests(table: Table) -> Iterator[bytes]:
    """Yield a hash of each episode's states and actions."""
    keys = [schema.ACTION, *(key for key in table.final_observations if not schema.within(key, schema.IMAGES))]
    columns = [table.columns[key].contiguous().numpy() for key in keys]
    for start, end in zip(table.starts.tolist(), table.ends.tolist(), strict=True):
        yield hashlib.sha256(b"".join(column[start:end].data for column in columns)).digest()


def copies(table: Table, held_out: Collection[bytes]) -> Tensor:
    """Return the episodes that equal a held-out one. Some generators save one rollout under several instructions."""
    found = [number for number, digest in enumerate(digests(table)) if digest in held_out] if held_out else []
    return torch.tensor(found, dtype=torch.int64)
