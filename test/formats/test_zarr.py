import pickle

import numcodecs
import numpy as np
import pytest
from formats.layouts import zarr_array, zarr_store, zipped

import rlpipe
from helpers import column, need, where
from recordings import frame, numbers
from rlpipe.data.sources import LoadOptions, Sources

STEPS = np.arange(6, dtype=np.float32)[:, None]
FRAMES = np.stack(list(map(frame, range(6))))


def store(folder, **columns):
    need("zarr")
    return zarr_store(folder, {f"data/{name}": values for name, values in columns.items()}, [4, 2])


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("prefix", [None, "", "arm/replay.zarr/"], ids=["folder", "zip", "zipped folder"])
def test_another_robots_buffer_as_zarr_writes_it(tmp_path, caplog, version, prefix):
    need("zarr")
    import zarr

    group = zarr.open_group(path := tmp_path / "replay.zarr", mode="w", zarr_format=version)
    columns = {"action": -STEPS, "robot_joint": np.add(STEPS, [0, 10]), "robot/eef_pose": STEPS + 20, "wrist": FRAMES}
    for name, values in (columns | {"timestamp": STEPS[:, 0] + 1e9, "stage": np.ones(6, int)}).items():
        group.create_array(f"data/{name}", data=values, chunks=(4, *values.shape[1:]))
    group.create_array("data/task", shape=(6,), dtype=str)[:] = ["pour"] * 4 + ["stir"] * 2
    group["meta/episode_ends"], group.attrs["fps"] = np.array([4, 6]), 12.5
    buffer = rlpipe.load(path if prefix is None else zipped(path, tmp_path / "replay.zip", prefix))
    rows = buffer[:]
    assert (rows["observation", "state"][3].tolist(), where(rows, "timeout")) == ([23, 3, 13], [3, 5])
    assert numbers(rows["observation", "images", "wrist"]) == column(-rows["action"]) == [*range(6)]
    assert (buffer.metadata["fps"], buffer.metadata["tasks"]) == (12.5, {0: "pour", 1: "stir"})
    assert "reward" not in rows["next"]
    assert "state: robot/eef_pose + robot_joint; action: action" in caplog.text
    assert "not used: stage, timestamp" in caplog.text


@pytest.mark.parametrize("actions", [5, 2])
@pytest.mark.parametrize("unit", [1, 90], ids=["radians", "degrees"])
def test_five_joints_are_not_pusht(tmp_path, actions, unit):
    state = np.float32(np.random.default_rng(0).uniform(0, unit, (6, 5)))
    rows = rlpipe.load(store(tmp_path, state=state, action=state[:, :actions]))[:]
    assert (list(rows["observation"].keys()), rows["observation", "state"].tolist()) == (["state"], state.tolist())
    assert "reward" not in rows["next"]


def test_format_and_columns_override_the_choice_of_pusht(tmp_path):
    store(tmp_path, state=np.tile([1.0, 2, 256, 256, np.pi / 4], (6, 1)), action=np.tile(STEPS, 2), score=STEPS)
    assert column(rlpipe.load(tmp_path)[:], "next", "reward") == [1] * 6
    assert rlpipe.load(tmp_path, format="zarr")[0]["observation", "state"].shape == (5,)
    rows = rlpipe.load(tmp_path, columns={"observation": ["score", "state"], "reward": "score"})[:]
    assert (rows["observation", "state"].shape, column(rows, "next", "reward")) == ((6, 6), [*range(6)])


def test_a_released_run_still_takes_five_values_for_pusht(tmp_path):
    store(tmp_path, state=np.ones((6, 5)), action=np.ones((6, 5)))
    seen = Sources(tmp_path, LoadOptions(reader_version=1)).episodes().observations
    assert [(key[1], part.shape[1]) for key, part in seen.items()] == [("state", 2), ("environment_state", 16)]


def test_images_are_told_by_their_values_and_keep_their_range(tmp_path, caplog):
    thermal = np.linspace(300, 4000, 6 * 24 * 32).reshape(6, 24, 32).astype(np.uint16)
    images = {"depth_cam_rgb": FRAMES, "unit": np.float32(FRAMES / 255), "grey": FRAMES[..., :1]}
    store(tmp_path, action=STEPS, state=STEPS, thermal=thermal, points=np.float32(FRAMES) - 0.5, **images)
    seen = rlpipe.load(tmp_path)[:]["observation", "images"]
    assert sorted(seen.keys()) == sorted(images)
    assert (seen["unit"] == seen["depth_cam_rgb"]).all() and (seen["grey"] == seen["unit"][:, :1]).all()
    assert "'thermal' is left out, because it holds uint16" in caplog.text and "'points' is left out" in caplog.text
    with pytest.raises(rlpipe.DataError, match="'thermal' cannot be a camera"):
        rlpipe.load(tmp_path, cameras=["thermal"])
    rows = rlpipe.load(tmp_path, columns={"observation": "thermal"}, cameras=[])[:]
    np.testing.assert_array_equal(rows["observation", "state"], thermal)


def test_absent_chunks_and_wrong_lengths_are_named(tmp_path, caplog):
    (store(tmp_path, action=STEPS, joint=STEPS, extra=STEPS[1:]) / "data/joint/1.0").unlink()
    assert column(rlpipe.load(tmp_path)[:], "observation", "state") == [0, 1, 2, 3, 0, 0]
    assert "joint lacks 1 of its chunks" in caplog.text and "not used: extra" in caplog.text
    with pytest.raises(rlpipe.DataError, match="extra must have 6 rows"):
        rlpipe.load(tmp_path, columns={"observation": "extra"})


@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {"zarr_format": 3}, {"zarr_format": 3, "shards": True}])
def test_a_robot_at_rest_and_a_black_frame_have_no_chunks(tmp_path, caplog, layout):
    need("zarr")
    import zarr

    for black in (0, 1):  # the two stores hold the same files, and must not share a frame cache
        frames = np.insert(FRAMES[1:], black, 0, axis=0)
        group = zarr.open_group(tmp_path / str(black), mode="w", zarr_format=layout["zarr_format"])
        for name, values in {"action": STEPS.clip(2) - 2, "state": STEPS, "img": frames}.items():
            shards = (2, *values.shape[1:]) if "shards" in layout else None
            group.create_array(f"data/{name}", data=values, chunks=(1, *values.shape[1:]), shards=shards)
        group["meta/episode_ends"] = np.array([6])
        rows = rlpipe.load(tmp_path / str(black), frames="cache")[:]
        assert column(rows, "action") == [0, 0, 0, 1, 2, 3]
        np.testing.assert_array_equal(rows["observation", "images", "image"].permute(0, 2, 3, 1), frames)
    assert "action lacks" in caplog.text


def test_parts_are_appended_unless_the_main_column_holds_them(tmp_path, caplog):
    parts = {"action_gripper": STEPS + 1, "action_abs": STEPS + 2, "state.base": STEPS + 3, "gripper": STEPS + 4}
    parts |= {"state.arm": np.float64(-STEPS), "state.timestamp": STEPS + 5}
    row = rlpipe.load(store(tmp_path, action=STEPS, state=np.hstack([STEPS, -STEPS]), **parts))[1]
    assert (row["action"].tolist(), row["observation", "state"].tolist()) == ([1, 2], [1, -1, 5, 4])
    assert "state already holds state.arm" in caplog.text


def test_only_whole_words_keep_a_column_out_of_the_state(tmp_path):
    state = ["index_finger", "interaction_force", "stepper_pos"]
    others = ["frame_index", "is_success", "left_action", "next_pose", "step"]
    chosen = rlpipe.load(store(tmp_path, **dict.fromkeys(state + others, STEPS))).metadata["columns"]
    assert (chosen["observation"], chosen["action"]) == (state, ["left_action"])


class JpegXl:
    """The codec of UMI's frames, with settings that only its own copy of imagecodecs takes."""

    def get_config(self):
        return {"id": "imagecodecs_jpegxl", "level": 99, "numthreads": 1, "index": None, "no_longer_known": None}

    def encode(self, chunk):
        need("imagecodecs")
        import imagecodecs

        return imagecodecs.jpegxl_encode(chunk[0], lossless=True, effort=1)


def umi(tmp_path, codec):
    widths = {"eef_pos": 3, "eef_rot_axis_angle": 3, "gripper_width": 1, "demo_end_pose": 6}
    columns = {
        f"robot{robot}_{name}": np.tile(STEPS + 10 * number + 100 * robot, width)
        for robot in (0, 1)
        for number, (name, width) in enumerate(widths.items())
    }
    zarr_array(tmp_path / "store/data/camera0_rgb", FRAMES, codec, rows=1)
    return zipped(store(tmp_path / "store", **columns), tmp_path / "dataset.zarr.zip")


def test_umi_takes_its_poses_for_actions(tmp_path):
    buffer = rlpipe.load(umi(tmp_path, JpegXl()))
    rows, one = buffer[:], [1, 1, 1, 11, 11, 11, 21]
    assert rows["action"][1].tolist() == rows["observation", "state"][1].tolist() == one + [100 + each for each in one]
    np.testing.assert_array_equal(rows["observation", "images", "camera0_rgb"].permute(0, 2, 3, 1), FRAMES)
    assert (where(rows, "timeout"), rows["info", "robot1_demo_end_pose"].shape) == ([3, 5], (6, 6))
    assert (buffer.metadata["fps"], buffer.metadata["names"]["action"][6]) == (60, "robot0_gripper_width")


def test_frames_in_a_zip_can_be_taken_by_another_process(tmp_path):
    episodes = Sources(umi(tmp_path, numcodecs.Zlib()), LoadOptions()).episodes()
    (clip,) = episodes.observations["observation", "images", "camera0_rgb"].clips
    next(clip.decode())
    np.testing.assert_array_equal(list(pickle.loads(pickle.dumps(clip)).take(np.array([1, 5]))), FRAMES[[1, 5]])
