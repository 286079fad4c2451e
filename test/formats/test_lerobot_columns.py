import json
import logging

import numpy as np
import pyarrow as pa
import pytest

import rlpipe
from helpers import column, where
from lerobot_edits import edit_info, edit_rows
from recordings import write_lerobot
from rlpipe.analysis.audit import scan, summary
from rlpipe.data.sources import LoadOptions, Source

STATE = ("observation", "state")


def made(root, edit, version="v2.1"):
    return edit_rows(write_lerobot(root, version, video=False), edit)


def load(root, **options):
    return rlpipe.load(root, cameras=[], **options)


def pair(rows, offset):
    return np.stack([rows + offset, rows + offset + 100], axis=1)


@pytest.mark.parametrize(
    ("state", "action"),
    [
        (["observation.state.arm", "observation.state.gripper"], ["action.arm", "action.gripper"]),
        (["observation.states.joint.position", "observation.states.effector"], ["actions.joint", "actions.effector"]),
        (["state", "state.gripper"], ["actions", "actions/gripper"]),
        (["observation.left_arm", "observation.left_gripper"], ["arm_action", "action_gripper"]),
        (["joint_position", "gripper_position"], ["action", "action.gripper"]),
        (["observation.state", "observation.gripper_state"], ["action", "base_action"]),
    ],
)
def test_a_state_and_an_action_in_parts_are_joined(tmp_path, caplog, state, action):
    def edit(_, rows):
        parts = zip(state + action, [pair(rows, 10), rows + 20, pair(rows, 30), rows + 40], strict=True)
        return {"observation.state": None, "action": None} | dict(parts)

    caplog.set_level(logging.INFO)
    buffer = load(made(tmp_path, edit))
    assert (buffer[7][STATE].tolist(), buffer[7]["action"].tolist()) == ([17, 117, 27], [37, 137, 47])
    assert buffer.metadata["parts"]["action"] == {action[0]: 2, action[1]: 1}
    assert buffer.metadata["names"]["observation/state"] == [f"{state[0]}.0", f"{state[0]}.1", state[1]]
    assert f"state: {' + '.join(state)}; action: {' + '.join(action)}; reward: next.reward" in caplog.text


def droid(columns, rows):
    """The main columns hold the joints and the gripper, but not the pose. The base moves only in the last episode."""
    return {
        "observation.state": np.column_stack([pair(rows, 0.1), -rows, 0 * rows]).astype(np.float32),
        "observation.state.gripper": -rows,
        "observation.state.joints": pair(rows, 0.1),
        "observation.state.pose": rows + 50,
        "observation.state.base": 1.0 * (rows == 11),
        "observation.state.timestamp": rows / 30,
        "observation.velocity": pair(rows, 0),
        "action.gripper": -rows,
        "reward": rows + 1,
        "next.reward": None,
        "language_instruction": ["wipe"] * len(rows),
    }


def test_only_parts_that_the_main_column_lacks_are_appended(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    buffer = load(made(tmp_path, droid))
    assert buffer[11][STATE].tolist() == pytest.approx([11.1, 111.1, -11, 0, 61, 1])
    assert buffer[11]["action"].tolist() == [-11, -11]
    assert column(buffer[:], "next", "reward") == list(range(1, 13))
    assert buffer[3]["info", "velocity"].tolist() == [3, 103]
    assert (buffer[3]["info", "state.pose"], buffer[3]["info", "reward"]) == (53, 4)  # where older programs read them
    assert "observation.state already holds observation.state.gripper, observation.state.joints" in caplog.text
    assert "observation.velocity, action.gripper, language_instruction" in caplog.text.partition("not used")[2]
    assert not [record for record in caplog.records if record.levelno > logging.INFO]


def test_every_part_of_a_set_is_read_with_the_same_columns(tmp_path):
    source = Source(made(tmp_path, droid), LoadOptions(cameras=[]))
    pieces = [*source.episodes(source.parts()[:1]), *Source(tmp_path, LoadOptions(cameras=[])).stream()]
    assert [piece.observations[STATE].shape[1] for piece in pieces] == [6] * 4


def test_version_1_reads_the_columns_that_it_did(tmp_path):
    (piece,) = Source(made(tmp_path, droid), LoadOptions(cameras=[], reader_version=1)).episodes()
    assert (piece.observations[STATE].shape, ("next", "reward") in piece.columns) == ((12, 4), False)


def test_columns_override_every_guess(tmp_path):
    columns = {
        "observation": ["observation.state.pose", "observation.velocity"],
        "action": "observation.state.joints",
        "cost": "reward",
        "instruction": "language_instruction",
    }
    buffer = load(made(tmp_path, droid), columns=columns)
    assert (buffer[2][STATE].tolist(), buffer[2]["next", "reward"]) == ([52, 2, 102], -3)
    assert buffer[2]["action"].tolist() == pytest.approx([2.1, 102.1])
    assert (buffer.metadata["tasks"], set(column(buffer[:], "info", "task_index"))) == ({0: "wipe"}, {0})
    with pytest.raises(rlpipe.DataError, match=r"unknown column 'observation\.speed'"):
        load(tmp_path, columns={"observation": "observation.speed"})


@pytest.mark.parametrize(("role", "terminals"), [(None, []), ("timeout", []), ("terminal", [3, 4, 6, 7, 10, 11])])
def test_next_done_splits_episodes_only_if_asked(tmp_path, role, terminals):
    rows = load(write_lerobot(tmp_path, "v3.0", video=False), columns=role and {role: "next.done"})[:]
    assert (where(rows, "terminal"), int(rows["episode"].max()) + 1) == (terminals, 6 if role else 3)


@pytest.mark.parametrize("absent", [["frame_index"], ["timestamp"], ["frame_index", "timestamp", "episode_index"]])
def test_bookkeeping_columns_may_be_absent(tmp_path, absent):
    rows = load(made(tmp_path, lambda *_: dict.fromkeys(absent)))[:]
    assert (rows[STATE][:, 0].tolist(), where(rows, "timeout")) == (list(range(12)), [4, 7, 11])


def test_rows_without_a_frame_index_are_sorted_by_their_index(tmp_path):
    def backwards(columns, rows):
        return {name: values[::-1] for name, values in (columns | {"index": rows}).items()} | {"frame_index": None}

    assert load(made(tmp_path, backwards, "v3.0"))[:][STATE][:, 0].tolist() == list(range(12))


@pytest.mark.parametrize("names", [["a", "b"], [["a", "b"]], {"motors": ["a", "b"]}, {"b": 1, "a": 0}])
def test_joint_names_as_recorders_write_them(tmp_path, names):
    features = {"action": {"dtype": "float32", "names": names}, "observation.state": {"dtype": "", "names": ["state"]}}
    root = edit_info(write_lerobot(tmp_path, "v3.0", video=False), features)
    assert load(root).metadata["names"] == {"action": ["a", "b"]}


def test_groots_modality_file_names_joints_and_columns(tmp_path):
    root = made(tmp_path, lambda _, rows: {"hand": rows + 7})
    state = {"arm": {"start": 0, "end": 2}, "finger": {"start": 0, "end": 1, "original_key": "hand"}}
    (root / "meta/modality.json").write_text(json.dumps({"state": state}))
    buffer = load(root)
    assert buffer[1][STATE].tolist() == [1, 1, 8]
    assert buffer.metadata["names"] == {"observation/state": ["arm.0", "arm.1", "finger.0"]}


def test_a_column_that_no_row_can_hold_is_named(tmp_path, caplog):
    def edit(_, rows):
        odd = {"boxes": [[0.0] * int(row % 3) for row in rows], "mask": [{"bytes": b"\xff"}] * len(rows)}
        return odd | ({"late": rows} if rows[0] else {})

    assert set(load(made(tmp_path, edit))[0]["info"].keys()) == {"episode_index", "task_index", "timestamp"}
    assert all(f"{name!r} is left out" in caplog.text for name in ("boxes", "mask", "late"))


@pytest.mark.parametrize("bad", [np.nan, np.inf, None])
def test_a_part_that_is_not_finite_names_its_episode(tmp_path, bad):
    root = made(tmp_path, lambda _, rows: {"action.gripper": [bad if row == 6 else row for row in rows]})
    with pytest.raises(rlpipe.DataError, match=r"episode 1: 'action\.gripper' has NaN.*skip_damaged.*columns"):
        load(root)
    assert len(load(root, skip_damaged=True)) == 9


def test_the_fields_of_a_struct_are_parts(tmp_path):
    def edit(_, rows):
        return {"action": [{"arm": [row, -row], "hand": {"grip": 7.0}} for row in rows]}

    buffer = load(made(tmp_path, edit))
    assert (buffer[2]["action"].tolist(), list(buffer.metadata["parts"]["action"])) == (
        [2, -2, 7],
        ["action.arm", "action.hand.grip"],
    )


@pytest.mark.parametrize(
    ("name", "values", "is_warned"),
    [
        ("observation.state.force", lambda rows: pair(rows, np.nan), True),
        ("reward", lambda rows: [None] * (len(rows) - 1) + [1.0], True),
        ("action.base", lambda rows: None if rows[0] else rows, True),
        ("reward", lambda rows: pair(rows, 0), False),
        ("action.base", lambda rows: np.zeros((len(rows), 0)), False),
        ("raw_action", lambda rows: pair(rows, 0), False),
    ],
    ids=["unplugged", "sparse", "once", "two rewards", "empty", "no part"],
)
def test_a_guess_that_the_values_do_not_bear_out_is_not_made(tmp_path, caplog, name, values, is_warned):
    caplog.set_level(logging.INFO)
    row = load(made(tmp_path, lambda _, rows: {name: values(rows), "next.reward": None}))[1]
    assert (row[STATE].tolist(), row["action"].tolist(), "reward" in row["next"]) == ([1, 1], [-1, -1], False)
    assert f"not used: next.done, {name}" in caplog.text
    assert (f"{name!r} is not used, because most of its rows" in caplog.text) == is_warned


def test_columns_whose_names_collide_are_all_kept(tmp_path):
    def edit(_, rows):
        return {"observation.speed": rows + 1, "speed": rows + 2, "tasks": ["a"] * len(rows)}

    buffer = load(made(tmp_path, edit))
    assert (buffer[0]["info", "observation.speed"], buffer[0]["info", "speed"]) == (1, 2)
    assert (buffer.metadata["tasks"][1], buffer.metadata["text.tasks"]) == ("Close it", ["a"] * 12)


def instructions(buffer):
    return [buffer.metadata["tasks"][index] for index in column(buffer[:], "info", "task_index")]


@pytest.mark.parametrize("stored", [str, str.encode, lambda text: [text], None], ids=["text", "bytes", "list", "coded"])
def test_a_column_of_text_stands_in_for_the_list_of_tasks(tmp_path, stored):
    def edit(_, rows):
        texts = [f"tür {row // 8:.0f}" for row in rows]
        return {"prompt": list(map(stored, texts)) if stored else pa.array(texts).dictionary_encode()}

    (made(tmp_path, edit) / "meta/tasks.jsonl").unlink()
    assert instructions(load(tmp_path)) == ["tür 0"] * 8 + ["tür 1"] * 4


@pytest.mark.parametrize("has_index", [True, False])
def test_the_list_of_episodes_gives_instructions_that_are_nowhere_else(tmp_path, has_index):
    (made(tmp_path, lambda *_: {} if has_index else {"task_index": None}) / "meta/tasks.jsonl").unlink()
    lines = [{"episode_index": i, "length": length, "tasks": ["aba"[i]]} for i, length in enumerate([5, 3, 4])]
    (tmp_path / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert instructions(load(tmp_path)) == list("aaaaabbbaaaa")


def test_groots_annotation_counts_for_more_than_the_task_index(tmp_path):
    root = made(tmp_path, lambda _, rows: {"annotation.human.action.task_description": [1] * len(rows)})
    assert instructions(load(root)) == ["Close it"] * 12


def test_a_guessed_reward_does_not_keep_sets_from_being_joined(tmp_path, caplog):
    first = made(tmp_path / "a", lambda _, rows: {"reward": rows, "next.reward": None})
    rows = load([first, made(tmp_path / "b", lambda *_: {"next.reward": None})])[:]
    assert (len(rows), "reward" in rows["next"]) == (24, False)
    assert f"so those in {first} are left out" in caplog.text


def test_the_audit_shows_the_columns_that_it_read(tmp_path):
    facts = summary.facts(scan.audit(made(tmp_path, droid), columns={"action": ["action.gripper", "reward"]}))
    assert (facts["Action"], facts["Cameras"]) == ("action.gripper, reward", "observation.image")
