"""Training batches as a pure function of the seed and the update's number."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rlpipe import schema
from rlpipe.buffers.table import Table
from rlpipe.errors import DataError
from rlpipe.schema import Key


class Batches:
    """Uniform batches of `keys`. They depend on no RNG state, so a resumed run draws the same ones."""

    def __init__(self, table: Table, keys: Sequence[Key], *, size: int, seed: int) -> None:
        if missing := [key for key in keys if key not in table.keys]:
            raise DataError(
                f"{table.source}: the algorithm needs {', '.join(map(repr, missing))}, which the data lacks"
            )
        self.table = table
        self.keys = keys
        self.size = size
        self.seed = seed
        self.rows = table.td_rows() if schema.NEXT_OBSERVATION in keys else torch.arange(len(table))
        if not len(self.rows):
            raise DataError(f"{table.source}: no row is terminal or has a successor, so none has a TD target")

    def __getitem__(self, update: int) -> dict[Key, Tensor]:
        positions = np.random.default_rng((self.seed, update)).integers(len(self.rows), size=self.size)
        return self.table.gather(self.rows.index_select(0, torch.from_numpy(positions)), self.keys)
