import h5py
import numpy as np
import pytest

import rlpipe
from helpers import column, where, write
from recordings import frame, numbers


def demo(number, steps=2):
    rows = 10 * number + np.arange(steps + 1)
    frames = np.stack([frame(row) for row in rows])
    observed = {"pos": rows[:, None] * 1.0, "wrist_image": frames, "wrist_depth": np.zeros((steps + 1, 4, 4, 1))}
    return {
        **{f"data/demo_{number}/obs/{name}": part[:-1] for name, part in observed.items()},
        **{f"data/demo_{number}/next_obs/{name}": part[1:] for name, part in observed.items()},
        f"data/demo_{number}/actions": np.zeros((steps, 2)),
        f"data/demo_{number}/dones": np.zeros(steps, int),
        f"data/demo_{number}/states": np.zeros(0),
    }


def test_the_real_file_has_one_episode_per_demonstration(real):
    buffer = rlpipe.load(path := real("robomimic/lift_low_dim.hdf5"))
    rows = buffer[:]
    assert (len(rows), where(rows, "terminal"), where(rows, "timeout")) == (117, [58, 116], [])
    assert rows["info", "dones"].sum() == rows["next", "reward"].sum() == 10
    assert {name for names in buffer.metadata["masks"].values() for name in names} <= {"demo_0", "demo_1"}
    with h5py.File(path) as file:
        np.testing.assert_allclose(
            rows["next", "observation", "object"][:59], file["data/demo_0/next_obs/object"], 1e-6
        )
    assert where(rlpipe.load(path, time_limit=59)[:], "timeout") == [58]


def test_frames_have_their_recorded_successors_and_demonstrations_their_order(tmp_path):
    rows = rlpipe.load(write(tmp_path / "demos.hdf5", demo(10) | demo(2)))[:]
    assert (column(rows, "observation", "pos"), where(rows, "timeout")) == ([20, 21, 100, 101], [1, 3])
    assert numbers(rows["next", "observation", "images", "wrist_image"]) == [21, 22, 101, 102]
    assert set(rows["observation"].keys()) == {"pos", "images"}


def test_successors_of_another_size_are_named(tmp_path):
    smaller = {"data/demo_0/next_obs/wrist_image": np.zeros((2, 8, 8, 3), np.uint8)}
    with pytest.raises(rlpipe.DataError, match=r"shape \(3, 24, 32\), but its successors have \(3, 8, 8\)"):
        rlpipe.load(write(tmp_path / "demos.hdf5", demo(0) | smaller))


def test_a_raw_recording_is_named(tmp_path):
    raw = {name: value for name, value in demo(1).items() if "obs/" not in name}
    path = write(tmp_path / "demos.hdf5", demo(0) | raw)
    with pytest.raises(rlpipe.DataError, match="demo_1 has 'states' but no 'obs'"):
        rlpipe.load(path)
    assert column(rlpipe.load(path, skip_damaged=True)[:], "info", "demo") == [0, 0]
