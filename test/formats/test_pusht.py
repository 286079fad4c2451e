import shutil

import gymnasium
import numpy as np
import pytest
import torch

import rlpipe
from helpers import column, need, where
from recordings import frame, numbers

GOAL = [256, 256, np.pi / 4]


@pytest.fixture
def store(tmp_path):
    """Two episodes. The T lies far off, then 15 along its bar from the goal, then on it; then far off twice."""
    need("zarr")
    import zarr

    shifted = [256 + 15 / 2**0.5, 256 + 15 / 2**0.5, np.pi / 4]
    poses = np.array([[60, 60, 0], shifted, GOAL, [60, 60, 0], [60, 60, 0]])
    group = zarr.open_group(tmp_path / "replay.zarr", mode="w", zarr_format=2)
    group["meta/episode_ends"] = np.array([3, 5])
    group["data/state"] = np.column_stack([np.arange(5), np.ones(5), poses]).astype(np.float32)
    group["data/action"] = np.ones((5, 2), np.float32)
    frames = np.stack([frame(row) for row in range(5)]).astype(np.float32)
    group.create_array("data/img", data=frames, chunks=(2, *frames.shape[1:]))
    return group, tmp_path / "replay.zarr"


def test_a_rows_reward_is_the_coverage_after_its_action(store):
    rows = rlpipe.load(store[1])[:]
    shifted = (105 * 30 + 15 * 90) / (120 * 30 + 30 * 90)
    assert column(rows, "next", "reward") == pytest.approx([shifted / 0.95, 1, 1, 0, 0], abs=1e-5)
    assert (where(rows, "success"), where(rows, "done"), where(rows, "terminal")) == ([1, 2], [2, 4], [])
    assert rows["observation", "state"][:, 0].tolist() == numbers(rows["observation", "images", "image"]) == [*range(5)]


def test_wrong_ends_and_absent_chunks_are_refused(store):
    group, path = store
    shutil.copytree(path, copy := path.with_name("copy.zarr"))
    (copy / "data/img/1.0.0.0").unlink()
    with pytest.raises(rlpipe.DataError, match="only 2 of its 3 chunks"):
        rlpipe.load(copy)
    group["meta/episode_ends"][1] = 4
    with pytest.raises(rlpipe.DataError, match="must rise to the number of rows, 5"):
        rlpipe.load(path)


def test_a_codec_that_would_unpickle_is_refused(store):
    header = store[1] / "data/action/.zarray"
    header.write_text(header.read_text().replace('"filters": null', '"filters": [{"id": "pickle"}]'))
    with pytest.raises(rlpipe.DataError, match=r"data/action: .*pickle"):
        rlpipe.load(store[1])


@pytest.mark.heavy
def test_the_real_set_agrees_with_the_simulator_and_with_lerobots_copy(real):
    need("gym_pusht")
    rows = rlpipe.load(real("pusht"), cameras=[])[:]
    assert (len(rows), len(where(rows, "done"))) == (25_650, 206)
    copy = rlpipe.load(real("lerobot/v1_video/pusht"), cameras=[])[:]
    torch.testing.assert_close(rows["action"][:161], copy["action"])
    torch.testing.assert_close(rows["observation", "state"][:161], copy["observation", "state"])

    simulator = gymnasium.make("gym_pusht:gym_pusht/PushT-v0").unwrapped
    simulator.reset(seed=0)
    for row in rows[rows["step"] > 0][::500]:
        *position, angle = row["info", "block_pose"].tolist()
        simulator.block.angle = angle  # first: it turns the block about its centre of mass, which moves its origin
        simulator.block.position = position
        before = rows[(rows["episode"] == row["episode"]) & (rows["step"] == row["step"] - 1)]
        assert before["next", "reward"].item() == pytest.approx(min(simulator._get_coverage() / 0.95, 1), abs=1e-5)
        corners = simulator.get_keypoints(simulator._block_shapes).flatten()
        np.testing.assert_allclose(row["observation", "environment_state"], corners, atol=1e-3)
