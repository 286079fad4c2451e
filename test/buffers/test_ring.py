"""The online buffer against a plain list of all that was written, and prioritised draws."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlpipe import schema
from rlpipe.buffers.batch_loader import BatchLoader
from rlpipe.buffers.prioritized import PrioritizedSampler
from rlpipe.buffers.ring import Ring
from rlpipe.buffers.windows import Windows

FLAGS = (schema.DONE, schema.TIMEOUT, schema.TRUNCATED)


def filled(ends, capacity):
    """`ends[t][env]` ends that environment's episode. Also return every (episode, step) written, oldest first."""
    num_envs = len(ends[0])
    example = {"episode": np.array(0), "step": np.array(0)} | {flag: np.array([False]) for flag in FLAGS}
    ring, written = Ring(example, capacity=capacity, num_envs=num_envs), []
    episodes, steps = np.arange(num_envs), np.zeros(num_envs, int)
    for done in map(np.array, ends):
        ring.add({"episode": episodes, "step": steps} | dict.fromkeys(FLAGS, done))
        written += zip(episodes.tolist(), steps.tolist(), strict=True)
        episodes, steps = np.where(done, episodes + num_envs, episodes), np.where(done, 0, steps + 1)
    return ring, written


@given(
    ends=st.integers(1, 3).flatmap(
        lambda num_envs: st.lists(
            st.tuples(*[st.sampled_from([False, False, True])] * num_envs), min_size=1, max_size=20
        )
    ),
    capacity=st.integers(3, 17),
    offsets=st.lists(st.integers(-6, 6), min_size=1, max_size=4),
)
def test_a_window_holds_its_episodes_surviving_steps_and_nothing_else(ends, capacity, offsets):
    ring, written = filled(ends, capacity)
    kept, index = written[-capacity:], torch.arange(len(ring))
    rows = Windows(ring, ["episode", "step"], {}).items_at(index)
    windows = Windows(ring, ["episode", "step"], {"episode": offsets, "step": offsets}).items_at(index)
    assert sorted(zip(rows["episode"].tolist(), rows["step"].tolist(), strict=True)) == sorted(kept)
    for row, (episode, step) in enumerate(zip(rows["episode"].tolist(), rows["step"].tolist(), strict=True)):
        steps = [other_step for other, other_step in kept if other == episode]
        assert windows["episode"][row].tolist() == [episode] * len(offsets)
        assert windows["step"][row].tolist() == [min(max(step + by, steps[0]), steps[-1]) for by in offsets]
        assert windows["mask", "step"][row].tolist() == [step + by in steps for by in offsets]


def test_restoring_closes_the_episodes_under_way_as_timeouts():
    ring, _ = filled([(False, False)] * 3, capacity=5)
    restored, _ = filled([(True, True)], capacity=5)
    restored.load_state_dict(ring.state_dict())
    for flag in FLAGS:
        assert restored.arrays[flag][:, 0].tolist() == (ring.arrays["step"] == 2).tolist()


def prioritized(values):
    """Row i holds step i."""
    sampler = PrioritizedSampler(
        Windows(filled([(False,)] * 8, 8)[0], ["step"], {}), None, alpha=0.5, betas=(0.4, 1), steps=10
    )
    sampler.add(np.arange(len(values)))
    return with_priorities(sampler, range(len(values)), values)


def with_priorities(sampler, rows, values):
    sampler.drawn = torch.tensor(rows)
    sampler.update_priorities(torch.tensor(values))
    return sampler


def test_draws_and_weights_by_hand():
    rows, weights = prioritized([1.0, 4.0, 25.0]).draw(20_000, np.random.default_rng(0), update=5).values()
    assert (rows.bincount() / 20_000).tolist() == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.01)
    assert weights.tolist() == pytest.approx((torch.tensor([1.0, 2, 5]) ** -0.7)[rows].tolist(), rel=1e-4)


def test_a_new_row_gets_the_highest_priority_in_its_own_slot_and_overflows_are_ignored():
    sampler = with_priorities(prioritized([1.0, 9.0, 4.0]), [1, 2], [2.0, torch.inf])
    sampler.add(np.array([3]))
    assert sampler.values[:5].tolist() == [1, 2, 4, 9, 0]


def test_a_prioritised_sampler_may_give_a_batch_a_single_row():
    batch = BatchLoader({prioritized([0.5] * 8): 1, prioritized([0.5] * 8): 2}, seed=0)[0]
    assert batch["priority_weight"].tolist() == [1, 1, 1]
    assert batch["step"].shape == (3,)


def test_each_sampler_of_a_mixed_batch_gets_its_own_rows_priorities():
    samplers = [prioritized([0.5] * 8) for _ in range(2)]
    batches = BatchLoader({samplers[0]: 60, samplers[1]: 90}, seed=0)
    batches.update_priorities(batches[0]["step"] + torch.tensor([100.0] * 60 + [200.0] * 90))
    assert [each.values.tolist() for each in samplers] == [list(range(100, 108)), list(range(200, 208))]


def test_priorities_that_arrive_one_by_one_are_restored_to_the_last_bit():
    windows = Windows(filled([(False,)] * 256, 256)[0], ["step"], {})
    first, resumed = (PrioritizedSampler(windows, torch.arange(256), alpha=0.6, betas=(1, 1), steps=1) for _ in "ab")
    for row, value in enumerate(torch.rand(256).tolist()):
        with_priorities(first, [row], [value])
    resumed.load_state_dict(first.state_dict())
    drawn = [each.draw(5000, np.random.default_rng(0), 0)["priority_weight"] for each in (first, resumed)]
    assert torch.equal(*drawn)
