import json
import shutil
import tracemalloc

import numpy as np
import pytest
from formats.layouts import example, tfds, tfrecord

import rlpipe
from helpers import column, where
from recordings import frame, numbers
from rlpipe.data.sources import LoadOptions, Source, Sources


def episode(actions, rewards, *, terminal=True, last=True, first=0, **more):
    """Step i observes `first` + i."""
    steps, is_last = first + np.arange(len(actions)), np.arange(len(actions)) == len(actions) - 1
    own = {"observation/state": np.float32(steps[:, None]), "observation/image": np.stack(list(map(frame, steps)))}
    own |= {"action": np.float32(actions)[:, None], "reward": np.float32(rewards)}
    own |= {"is_last": is_last & last, "is_terminal": is_last & terminal} | more
    return {f"steps/{name}": values for name, values in own.items() if values is not None}


def made(folder, *episodes, encodings=(), **splits):
    return tfds(folder, {"train": episodes} | splits, {"steps/observation/image": "png"} | dict(encodings))


def instructions(buffer):
    return [buffer.metadata["tasks"][index] for index in column(buffer[:], "info", "task_index")]


@pytest.mark.parametrize("name", ["", "bridge_dataset/1.0.0", "bridge_dataset/1.0.0/*-train.tfrecord-*"])
def test_the_bridge_sample(real, caplog, name):
    buffer = rlpipe.load(real("rlds") / name)
    rows = buffer[:]
    assert (len(rows), where(rows, "timeout"), where(rows, "terminal")) == (250, [*range(9, 250, 10)], [])
    assert (rows["action"].shape, rows["observation", "state"].shape) == ((250, 7), (250, 7))
    assert len(set(instructions(buffer))) == 4
    frames = rows["observation", "images"]
    assert {name: frames[name].shape for name in frames.keys()} == {f"image_{i}": (250, 3, 64, 64) for i in range(4)}  # noqa: SIM118
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_by_the_specification_the_last_step_is_the_final_observation(tmp_path):
    ends = episode([1, 2, 0], [0, 1, 0]), episode([3, np.nan], [5, np.nan], terminal=False, first=10)
    rows = rlpipe.load(made(tmp_path, *ends))[:]
    assert (column(rows, "action"), column(rows, "next", "reward")) == ([1, 2, 3], [0, 1, 5])
    assert (where(rows, "terminal"), where(rows, "timeout"), where(rows, "known")) == ([1], [2], [0, 1, 2])
    after = rows["next", "observation"]
    assert column(after, "state") == numbers(after["images", "image"]) == [1, 2, 11]


def test_in_robot_sets_the_last_step_is_a_row_even_if_one_robot_has_come_to_rest(tmp_path):
    ends = episode([1, 0], [0, 0], terminal=False), episode([2, 0], [0, 0]), episode([3, 0], [0, 1])
    rows = rlpipe.load(made(tmp_path, *ends))[:]
    assert (column(rows, "action"), column(rows, "next", "reward")) == ([1, 0, 2, 0, 3, 0], [0, 0, 0, 0, 0, 1])
    assert (where(rows, "terminal"), where(rows, "timeout"), where(rows, "known")) == ([3, 5], [1], [0, 2, 4])


@pytest.mark.parametrize(
    ("episodes", "actions", "terminals"),
    [
        ([episode([1, 0], [1, 0]), episode([2, 3], [1, 1], terminal=False)], [1, 2, 3], [0]),  # as TFDS's D4RL
        ([episode([1, 2, 2], [0, 1, 0])], [1, 2], [1]),  # the padding repeats the action
        ([episode([1, 0], [0, 0], terminal=False, last=False)], [1, 0], []),  # the record was cut
        ([episode([1, 0], [0, 0], reward=None), episode([0], [0], reward=None)], [1], [0]),
        ([episode([1, 2], [0, 0], reward=None)], [1, 2], [1]),
        ([episode([1, 0], [1, 0], terminal=False, is_last=None)], [1], []),
        ([episode([1, 2, 3], [0, 1, 1], is_terminal=np.array([False, True, True]))], [1, 2, 3], [2]),
    ],
)
def test_other_endings(tmp_path, episodes, actions, terminals):
    rows = rlpipe.load(made(tmp_path, *episodes), cameras=[])[:]
    assert (column(rows, "action"), where(rows, "terminal")) == (actions, terminals)
    assert rows["episode"].max() < len(episodes)


def test_format_names_the_convention(tmp_path):
    assert len(rlpipe.load(made(tmp_path / "a", episode([1, 0], [0, 0])), format="rlds_final_action")) == 2
    assert len(rlpipe.load(made(tmp_path / "b", episode([1, 9], [0, 9])), format="rlds_final_observation")) == 1


def test_a_late_reward_is_never_lost_and_shards_follow_the_whole_split(tmp_path, caplog, monkeypatch):
    resting, rewarded = episode([1, 0], [0, 0]), episode([1, 0], [0, 1])
    sources = Sources(made(tmp_path, resting, resting, rewarded), LoadOptions(cameras=[]))
    assert [len(sources.episodes_of([part])) for part in sources.parts()] == [4, 2]
    assert len(rlpipe.load(tmp_path / "made-train.tfrecord-00000-of-00002")) == 4
    monkeypatch.setattr("rlpipe.formats.rlds.episodes._SAMPLE", 2)
    assert column(rlpipe.load(tmp_path)[:], "next", "reward") == [0, 0, 0, 1]
    assert "some last steps have a reward" in caplog.text


def rt1(text):
    parts = {"action/world_vector": np.float32([[1, 2], [3, 4]]), "action/open_gripper": np.array([True, False])}
    parts |= {"observation/pose": np.float64([[5, 6], [7, 8]]), "observation/closed": np.int32([[-1], [1]])}
    parts |= {"observation/natural_language_instruction": np.full(2, text), "note": np.array(["a", "b"])}
    parts |= {"observation/natural_language_embedding": np.ones((2, 8), np.float32)}
    parts |= {"observation/depth": np.full((2, 16, 16), 4000, np.uint16)}
    return episode([0, 0], [0, 1], **{"action": None, "observation/state": None}, **parts)


@pytest.mark.parametrize("encoding", ["none", "bytes", "zlib"])
def test_dictionaries_instructions_and_encodings(tmp_path, caplog, encoding):
    episodes = [rt1(text) | {"episode_metadata/episode_id": [7 + len(text)]} for text in ("pick", "wipe ü", "pick")]
    buffer = rlpipe.load(made(tmp_path, *episodes, encodings=dict.fromkeys(episodes[0], encoding)))
    rows = buffer[:]
    assert rows["action"][:2].tolist() == [[1, 1, 2], [0, 3, 4]]
    assert rows["observation", "state"][:2].tolist() == [[-1, 5, 6], [1, 7, 8]]
    assert numbers(rows["observation", "images", "image"]) == [0, 1] * 3
    assert buffer.metadata["names"]["action"] == ["action/open_gripper", *(f"action/world_vector.{i}" for i in (0, 1))]
    assert instructions(buffer) == ["pick"] * 2 + ["wipe ü"] * 2 + ["pick"] * 2
    assert buffer.metadata["note"] == ["a", "b"] * 3
    assert column(rows, "info", "episode_metadata", "episode_id") == [11, 11, 13, 13, 11, 11]
    assert rows["info", "natural_language_embedding"].shape == (6, 8)
    assert "'observation/depth' is left out" in caplog.text


def test_columns_override_each_choice(tmp_path):
    columns = {"action": "action/world_vector", "observation": "observation/depth", "instruction": "note"}
    buffer = rlpipe.load(made(tmp_path, rt1("pick")), columns=columns | {"cost": "observation/closed"})
    rows = buffer[:]
    assert (rows["action"].tolist(), column(rows, "next", "reward")) == ([[1, 2], [3, 4]], [1, -1])
    assert (rows["observation", "state"].unique().tolist(), instructions(buffer)) == ([4000], ["a", "b"])
    with pytest.raises(rlpipe.DataError, match=r"unknown column 'pose'. Nearest: .*observation/pose"):
        rlpipe.load(tmp_path, columns={"observation": "pose"})


def test_a_named_flag_on_a_final_observation_belongs_to_the_row_before_it(tmp_path):
    ends = episode([1, 2, 0], [1, 1, 0], terminal=False, fell=np.array([False, False, True]))
    assert where(rlpipe.load(made(tmp_path, ends), columns={"terminal": "fell"})[:], "terminal") == [1]
    assert len(rlpipe.load(tmp_path, columns={"reward": "fell"})) == 2


def test_train_is_read_and_other_splits_by_their_shards(tmp_path, caplog):
    one = [episode([number], [1]) for number in range(6)]
    made(tmp_path / "made/1.9.0", one[5])
    folder = made(tmp_path / "made/1.10.0", *one[:3], val=one[3:])
    assert column(rlpipe.load(tmp_path)[:], "action") == [0, 1, 2]
    assert f"and not val. For another split, name its shards, as in '{folder}/made-val.tfrecord-*'" in caplog.text
    assert column(rlpipe.load(folder / "made-val.tfrecord-*")[:], "action") == [3, 4, 5]
    (folder / "made-train.tfrecord-00000-of-00002").unlink()
    assert column(rlpipe.load(folder)[:], "action") == [2]
    assert "loading 1 of the 2 shards" in caplog.text
    shutil.copytree(folder, tmp_path / "other/1.0.0")
    with pytest.raises(rlpipe.DataError, match="holds several data sets"):
        rlpipe.load(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message", "left"),
    [
        (lambda data: data[:-9], "is cut short in record 1", [0, 2]),
        (lambda data: data + b"abc", "is cut short in record 2", [0, 1, 2]),
        (lambda data: data[:40] + b"!" + data[41:], "record 0 is damaged: its checksum", [1, 2]),
        (lambda data: b"\xff" + data[1:], "is damaged from record 0 on", [2]),
        (lambda data: tfrecord([b"\xff\xff"]) + data, "record 0: cannot be read", [0, 1, 2]),
        (lambda data: data + tfrecord([example({})]), "record 2: missing key 'steps/action'", [0, 1, 2]),
    ],
)
def test_a_damaged_shard_is_named_and_its_whole_episodes_can_be_kept(tmp_path, damage, message, left):
    shard = made(tmp_path, *(episode([number], [1]) for number in range(3))) / "made-train.tfrecord-00000-of-00002"
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(rlpipe.DataError, match=f"00000-of-00002,? {message}"):
        rlpipe.load(tmp_path)
    assert column(rlpipe.load(tmp_path, skip_damaged=True)[:], "action") == left


def test_faults_of_the_metadata_are_named(tmp_path, caplog):
    shard = made(tmp_path, episode([1], [1]), episode([2, 3], [1])) / "made-train.tfrecord-00000-of-00001"
    with pytest.raises(rlpipe.DataError, match="record 1: 'reward' has values for 1 steps and 'action' for 2"):
        rlpipe.load(tmp_path)
    shard.write_bytes((data := shard.read_bytes())[: 16 + int.from_bytes(data[:8], "little")])
    assert len(rlpipe.load(tmp_path)) == 1
    assert "has 1 episodes, but dataset_info.json lists 2" in caplog.text
    (tmp_path / "features.json").write_text(json.dumps({"featuresDict": {"features": {"label": {}}}}))
    with pytest.raises(rlpipe.DataError, match=r"no sequence of 'steps'.* It has label"):
        rlpipe.load(tmp_path)
    (tmp_path / "features.json").unlink()
    with pytest.raises(rlpipe.DataError, match=r"needs its features\.json"):
        rlpipe.load(shard)


def test_frames_stay_in_their_shards(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (8, 96, 96, 3), np.uint8)
    made(tmp_path, *[episode(range(8), [1] * 8, **{"observation/image": noise})] * 10)
    next(Source(tmp_path, LoadOptions()).stream())  # the imports are not measured
    tracemalloc.start()
    frames = Sources(tmp_path, LoadOptions()).episodes().observations["observation", "images", "image"]
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < noise.nbytes
    np.testing.assert_array_equal(list(frames.clips[3].take(np.array([2, 7]))), noise[[2, 7]])


def test_a_gripper_joins_the_state_and_the_action_and_a_clock_does_not(tmp_path):
    parts = {"observation/gripper_state": np.float32([5, 6]), "action_gripper": np.float32([7, 8])}
    parts |= {"observation/state.arm": np.float32([0, 1]), "observation/timestamp": np.float32([8, 9])}
    rows = rlpipe.load(made(tmp_path / "a", episode([1, 2], [0, 1], **parts)))[:]
    assert (rows["observation", "state"].tolist(), rows["action"].tolist()) == ([[0, 5], [1, 6]], [[1, 7], [2, 8]])
    stateless = made(tmp_path / "b", episode([1, 2], [0, 1], **parts | {"observation/state": None}))
    assert rlpipe.load(stateless)[:]["observation", "state"].tolist() == [[5, 0], [6, 1]]


def test_an_instruction_may_be_stored_as_bytes_beside_an_empty_text(tmp_path):
    stored = np.int32([list("schieb grün".encode().ljust(32, b"\0"))] * 2)
    texts = {"observation/instruction": stored, "language_instruction": np.array(["", ""])}
    assert instructions(rlpipe.load(made(tmp_path, episode([1, 2], [0, 1], **texts)))) == ["schieb grün"] * 2
