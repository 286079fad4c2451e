"""The sum tree and the min tree of prioritised replay, in NumPy, for where TorchRL's C++ extension does not load."""

from typing import Any

import numpy as np

from rlpipe.torch_private import supply_segment_trees


class SegmentTree:
    """A binary tree in one array, with the root at 1. Each node holds `combine` of its two children."""

    combine: np.ufunc
    neutral: float

    def __init__(self, size: int, dtype: str) -> None:
        self.size, self.depth = size, int(size).bit_length()
        self.first_leaf = 1 << self.depth
        self.nodes = np.full(2 * self.first_leaf, self.neutral, dtype)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> Any:
        return self.nodes[np.asarray(index) + self.first_leaf]

    def __setitem__(self, index: Any, values: Any) -> None:
        nodes = np.asarray(index).reshape(-1) + self.first_leaf
        self.nodes[nodes] = np.asarray(values).reshape(-1)
        left, right = self.nodes[::2], self.nodes[1::2]
        for _ in range(self.depth):
            nodes >>= 1
            self.nodes[nodes] = self.combine(left[nodes], right[nodes])

    def query(self, start: int, stop: int) -> float:
        """Combine the leaves from `start` up to `stop`."""
        if start <= 0 and stop >= self.size:
            return float(self.nodes[1])
        result, start, stop = self.nodes.dtype.type(self.neutral), start + self.first_leaf, stop + self.first_leaf
        while start < stop:
            if start % 2:
                result = self.combine(result, self.nodes[start])
            if stop % 2:
                result = self.combine(result, self.nodes[stop - 1])
            start, stop = (start + 1) // 2, stop // 2
        return float(result)


class MinTree(SegmentTree):
    combine, neutral = np.minimum, np.inf


class SumTree(SegmentTree):
    combine, neutral = np.add, 0.0

    def scan_lower_bound(self, masses: Any) -> np.ndarray:
        """Return for each mass the first leaf at which the running sum reaches it, or `size` if none does."""
        rest = np.asarray(masses).astype(self.nodes.dtype)
        beyond, nodes = rest > self.nodes[1], np.ones(rest.shape, np.int64)
        for _ in range(self.depth):
            nodes <<= 1
            left = self.nodes[nodes]
            goes_right = rest > left
            rest -= left * goes_right
            nodes += goes_right
        return np.where(beyond, self.size, nodes - self.first_leaf)


def stand_in_for_torchrls() -> None:
    supply_segment_trees(SumTree, MinTree)
