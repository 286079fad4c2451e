"""Hashes of a data set's infos, which its fingerprint leaves out, although some algorithms learn from them."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rlpipe import schema
from rlpipe.schema import Key


class InfoHashes:
    """Hashes every info apart, because shards are read once, before the objective says which infos it needs.

    Checkpoints store them, so the recipe is part of their format.
    """

    def __init__(self) -> None:
        self.hashes: dict[Key, Any] = defaultdict(hashlib.sha256)

    def add(self, columns: Mapping[Key, Any]) -> None:
        for key, column in columns.items():
            if schema.within(key, schema.INFO):
                self.hashes[key].update(np.ascontiguousarray(column).data)

    def of(self, keys: Iterable[Key]) -> dict[str, str]:
        return {schema.name_of(key): self.hashes[key].hexdigest() for key in keys if key in self.hashes}
