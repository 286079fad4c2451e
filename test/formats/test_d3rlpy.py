import numpy as np
import pytest

import rlpipe
from helpers import column, where, write


def dump(episodes=11):
    data = {"version": "2.1", "num_episodes": episodes, "columns": ["observations", "actions", "rewards", "terminated"]}
    for number in range(episodes):
        data |= {
            f"observations_{number}": 10.0 * number + np.arange(3)[:, None],
            f"actions_{number}": np.array([[0], [1], [2]]),
            f"rewards_{number}": np.array([[1.0], [2.0], [3.0]]),
            f"terminated_{number}": number == 1,
        }
    return data


def test_the_real_file_splits_on_episode_terminals_alone(real):
    rows = rlpipe.load(real("d3rlpy/cartpole_v1.1.0.h5"))[:]
    assert (len(rows), int(rows["episode"][-1]) + 1) == (99866, 1582)
    assert (where(rows, "terminal")[:3], len(where(rows, "terminal")), len(where(rows, "timeout"))) == (
        [34, 47, 61],
        1448,
        134,
    )
    assert rows["info", "terminals"].sum() == 2 * 1448


def test_the_newer_layout_keeps_the_row_that_has_no_successor(tmp_path):
    rows = rlpipe.load(write(tmp_path / "dump.h5", dump()))[:]
    assert column(rows[::3], "observation") == list(range(0, 110, 10))
    first = rows[:6]
    assert (column(first, "action"), column(first, "next", "reward")) == ([0, 1, 2] * 2, [1, 2, 3] * 2)
    assert (where(first, "timeout"), where(first, "terminal"), where(first, "known")) == ([2], [5], [0, 1, 3, 4])


def test_tuple_observations(tmp_path):
    data = dump(1) | {"observations_0_0": np.ones((3, 2)), "observations_0_1": np.zeros((3, 3, 8, 8), np.uint8)}
    del data["observations_0"]
    observation = rlpipe.load(write(tmp_path / "dump.h5", data))[:]["observation"]
    assert (observation["0"].shape, observation["images", "1"].shape) == ((3, 2), (3, 3, 8, 8))


def test_a_damaged_episode_is_named_or_skipped(tmp_path):
    path = write(tmp_path / "dump.h5", dump(3) | {"rewards_1": np.zeros((2, 1))})
    with pytest.raises(rlpipe.DataError, match="episode 1: arrays differ in length"):
        rlpipe.load(path)
    assert column(rlpipe.load(path, skip_damaged=True)[::3], "observation") == [0, 20]
