import h5py
import numpy as np
import pytest
import torch

import rlpipe
from helpers import column, where
from recordings import numbers, write_aloha

both_kinds = pytest.mark.parametrize("jpeg", [False, True], ids=["raw", "jpeg"])


def edit(path, changes):
    with h5py.File(path, "r+") as file:
        for name, value in changes.items():
            file.pop(name, None)
            if value is not None:
                file[name] = value


@both_kinds
def test_rows_frames_and_colours(tmp_path, jpeg):
    buffer = rlpipe.load(write_aloha(tmp_path / "sim_compressed", jpeg=jpeg, cameras=("wrist", "high"), joints=7))
    rows = buffer[:]
    assert column(rows, "episode") == [0] * 5 + [1] * 3
    assert (where(rows, "timeout"), where(rows, "terminal")) == ([4, 7], [])
    assert "reward" not in rows["next"]
    assert rows["observation", "state"].tolist() == (-rows["action"]).tolist() == [[row] * 7 for row in range(8)]
    assert rows["info", "qvel"][3, 0] == 1.5
    frames = rows["observation", "images"]
    assert (frames["high"].dtype, frames["high"].shape) == (torch.uint8, (8, 3, 24, 32))
    assert (numbers(frames["wrist"]), numbers(frames["high"])) == (list(range(8)), list(range(100, 108)))
    assert frames["high"][0, :, -1, 0].tolist() == pytest.approx([220, 30, 10], abs=4)
    assert numbers(rows["next", "observation", "images", "wrist"]) == [1, 2, 3, 4, 0, 6, 7, 0]
    assert not rows["next", "observation", "images", "wrist"][[4, 7]].any()
    assert buffer.metadata["fps"] == 50


def test_files_go_by_their_numbers_and_strays_are_passed_over(tmp_path):
    write_aloha(tmp_path, [1] * 12)
    (tmp_path / "._episode_0.hdf5").write_bytes(b"a Mac's companion file")
    (tmp_path / "episode_0_video.mp4").touch()
    assert rlpipe.load(tmp_path)[:]["observation", "state"][:, 0].tolist() == list(range(12))
    assert len(rlpipe.load(tmp_path / "episode_3.hdf5", fps=30)) == 1
    assert rlpipe.load(tmp_path, fps=30).metadata["fps"] == 30


def test_a_mobile_robots_base_joins_the_action_and_depth_is_left_out(tmp_path):
    write_aloha(tmp_path, [3], jpeg=True, base_action=0.25)
    depth = {"observations/images/cam_depth": np.zeros((3, 24, 32), np.uint16), "observations/qvel": None}
    edit(tmp_path / "episode_0.hdf5", depth)
    row = rlpipe.load(tmp_path)[1]
    assert row["action"].tolist() == [-1, -1, -1, -1, 0.25, 0.25]
    assert list(row["observation", "images"].keys()) == ["top"]


def test_a_mixed_folder_is_refused_by_its_files(tmp_path):
    write_aloha(write_aloha(tmp_path, [2, 2]), [2], jpeg=True, first=2)
    with pytest.raises(rlpipe.DataError, match=r"JPEG .*episode_2.hdf5\).*raw .*episode_0.hdf5, episode_1.hdf5"):
        rlpipe.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action": None}, "missing key 'action'"),
        ({"observations/qpos": np.zeros((2, 4))}, "'observations/qpos' has 2 rows and 'action' has 3"),
        ({"observations/qpos": np.zeros((3, 5))}, r"rows of shape \(5,\), but \(4,\)"),
        ({"action": np.full((3, 4), np.nan)}, "'action' has NaN"),
        ({"observations/images/top": None}, r"has the cameras \[\]"),
        ({"observations/images/top": np.zeros((3, 3, 24, 32), np.uint8)}, "neither JPEG rows nor uint8 frames"),
        ({"observations/images/top": np.zeros((3, 8, 8, 3), np.uint8)}, r"frame 0 has shape \(8, 8, 3\)"),
    ],
)
def test_a_bad_episode_is_named(tmp_path, changes, message):
    edit(write_aloha(tmp_path) / "episode_1.hdf5", changes)
    with pytest.raises(rlpipe.DataError, match=f"episode_1.hdf5.*{message}"):
        rlpipe.load(tmp_path)


def test_a_cut_file_and_a_cut_jpeg_are_named(tmp_path):
    file = write_aloha(tmp_path, jpeg=True) / "episode_1.hdf5"
    with h5py.File(file, "r+") as opened:
        opened["observations/images/top"][2, 650:] = 0
    with pytest.raises(rlpipe.DataError, match=r"episode_1\.hdf5, camera 'top', frame 2"):
        rlpipe.load(tmp_path)
    file.write_bytes(file.read_bytes()[:3000])
    with pytest.raises(rlpipe.DataError, match=r"episode_1\.hdf5.*cut short"):
        rlpipe.load(tmp_path)
