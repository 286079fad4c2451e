"""However a batch is fetched, it holds the rows that its seed and its update's number stand for."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchrl.data import TensorDictReplayBuffer

import rlpipe
from helpers import arrays, assert_identical
from recordings import write_aloha
from rlpipe.buffers.batch_loader import BatchLoader
from rlpipe.buffers.device_storage import DeviceStorage, fits
from rlpipe.buffers.samplers import Sampler
from rlpipe.buffers.windows import Windows

LENGTHS = st.lists(st.integers(1, 6), min_size=1, max_size=5)


def counting(lengths):
    """Each state is its row's number, and each episode ends on a state that no row has."""
    states, ends = np.arange(sum(lengths)), np.cumsum(lengths) - 1
    return arrays(states, timeouts=ends, successors=np.where(np.isin(states, ends), -states - 1, states + 1))


def windows_of(lengths, offsets=(-1, 0, 2)):
    table = rlpipe.load(counting(lengths)).storage
    return Windows(table, [*table.keys, *table.on_request], {"next": offsets, "action": [0, 1]})


@pytest.mark.heavy
@given(st.integers(0, 99), st.lists(st.integers(0, 200), max_size=6), st.sampled_from([1, 2, 3]))
def test_each_rank_gets_its_share_of_the_updates_draw_in_any_order(seed, updates, ranks):
    sampler = Sampler(windows_of([40, 10]), torch.arange(50))
    for rank in range(ranks):
        batches = BatchLoader({sampler: 6}, seed=seed, rank=rank, world_size=ranks)
        for update in updates:
            drawn = np.random.default_rng((seed, update)).integers(50, size=6)
            assert batches[update]["observation"].flatten().tolist() == drawn[rank::ranks].tolist()


@given(LENGTHS, st.lists(st.integers(-8, 8), min_size=1, max_size=4))
def test_a_device_storage_gives_what_the_table_gives(lengths, offsets):
    windows, rows = windows_of(lengths, offsets), torch.arange(sum(lengths))
    copy = windows.over(DeviceStorage(windows.storage, windows.keys, torch.device("cpu")))
    assert_identical(copy.items_at(rows), windows.items_at(rows))


def test_a_device_storage_never_reads_a_value_on_the_host():
    windows, nowhere = windows_of([4, 3]), torch.device("meta")
    sampler = Sampler(
        windows.over(DeviceStorage(windows.storage, windows.keys, nowhere)), torch.arange(7, device=nowhere)
    )
    batch = BatchLoader({sampler: 5}, seed=0, device=nowhere)[3]
    assert {(values.device, len(values)) for values in batch.values()} == {(nowhere, 5)}


@pytest.mark.parametrize("on_device", [True, False])
def test_the_device_gets_the_batches_of_the_host(tmp_path, device, on_device):
    table = rlpipe.load(write_aloha(tmp_path)).storage
    windows, rows = Windows(table, table.keys, {"observation": [-1, 0]}), torch.arange(len(table))
    host = Sampler(windows, rows)
    sampler = (
        Sampler(windows.over(DeviceStorage(table, table.keys, torch.device(device))), rows.to(device))
        if on_device
        else host
    )
    batches = BatchLoader({sampler: 4}, seed=0, device=torch.device(device))
    for update in range(70):
        expected = host.draw(4, np.random.default_rng((0, update)), update)
        assert_identical(batches[update], {key: values.to(device) for key, values in expected.items()})


@pytest.mark.parametrize(("free", "room"), [(3 * 92, True), (3 * 92 - 3, False)])
def test_a_table_may_take_a_third_of_the_free_memory(monkeypatch, free, room):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, 10**9))
    table = rlpipe.load(counting([4, 3])).storage  # 7 episode numbers of 8 bytes, and 7 + 2 states of 4
    assert fits(table, ["observation", ("next", "observation")], torch.device("cuda")) is room


@pytest.mark.parametrize("windows", [None, {"observation": [-1, 0], "next": [0, 1]}])
def test_the_quick_sample_is_torchrls(windows):
    def drawn(sample):
        data = arrays(range(30), timeouts=[9, 19], terminals=[29])
        buffer = rlpipe.load(data, 64, windows=windows)
        torch.manual_seed(1)
        return sample(buffer)

    quick, general = drawn(lambda buffer: buffer.sample()), drawn(TensorDictReplayBuffer.sample)
    assert_identical(quick.to_dict(), general.to_dict())
    assert (quick.batch_size, quick["next"].batch_size, quick.device) == (general.batch_size, (64,), general.device)
