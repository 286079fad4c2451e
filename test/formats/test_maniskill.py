import numpy as np
import pytest

import rlpipe
from helpers import column, where, write
from recordings import frame, numbers


def trajectory(number, observations, **changes):
    """Three steps. It succeeds at the second and passes its time limit at the first, and goes on, as a planner does."""
    own = {"actions": np.float32([[1], [2], [3]]), "env_states/actors/cube": 10 * number + np.arange(4.0)[:, None]}
    own |= {"terminated": [False, True, True], "truncated": [True] * 3, "success": [False, True, True]}
    return {f"traj_{number}/{name}": values for name, values in (own | observations | changes).items()}


def test_a_trajectory_is_one_episode_with_its_final_observation(tmp_path, caplog):
    steps = np.arange(4.0)[:, None]
    observed = {
        "obs/agent/qpos": steps,
        "obs/extra/goal_pos": -steps,
        "obs/sensor_param/base/intrinsic_cv": [np.eye(3)] * 4,
    }
    observed["obs/sensor_data/base/rgb"] = np.stack(list(map(frame, range(4))))
    observed["obs/sensor_data/base/depth"] = np.zeros((4, 24, 32, 1), np.int16)
    failed = trajectory(10, observed, terminated=[False] * 3, success=[False] * 3)
    write(tmp_path / "trajectory.rgbd.h5", failed | trajectory(2, observed))
    (tmp_path / "trajectory.rgbd.json").write_text('{"env_info": {"env_id": "PickCube-v1"}}')
    buffer = rlpipe.load(tmp_path / "trajectory.rgbd.h5")
    rows = buffer[:]
    assert (column(rows, "info", "episode_index"), column(rows, "episode")) == ([2] * 3 + [10] * 3, [0] * 3 + [1] * 3)
    assert (where(rows, "terminal"), where(rows, "done"), where(rows, "success")) == ([2], [2, 5], [1, 2])
    assert column(rows, "info", "terminated")[:3] == [False, True, True]
    after = rows["next", "observation"]
    assert after["state"][:3].tolist() == [[1, -1], [2, -2], [3, -3]]
    assert numbers(after["images", "base"]) == [1, 2, 3] * 2 and rows["next", "known"].all()
    assert buffer.metadata["env_info"]["env_id"] == "PickCube-v1"
    assert "'obs/sensor_data/base/depth' is left out" in caplog.text


def test_published_demonstrations_have_only_the_simulators_state(tmp_path, caplog):
    rows = rlpipe.load(write(tmp_path / "trajectory.h5", trajectory(1, {})))[:]
    assert column(rows, "next", "observation", "state") == [11, 12, 13]
    assert "it has no 'obs'" in caplog.text and "replay_trajectory" in caplog.text


def test_columns_and_faults(tmp_path):
    path = write(tmp_path / "a.h5", trajectory(0, {"obs": np.ones((4, 2))}) | trajectory(1, {"obs": np.ones((2, 2))}))
    with pytest.raises(rlpipe.DataError, match="traj_1: 'obs' has 2 rows and 'actions' has 3"):
        rlpipe.load(path)
    rows = rlpipe.load(path, columns={"observation": "env_states/actors/cube", "reward": "success"})[:]
    assert (column(rows, "observation", "state"), column(rows, "next", "reward")) == (
        [0, 1, 2, 10, 11, 12],
        [0, 1, 1] * 2,
    )
    write(tmp_path / "b.h5", trajectory(0, {}))
    with pytest.raises(rlpipe.DataError, match=r"holds a\.h5, b\.h5\. Name one file"):
        rlpipe.load(tmp_path)
