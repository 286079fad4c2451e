"""The trees that stand in for TorchRL's, against plain sums and against TorchRL's own where those load."""

import numpy as np
import pytest
import torch
from torchrl.data.replay_buffers.samplers import prioritized

from helpers import assert_identical, learned
from rlpipe.buffers.segment_trees import MinTree, SumTree
from rlpipe.torch_private import supply_segment_trees


@pytest.mark.parametrize("size", [1, 2, 7, 8, 100])
def test_a_tree_gives_the_sums_minima_and_places_of_a_plain_array(size):
    rng = np.random.default_rng(size)
    sums, minima, values = SumTree(size, "float32"), MinTree(size, "float32"), np.zeros(size)
    for index in [np.arange(size), *rng.integers(size, size=(20, 5))]:
        values[index] = new = rng.integers(1, 9, len(index))
        sums[torch.from_numpy(index)] = minima[index] = torch.from_numpy(new).float()
        start, stop = np.sort(rng.choice(size + 1, 2, replace=False))
        assert sums.query(start, stop) == values[start:stop].sum()
        assert minima.query(start, stop) == values[start:stop].min()
        masses = np.arange(0, values.sum() + 1, 0.5)
        assert sums.scan_lower_bound(masses).tolist() == values.cumsum().searchsorted(masses).tolist()


@pytest.mark.heavy
def test_prioritised_replay_learns_the_same_weights_without_torchrls_extension(train, monkeypatch):
    options = ("algo=dqn", "replay.prioritized=true", "env.id=PointDiscrete-v0", "online.steps=20", "eval.episodes=0")
    usual = train(*options, name="usual")
    for name in ("SumSegmentTreeFp32", "SumSegmentTreeFp64", "MinSegmentTreeFp32", "MinSegmentTreeFp64"):
        monkeypatch.setattr(prioritized, name, None)
    supply_segment_trees(SumTree, MinTree)
    assert_identical(learned(train(*options)), learned(usual))
