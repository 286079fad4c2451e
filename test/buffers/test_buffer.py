import copy
import itertools

import numpy as np
import pytest
import torch
from torchrl.data import (
    LazyTensorStorage,
    PrioritizedSampler,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictReplayBuffer,
)
from torchrl.envs import RewardScaling

import rlpipe
from helpers import arrays, column

# Row 2 is a timeout without a successor, so it has no TD target. Row 5 is a terminal.
DATA = arrays([0, 1, 2, 100, 101, 102], timeouts=[2], terminals=[5])
TD_ROWS = [0, 1, 3, 4, 5]


def test_samples_leave_out_rows_without_a_td_target_unless_asked():
    buffer = rlpipe.load(DATA)
    assert isinstance(buffer, TensorDictReplayBuffer)
    assert len(buffer) == 6
    sample = buffer.sample()
    assert sample.shape == (256,)
    assert set(column(sample, "index")) == set(TD_ROWS)
    assert (buffer[sample["index"]] == sample.exclude("index")).all()
    assert set(column(rlpipe.load(DATA, all_rows=True).sample(), "index")) == set(range(6))


def test_data_without_any_td_target_says_so():
    with pytest.raises(rlpipe.DataError, match="all_rows=True"):
        rlpipe.load(arrays([0, 1], timeouts=[0, 1])).sample()


@pytest.mark.parametrize("prefetch", [None, 2])
def test_an_epoch_without_replacement_visits_each_td_row_once(prefetch):
    buffer = rlpipe.load(DATA, batch_size=2, sampler=SamplerWithoutReplacement(), prefetch=prefetch)
    assert sorted(row for batch in buffer for row in column(batch, "index")) == TD_ROWS


def test_iterating_goes_on_with_the_default_sampler():
    batches = list(itertools.islice(rlpipe.load(DATA, batch_size=4, pin_memory=True), 5))
    assert [len(batch) for batch in batches] == [4] * 5


def test_priorities_are_set_by_row_number():
    buffer = rlpipe.load(DATA, sampler=PrioritizedSampler(6, alpha=1, beta=1))
    assert set(column(buffer.sample(), "index")) == set(TD_ROWS)
    buffer.update_priority(torch.arange(6), torch.tensor([1e-9, 1e-9, 1e3, 1e-9, 1.0, 1e-9]))
    sample = buffer.sample()
    assert set(column(sample, "observation")) == {101}
    buffer.update_priority(0, 1.0)
    buffer.update_tensordict_priority(sample.set("td_error", torch.full((256,), 1e-9)))
    assert set(column(buffer.sample(), "observation")) == {0}


def test_slices_stay_inside_episodes():
    sample = rlpipe.load(DATA, batch_size=64, sampler=SliceSampler(slice_len=2, traj_key="episode")).sample()
    assert set(map(tuple, sample["observation"].reshape(-1, 2).tolist())) == {(0, 1), (100, 101), (101, 102)}


def test_a_transform_changes_samples_and_not_the_table():
    buffer = rlpipe.load(DATA, transform=RewardScaling(0, 10, in_keys=[("next", "reward")]))
    for _ in range(2):
        assert column(buffer[:], "next", "reward") == [10, 20, 30, 40, 50, 60]
        assert set(column(buffer.sample(), "next", "reward")) == {10, 20, 40, 50, 60}


@pytest.mark.parametrize(
    ("index", "states"),
    [(3, 100), (-1, 102), (slice(1, 5, 2), [1, 100]), ([5, 0], [102, 0]), (torch.arange(6) > 3, [101, 102]),
     (np.array([[0, 1], [4, 5]]), [[0, 1], [101, 102]]), (slice(0, 0), [])],
)  # fmt: skip
def test_indexing_returns_copies(index, states):
    buffer = rlpipe.load(DATA)
    before = buffer[:].clone()
    rows = buffer[index]
    assert rows["observation"][..., 0].tolist() == states
    rows.zero_()
    assert (buffer[:] == before).all()


def test_the_buffer_does_not_share_the_callers_arrays():
    data = copy.deepcopy(DATA)
    buffer = rlpipe.load(data)
    data["observations"][:] = -1
    assert column(buffer[:2], "observation") == [0, 1]


def test_the_buffer_is_read_only():
    buffer = rlpipe.load(DATA)
    for write in (buffer.extend, lambda rows: buffer.add(rows[0]), lambda rows: buffer.__setitem__(0, rows[0])):
        with pytest.raises(RuntimeError, match=r"read-only|allow writing"):
            write(buffer[:2])
    with pytest.raises(IndexError):
        buffer[6]


def test_a_dump_holds_whole_rows(tmp_path):
    buffer = rlpipe.load(DATA)
    buffer.storage.dumps(tmp_path)
    storage = LazyTensorStorage(6)
    storage.loads(tmp_path)
    assert (storage[:] == buffer[:]).all()


def test_specs_describe_every_key_of_a_row():
    buffer = rlpipe.load(DATA | {"infos/qpos": np.zeros((6, 3))})
    assert set(buffer.specs.keys(True, True)) == set(buffer[0].keys(True, True))
    assert all(buffer.specs.is_in(buffer[row]) for row in range(6))
    assert (buffer.specs["action"].low.item(), buffer.specs["action"].high.item()) == (-5, 0)
    assert rlpipe.load(DATA | {"actions": np.array([0, 1, 2, 0, 1, 2])}).specs["action"].n == 3
