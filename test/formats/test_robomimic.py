import json

import h5py
import numpy as np
import pytest
from formats.layouts import encoded

import rlpipe
from helpers import column, fit, where, write
from recordings import frame, numbers
from rlpipe.data.sources import LoadOptions, Sources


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


def libero(path, text, lengths=(2, 3, 3)):
    arrays = {}
    for number, length in enumerate(lengths):
        steps, last = np.arange(length, dtype=float)[:, None], np.uint8(np.arange(length) == length - 1)
        own = {"actions": -steps, "rewards": last, "dones": last, "states": np.zeros((length, len(text)))}
        own |= {"obs/ee_states": np.add(steps, [1, 2]), "obs/ee_pos": steps + 1, "obs/ee_ori": steps + 2}
        own |= {"obs/joint_states": steps, "obs/agentview_rgb": np.stack(list(map(frame, range(length))))}
        arrays |= {f"data/demo_{number}/{name}": values for name, values in own.items()}
    with h5py.File(write(path, arrays), "a") as file:
        file["data"].attrs["problem_info"] = json.dumps({"language_instruction": text})
        file["data"].attrs["env_args"] = json.dumps({"env_kwargs": {"control_freq": 20}})
    return path


def test_a_libero_suite_keeps_each_instruction_and_ends_in_terminals(tmp_path):
    libero(tmp_path / "b_demo.hdf5", '"turn on the stove"', [1])
    single = libero(tmp_path / "a_demo.hdf5", "open the drawer")
    buffer = rlpipe.load(tmp_path)
    rows, tasks = buffer[:], buffer.metadata["tasks"]
    assert [tasks[index] for index in column(rows, "info", "task_index")] == ["open the drawer"] * 8 + [
        "turn on the stove"
    ]
    assert (where(rows, "terminal"), where(rows, "timeout"), buffer.metadata["fps"]) == ([1, 4, 7, 8], [], 20)
    assert (column(rows, "info", "file"), buffer.metadata["files"][1]) == ([0] * 8 + [1], "b_demo.hdf5")
    assert set(rows["observation"].keys()) == {"ee_states", "joint_states", "images"}
    assert rlpipe.load(single).metadata["tasks"] == {0: "open the drawer"}
    (tmp_path / "c_demo.hdf5").write_bytes(single.read_bytes()[:999])
    with pytest.raises(rlpipe.DataError, match=r"c_demo\.hdf5"):
        rlpipe.load(tmp_path)
    assert len(rlpipe.load(tmp_path, skip_damaged=True)) == 9


def with_objects(path):
    parts = {"object": np.ones((2, 3)), "depth_gauge": np.ones((2, 1)), "thermal": np.full((2, 8, 8), 4000, np.uint16)}
    parts["depth_cam_rgb"] = np.stack([frame(7)] * 2)
    arrays = {f"data/demo_0/{group}/{name}": parts[name] for group in ("obs", "next_obs") for name in parts}
    return write(path, demo(0) | arrays | {"data/demo_0/src_demo_inds": [1, 2, 3]})


def test_object_poses_stand_apart_beside_a_camera_and_images_go_by_their_type(tmp_path, caplog):
    seen = rlpipe.load(path := with_objects(tmp_path / "image.hdf5"))[:]["observation"]
    assert set(seen.keys()) == {"pos", "depth_gauge", "environment_state", "images"}
    assert set(seen["images"].keys()) == {"wrist_image", "depth_cam_rgb"}
    assert all(name in caplog.text for name in ("'obs/thermal' is left", "'obs/wrist_depth' is left", "src_demo_inds"))
    assert set(rlpipe.load(path, cameras=[])[:]["observation"].keys()) == {"pos", "depth_gauge", "object"}


@pytest.mark.heavy
def test_a_policy_with_a_camera_never_gets_the_poses(tmp_path):
    path = with_objects(tmp_path / "image.hdf5")
    fit("algo=bc", f"data.path={path}", "data.cameras=[wrist_image]", "train.steps=1", f"out={tmp_path / 'run'}")
    assert {key[-1] for key in rlpipe.load_policy(tmp_path / "run").inputs} == {"pos", "depth_gauge", "wrist_image"}


def test_a_released_run_keeps_its_columns_and_flags(tmp_path):
    old = Sources(with_objects(tmp_path / "image.hdf5"), LoadOptions(reader_version=1)).episodes()
    assert [key[-1] for key in old.observations] == ["object", "pos", "thermal", "depth_cam_rgb", "wrist_image"]
    old = Sources(libero(tmp_path / "a.hdf5", "open"), LoadOptions(reader_version=1, cameras=[])).episodes()
    assert [key[-1] for key in old.observations] == ["ee_ori", "ee_pos", "ee_states", "joint_states"]
    assert np.flatnonzero(old.columns["next", "timeout"]).tolist() == [4, 7]


def test_columns_choose_the_state_and_its_successors(tmp_path):
    columns = {"observation": ["obs/thermal", "obs/pos"], "action": ["actions", "obs/object"], "reward": "obs/pos"}
    rows = rlpipe.load(path := with_objects(tmp_path / "image.hdf5"), columns=columns, cameras=[])[:]
    assert rows["next", "observation", "state"][:, -2:].tolist() == [[4000, 1], [4000, 2]]
    assert (rows["action"].tolist(), column(rows, "next", "reward")) == ([[0, 0, 1, 1, 1]] * 2, [0, 1])
    assert where(rlpipe.load(path, columns={"observation": "actions"})[:], "known") == [0]


def test_a_copy_of_libero_without_attributes_takes_its_instruction_from_the_files_name(tmp_path):
    with h5py.File(path := libero(tmp_path / "LIVING_ROOM_SCENE2_stack_the_bowls_demo.hdf5", "", [3, 3]), "a") as file:
        file["data"].attrs.clear()
        file["data"].attrs["env_args"] = '{"env_kwargs": null}'
        for each in file["data"].values():
            each["obs/gripper_states"] = np.ones((3, 2))
    buffer = rlpipe.load(path)
    assert (buffer.metadata["tasks"], where(buffer[:], "terminal")) == ({0: "stack the bowls"}, [2, 5])


def test_encoded_frames_texts_and_an_action_in_parts(tmp_path):
    own = {"actions/arm": [[1.0, 2]] * 2, "actions/hand": [3.0, 4], "obs/pos": [0.0, 1], "obs/lang": [b"wipe"] * 2}
    own["obs/wrist"] = np.array(encoded(np.stack([frame(4), frame(5)])[..., ::-1], ".png"))
    buffer = rlpipe.load(write(tmp_path / "a.hdf5", {f"data/demo_0/{name}": own[name] for name in own}))
    assert (buffer[:]["action"].tolist(), buffer.metadata["tasks"]) == ([[1, 2, 3], [1, 2, 4]], {0: "wipe"})
    assert numbers(buffer[:]["observation", "images", "wrist"]) == [4, 5]
