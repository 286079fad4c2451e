import shutil

import cv2
import h5py
import numpy as np
import pytest
import torch

import rlpipe
from helpers import column, command, fit, summary, where
from recordings import frame, numbers, write_aloha
from rlpipe.data.sources import LoadOptions, Sources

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


def test_cameras_go_by_their_content_and_nothing_is_dropped_without_a_word(tmp_path, caplog):
    write_aloha(tmp_path, [2], jpeg=True, cameras=["depth_cam_rgb"])
    deep = np.full((2, 24, 32), 4000, np.uint16)
    packed = np.stack([cv2.imencode(".png", each)[1] for each in deep])
    more = {"images/thermal": deep, "images/range": packed, "images_depth/top": deep, "hands/force": np.ones(2)}
    edit(tmp_path / "episode_0.hdf5", {f"observations/{name}": more[name] for name in more} | {"gains": np.ones(9)})
    rows = rlpipe.load(tmp_path)[:]
    assert list(rows["observation", "images"].keys()) == ["depth_cam_rgb"]
    assert column(rows, "info", "hands", "force") == [1, 1]
    assert (
        all(f"'observations/{name}' is left out" in caplog.text for name in list(more)[:3]) and "gains" in caplog.text
    )


def test_a_released_run_keeps_its_cameras(tmp_path):
    write_aloha(tmp_path, [2], cameras=["depth_cam_rgb", "top"])
    assert [key[-1] for key in Sources(tmp_path, LoadOptions(reader_version=1)).episodes().observations] == [
        "state",
        "top",
    ]


def test_columns_attributes_and_the_files_numbers(tmp_path):
    write_aloha(tmp_path, [1, 2], joints=1, first=7, base_action=0.5, target=9)
    for number, text in ((7, "pour"), (8, "stir")):
        with h5py.File(tmp_path / f"episode_{number}.hdf5", "r+") as file:
            file["language_raw"], file.attrs["fps"] = [text.encode()], 30
            file["reward"] = np.full(number - 6, number)
    columns = {"observation": ["observations/qvel", "observations/qpos"], "action": "target"}
    buffer = rlpipe.load(tmp_path, columns=columns)
    rows = buffer[:]
    assert (rows["observation", "state"][2].tolist(), rows["action"][2].tolist()) == ([1, 2], [9, 9])
    assert (column(rows, "info", "episode_index"), column(rows, "info", "task_index")) == ([7, 8, 8], [0, 1, 1])
    assert column(rows, "next", "reward") == column(rows, "info", "reward") == [7, 8, 8]
    assert (buffer.metadata["fps"], buffer.metadata["tasks"]) == (30, {0: "pour", 1: "stir"})
    assert buffer.metadata["names"]["observation/state"] == columns["observation"]


def test_a_folder_of_links_needs_follow_links(tmp_path):
    (chosen := tmp_path / "chosen").mkdir()
    for file in write_aloha(tmp_path / "store").iterdir():
        (chosen / file.name).symlink_to(file)
    with pytest.raises(rlpipe.DataError, match=r"follow_links=True \(data.follow_links=true .* --follow-links"):
        rlpipe.load(chosen)
    assert len(rlpipe.load(chosen, follow_links=True)) == 8
    shutil.rmtree(tmp_path / "store")
    with pytest.raises(rlpipe.DataError, match=r"episode_0\.hdf5: no such file. It is a link to .*store"):
        rlpipe.load(chosen, follow_links=True)


@pytest.mark.slow
def test_every_command_follows_links(tmp_path):
    (chosen := tmp_path / "chosen").mkdir()
    for file in write_aloha(tmp_path / "store").iterdir():
        (chosen / file.name).symlink_to(file)
    for words in (("audit", chosen), ("convert", chosen, tmp_path / "copy", "--to=minari")):
        refused, followed = (command(f"rlpipe.{words[0]}", *words[1:], *flag) for flag in ([], ["--follow-links"]))
        assert "--follow-links" in refused.stdout + refused.stderr
        assert "leads outside" not in followed.stdout + followed.stderr
    fit("algo=bc", f"data.path={chosen}", "data.follow_links=true", "data.window=1", f"out={tmp_path / 'run'}")
    assert len(rlpipe.load(tmp_path / "copy")) == summary(tmp_path / "run")["dataset"]["rows"] == 8


def test_follow_links_holds_for_links_in_hdf5_too(tmp_path):
    other = write_aloha(tmp_path / "other", [2]) / "episode_0.hdf5"
    edit(
        write_aloha(tmp_path / "set", [2]) / "episode_0.hdf5", {"action": h5py.ExternalLink(other, "observations/qpos")}
    )
    with pytest.raises(rlpipe.DataError, match=r"external link .* follow_links=True"):
        rlpipe.load(tmp_path / "set")
    assert rlpipe.load(tmp_path / "set", follow_links=True)[1]["action"].tolist() == [1] * 4


def test_parts_names_and_encoded_images_in_other_groups(tmp_path, caplog):
    jpegs = np.array([cv2.imencode(".jpg", frame(number))[1].tobytes() for number in (4, 5)])
    depth = np.array([cv2.imencode(".png", np.full((24, 32), 4000, np.uint16))[1].tobytes()] * 2)
    for number, gripper in enumerate(([3.0, 4], [0.0, 0])):  # the second is also the course of a joint at rest
        with h5py.File(tmp_path / f"episode_{number}.hdf5", "w") as file:
            file["action/left"], file["action/right"] = [1.0, 1], [2.0, 2]
            file["observations/qpos"], file["observations/gripper"] = np.zeros((2, 2)), gripper
            file["observations/cams/top"], file["observations/range/top"] = jpegs, depth
            file.attrs["joint_names"] = ["hip", "knee"]
    buffer = rlpipe.load(tmp_path)
    rows = buffer[:]
    assert (rows["action"][0].tolist(), rows["observation", "state"][:, 2].tolist()) == ([1, 2], [3, 4, 0, 0])
    assert buffer.metadata["names"]["observation/state"] == ["hip", "knee", "observations/gripper"]
    assert numbers(rows["observation", "images", "cams_top"]) == [4, 5] * 2
    assert "'observations/range/top' is left out" in caplog.text and "observations" not in buffer.metadata
