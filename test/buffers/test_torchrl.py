"""TorchRL's TensorDicts, buffers, samplers and transforms, with rlpipe's loading and training."""

import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torchrl.data import (
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictReplayBuffer,
)
from torchrl.data.replay_buffers import Sampler
from torchrl.envs import ObservationNorm, RewardScaling, Transform

import rlpipe
from helpers import At, Crash, arrays, assert_identical, column, crash, fit, learned, where
from recordings import write_aloha
from rlpipe import DataError, RlpipeError

REWARD, NEXT = ("next", "reward"), ("next", "observation")
COUNTING = arrays(range(40), timeouts=range(4, 40, 5))  # eight episodes, with no final observations


def collected(states, *, terminated=(), truncated=(), **more):
    """Steps as a TorchRL collector gives them. A state's successor is the next whole number."""
    state = torch.tensor(states).float()[..., None]
    ended, cut = (torch.isin(state, torch.tensor(each)) for each in (terminated, truncated))
    after = {"observation": state + 1, "reward": -state, "terminated": ended, "truncated": cut, "done": ended | cut}
    return TensorDict(observation=state, action=state / 100, next=after, **more, batch_size=state.shape[:-1])


def stock(data, storage=None, **options):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(data.numel()) if storage is None else storage, **options)
    buffer.extend(data)
    return buffer


class Batches(rlpipe.Hook):
    def __init__(self):
        self.seen = []

    def before_forward(self, stage, batch):
        self.seen.append(batch.clone())


def batches(tmp_path, data, *overrides):
    fit(
        f"out={tmp_path / 'run'}",
        "train.steps=4",
        "train.batch_size=8",
        *overrides,
        data=data,
        hooks=[hook := Batches()],
    )
    return torch.stack(hook.seen)


class Noise(Transform):
    def forward(self, batch):
        return batch.set(REWARD, batch[REWARD] + torch.randn_like(batch[REWARD]))


class Only(Sampler):
    """Draws from some places of the storage, with PyTorch's global generator."""

    def __init__(self, *places):
        super().__init__()
        self.places = torch.tensor(places)

    def sample(self, storage, batch_size):
        return self.places[torch.randint(len(self.places), (batch_size,))], {}

    def state_dict(self):
        return {}

    load_state_dict = _empty = dumps = loads = lambda *_: None


@pytest.mark.parametrize("key", [{"end_key": ("next", "done")}, {"traj_key": "episode"}, {}])
@pytest.mark.parametrize("as_done", [True, False])
def test_slices_are_consecutive_rows_of_one_episode(key, as_done):
    rows = rlpipe.load(COUNTING, 300, as_done, sampler=SliceSampler(slice_len=3, **key)).sample()
    slices = rows["observation"].view(-1, 3)
    assert (slices.diff() == 1).all()
    assert set((slices[:, 0] % 5).tolist()) == {0, 1}  # each episode's fifth row has no TD target


def test_a_collectors_batch_is_split_by_environment_and_trajectory():
    ids = {"traj_ids": torch.tensor([[0, 0, 2], [1, 1, 1]])}
    rows = rlpipe.load(collected([[0, 1, 5], [10, 11, 12]], terminated=[1], collector=ids))[:]
    assert column(rows, "episode") == [0, 0, 1, 2, 2, 2]
    assert (where(rows, "terminal"), where(rows, "timeout")) == ([1], [2, 5])
    assert column(rows, *NEXT) == [1, 2, 6, 11, 12, 13]


def test_interleaved_trajectories_are_grouped_and_padding_is_dropped():
    mixed = collected([0, 10, 1, 11], collector={"traj_ids": torch.tensor([7, 3, 7, 3])})
    padded = collected([[0, 1, 0], [10, 11, 0]], mask=torch.tensor([[True, True, False]] * 2))
    for data in (mixed, padded):
        rows = rlpipe.load(data)[:]
        assert (column(rows, "observation"), column(rows, "episode")) == ([0, 1, 10, 11], [0, 0, 1, 1])


def test_a_lazy_stack_may_have_episodes_of_any_length():
    assert column(rlpipe.load(lazy_stack([collected([0, 1]), collected([2])]))[:], "episode") == [0, 0, 1]


def test_a_flat_tensordict_has_each_steps_outcome_at_its_root():
    nested = collected([[0, 1], [5, 6]], terminated=[1])
    flat = nested.exclude("next").update(nested["next"].clone().rename_key_("observation", "next_observation"))
    assert_identical(rlpipe.load(flat)[:].to_dict(), rlpipe.load(nested)[:].to_dict())


@pytest.mark.parametrize("batch_size", [[], [40]])
def test_a_tensordict_loads_as_a_dict_of_the_same_arrays(batch_size):
    named = dict(zip(("obs", "action", "rewards", "terminals", "timeouts"), COUNTING.values(), strict=True))
    assert_identical(rlpipe.load(TensorDict(named, batch_size))[:].to_dict(), rlpipe.load(named)[:].to_dict())


def test_a_transform_that_sets_terminated_stops_bootstrapping(tmp_path):
    buffer = rlpipe.load(COUNTING).append_transform(lambda rows: rows.set(("next", "terminated"), rows[REWARD] > 9))
    seen = batches(tmp_path, buffer)
    assert_identical(seen["next", "terminal"], seen[REWARD] > 9)


def test_a_done_that_is_not_terminated_is_a_timeout_and_one_hot_actions_are_choices():
    data = collected([0, 1, 2, 3], terminated=[3], truncated=[1]).exclude(("next", "truncated"))
    data["action"] = torch.eye(3, dtype=torch.int64)[[2, 0, 1, 1]]
    rows = rlpipe.load(data)[:]
    assert (where(rows, "timeout"), where(rows, "terminal"), column(rows, "action")) == ([1], [3], [2, 0, 1, 1])


def test_pixels_become_a_camera_and_other_entries_infos():
    data = collected([0, 1], weight=torch.tensor([0.5, 2]))
    frames = torch.randint(256, (3, 3, 4, 6), dtype=torch.uint8)
    data["pixels"], data["next", "pixels"] = frames[:2] / 255, frames[1:] / 255
    rows = rlpipe.load(data)[:]
    assert_identical(rows["next", "observation", "images", "pixels"], frames[1:])
    assert (column(rows, "observation", "state"), column(rows, "info", "weight")) == ([0, 1], [0.5, 2])


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_a_buffer_that_has_gone_round_is_read_from_its_oldest_row(storage):
    buffer = stock(collected([0, 1, 2]), storage(4))
    buffer.extend(collected([3, 4, 5]))
    rows = rlpipe.load(buffer)[:]
    assert (column(rows, "observation"), column(rows, "episode")) == ([2, 3, 4, 5], [0] * 4)


def test_rlpipes_own_rows_load_as_they_were():
    maze = rlpipe.Recording(source="maze", **arrays(range(4), terminals=[1]), terminal_resets=False)
    rows = rlpipe.load([maze, arrays([7, 8], successors=[8, 9])])[:]
    assert_identical(rlpipe.load(rows)[:].to_dict(), rows.to_dict())


def test_a_tensordict_without_observations_names_its_keys():
    with pytest.raises(DataError, match=r"no 'observation'.*action"):
        rlpipe.load(TensorDict(action=torch.zeros(3, 1), batch_size=[3]))


def test_a_stock_buffer_trains_as_its_rows_do(tmp_path):
    data = collected(list(range(20)), terminated=[9])
    for name, given in (("rows", data), ("buffer", stock(data)), ("ours", rlpipe.load(data))):
        fit(f"out={tmp_path / name}", "train.steps=3", data=given)
        assert_identical(learned(tmp_path / name), learned(tmp_path / "rows"))


def test_training_draws_with_the_buffers_sampler(tmp_path):
    slices = batches(tmp_path / "a", rlpipe.load(COUNTING, sampler=SliceSampler(slice_len=4, traj_key="episode")))
    assert (slices["observation"].view(-1, 4) % 5 == torch.arange(4)).all()
    wrapped = stock(collected([0, 1, 2]), LazyTensorStorage(4), sampler=Only(0, 3))
    wrapped.extend(collected([3, 4, 5]))
    assert set(column(batches(tmp_path / "b", wrapped), "observation")) == {4, 3}


def test_a_storage_of_two_axes_keeps_each_environments_steps_together(tmp_path):
    data = collected([[0, 1, 2, 3], [10, 11, 12, 13]], truncated=[3, 13])
    buffer = stock(data, LazyTensorStorage(8, ndim=2), sampler=SliceSampler(slice_len=4, end_key=("next", "done")))
    slices = batches(tmp_path, buffer)["observation"].view(-1, 4)
    assert set(map(tuple, slices.tolist())) == {(0, 1, 2, 3), (10, 11, 12, 13)}


def test_an_epoch_without_replacement_has_every_training_row_once(tmp_path):
    buffer = rlpipe.load(COUNTING, sampler=SamplerWithoutReplacement())
    drawn = column(batches(tmp_path, buffer, "data.holdout=0.125"), "observation")[:28]
    assert len(set(drawn)) == 28
    assert len({row // 5 for row in drawn}) == 7


def test_a_prioritised_buffer_gets_priorities_and_keeps_its_zeros(tmp_path):
    buffer = stock(collected(list(range(8))), sampler=PrioritizedSampler(8, 1, 1, eps=0))
    buffer.update_priority(torch.arange(8), torch.tensor([0.0] * 6 + [1, 1]) + 1e-12)
    seen = batches(tmp_path, buffer)
    assert set(column(seen, "observation")) == {6, 7}
    assert len(seen["priority_weight"][0].unique()) == 1 < len(seen["priority_weight"][-1].unique())


def test_a_sampler_that_cannot_fill_a_batch_says_so(tmp_path):
    with pytest.raises(RlpipeError, match=r"SliceSampler cannot draw train\.batch_size=8"):
        batches(tmp_path, rlpipe.load(COUNTING, sampler=SliceSampler(slice_len=3, traj_key="episode")))


@pytest.mark.parametrize("make", [rlpipe.load, stock])
def test_batches_and_the_normaliser_have_the_transformed_rows(tmp_path, make):
    buffer = make(collected(list(range(10))), transform=ObservationNorm(100.0, 1.0, in_keys=["observation", NEXT]))
    buffer.append_transform(RewardScaling(0.0, 10.0, in_keys=[REWARD]))
    seen = batches(tmp_path, buffer)
    assert_identical(seen[REWARD], -10 * (seen["observation"] - 100))
    assert rlpipe.load_policy(tmp_path / "run").normalize(torch.tensor([104.5])) == 0


@pytest.mark.heavy
@pytest.mark.parametrize(
    "sampler", [SamplerWithoutReplacement, lambda: Only(1, 2, 3), lambda: PrioritizedSampler(40, 1, 1)]
)
def test_a_run_with_a_sampler_and_a_random_transform_resumes_exactly(tmp_path, sampler):
    def data():
        return rlpipe.load(COUNTING, sampler=sampler(), transform=Noise())

    options = ("train.steps=8", "train.batch_size=6", "checkpoint.every=3")
    fit(f"out={tmp_path / 'whole'}", *options, data=data())
    with pytest.raises(Crash):
        fit(f"out={tmp_path / 'broken'}", *options, data=data(), hooks=[At(5, crash)])
    rlpipe.fit(f"resume={tmp_path / 'broken'}", data=data())
    assert_identical(learned(tmp_path / "broken"), learned(tmp_path / "whole"))


@pytest.mark.heavy
def test_each_seed_draws_as_it_would_alone(tmp_path):
    for name, seeds in (("group", "seeds=[0,1]"), ("alone", "seed=1")):
        data = rlpipe.load(COUNTING, sampler=SamplerWithoutReplacement(), transform=Noise())
        fit(f"out={tmp_path / name}", seeds, "algo=td3_bc", "train.steps=3", data=data)
    torch.testing.assert_close(learned(tmp_path / "group/seed-1"), learned(tmp_path / "alone"), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("windows", [None, {"action": [0, 1]}])
def test_a_camera_buffer_travels_to_another_process_without_its_frames(tmp_path, windows):
    buffer = rlpipe.load(write_aloha(tmp_path), windows=windows)
    before, sent = buffer[:], ForkingPickler.dumps(buffer.storage)
    assert_identical(pickle.loads(sent)[:].to_dict(), before.to_dict())
    assert_identical(buffer[:].to_dict(), before.to_dict())
    assert np.asarray(next(iter(before["observation", "images"].values()))).tobytes() not in bytes(sent)
