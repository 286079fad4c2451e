"""Flags, ids and successors on inputs small enough to work out by hand."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rlpipe
from helpers import arrays, column, where, write

TWO_EPISODES = [0, 1, 2, 100, 101, 102]


def test_no_successor_comes_from_the_next_episode_and_no_row_is_lost():
    rows = rlpipe.load(arrays(TWO_EPISODES, timeouts=[2], terminals=[5]))[:]
    assert column(rows, "observation") == TWO_EPISODES
    assert column(rows, "next", "observation") == [1, 2, 0, 101, 102, 0]
    assert where(rows, "known") == [0, 1, 3, 4]
    assert column(rows, "episode") == [0, 0, 0, 1, 1, 1]
    assert column(rows, "step") == [0, 1, 2, 0, 1, 2]
    assert column(rows, "next", "reward") == [1, 2, 3, 4, 5, 6]
    assert where(rows, "terminal") == where(rows, "terminated") == [5]
    assert where(rows, "timeout") == where(rows, "truncated") == [2]
    assert where(rows, "done") == [2, 5]


def test_keys_shapes_and_dtypes():
    rows = rlpipe.load(arrays(TWO_EPISODES))[:]
    flags = ("known", "terminal", "timeout", "done", "terminated", "truncated")
    assert {key: (tuple(value.shape), value.dtype) for key, value in rows.items(True, True)} == {
        **dict.fromkeys(
            ["observation", "action", ("next", "observation"), ("next", "reward")], ((6, 1), torch.float32)
        ),
        **dict.fromkeys(["episode", "step"], ((6,), torch.int64)),
        **{("next", flag): ((6, 1), torch.bool) for flag in flags},
    }


def test_done_can_mean_terminal_alone():
    rows = rlpipe.load(arrays(TWO_EPISODES, timeouts=[2], terminals=[5]), use_timeout_as_done=False)[:]
    assert where(rows, "done") == [5]
    assert where(rows, "timeout") == [2]
    assert column(rows, "episode") == [0, 0, 0, 1, 1, 1]


def test_recorded_successors_are_kept_at_both_kinds_of_end():
    successors = [1, 2, 3, 101, 102, 103]
    rows = rlpipe.load(arrays(TWO_EPISODES, timeouts=[2], terminals=[5], successors=successors))[:]
    assert column(rows, "next", "observation") == successors
    assert rows["next", "known"].all()


def test_an_unflagged_jump_and_an_unflagged_tail_are_timeouts():
    rows = rlpipe.load(arrays(TWO_EPISODES, successors=[1, 2, 3, 101, 102, 103]))[:]
    assert where(rows, "timeout") == [2, 5]
    assert column(rows, "episode") == [0, 0, 0, 1, 1, 1]


def test_jumps_are_found_across_blocks():
    successors = np.arange(1, 20_001)
    successors[[8191, 8192, 16_383]] = -1
    assert where(rlpipe.load(arrays(range(20_000), successors=successors))[:], "timeout") == [
        8191,
        8192,
        16_383,
        19_999,
    ]


def test_timeouts_alone_split_episodes():
    assert rlpipe.load(arrays(range(6), timeouts=[1, 3, 5])).storage.returns().tolist() == [3, 7, 11]


@pytest.mark.parametrize("told_by", ["goal", "task", "file name"])
def test_the_ant_walks_on_after_a_terminal(told_by, tmp_path, monkeypatch):
    source = arrays(range(5), terminals=[2, 3, 4])
    if told_by == "goal":
        source["infos/goal"] = np.zeros((5, 2))
    else:
        monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path))
        path = write(tmp_path / "Ant_maze_u-maze_noisy_multistart_False_multigoal_False_sparse_fixed.hdf5", source)
        source = "antmaze-umaze-v2" if told_by == "task" else path
    rows = rlpipe.load(source)[:]
    assert column(rows, "episode") == [0] * 5
    assert where(rows, "terminal") == [2, 3, 4]
    assert where(rows, "timeout") == []
    assert column(rows, "next", "observation") == [1, 2, 3, 4, 0]


def test_a_time_limit_stands_in_for_missing_timeouts_and_restarts_at_terminals():
    rows = rlpipe.load(arrays(range(12), terminals=[4, 7], timeouts=None), time_limit=3)[:]
    assert column(rows, "step") == [0, 1, 2, 0, 1, 0, 1, 2, 0, 1, 2, 0]
    assert where(rows, "timeout") == [2, 10, 11]


def test_the_task_gives_the_time_limit(tmp_path):
    path = write(tmp_path / "halfcheetah_medium.hdf5", arrays(range(2500), timeouts=None))
    assert where(rlpipe.load(path)[:], "timeout") == [999, 1999, 2499]


def test_stored_timeouts_win_over_a_time_limit():
    assert where(rlpipe.load(arrays(range(8), timeouts=[5]), time_limit=3)[:], "timeout") == [5, 7]


def test_data_that_cannot_show_its_time_limit_gets_a_warning(caplog):
    rlpipe.load(arrays(range(6), timeouts=None))
    assert "time_limit" in caplog.text


def test_kitchen_demos_run_past_the_limit_and_keep_their_infos(tmp_path):
    data = arrays(range(500), terminals=[299, 499], timeouts=None)
    data |= {"terminals": data["terminals"].astype(np.float32), "infos": np.repeat([7, 8], [300, 200])}
    rows = rlpipe.load(write(tmp_path / "kitchen_microwave_kettle_light_slider-v0.hdf5", data))[:]
    assert where(rows, "done") == [299, 499]
    assert column(rows, "info") == [7] * 300 + [8] * 200


def test_a_recording_without_rewards_has_no_reward_key_and_samples_every_row():
    recording = rlpipe.Recording(source="demo", observations=np.arange(3.0), actions=np.zeros((3, 2)))
    sample = rlpipe.load(recording).sample()
    assert ("next", "reward") not in sample.keys(True)
    assert set(column(sample, "step")) == {0, 1, 2}


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.integers(1, 6), st.sampled_from(["terminal", "timeout", "both", "none"])), min_size=1, max_size=6
    ),
    st.booleans(),
)
def test_random_episodes_come_back_as_they_went_in(episodes, with_successors):
    expected, terminals, timeouts = [], [], []
    for number, (length, end) in enumerate(episodes):
        if end == "none" and not with_successors and number < len(episodes) - 1:
            end = "timeout"  # nothing else could show this end
        for step in range(length):
            state, last = 100 * number + step, step == length - 1
            known = with_successors or not last
            terminal, timeout = last and end in ("terminal", "both"), last and end != "terminal"
            expected.append((number, step, state, state + 1 if known else 0, known, terminal, timeout))
        terminals += [len(expected) - 1] * (end in ("terminal", "both"))
        timeouts += [len(expected) - 1] * (end in ("timeout", "both"))
    states = np.array([row[2] for row in expected])
    data = arrays(states, terminals=terminals, timeouts=timeouts, successors=states + 1 if with_successors else None)
    rows = rlpipe.load(data)[:]
    keys = [
        ("episode",),
        ("step",),
        ("observation",),
        *(("next", k) for k in ("observation", "known", "terminal", "timeout")),
    ]
    assert list(zip(*(column(rows, *key) for key in keys), strict=True)) == expected
