import logging

import numpy as np
import pytest

import rlpipe
from rlpipe.formats.reader import ReadOptions
from rlpipe.formats.roles import ColumnRoles
from rlpipe.formats.selection import select_columns

ARRAYS = {
    "arm": np.array([[1.0, 2], [3, 4]]),
    "grip": np.array([5, 6], np.uint8),
    "pose": np.arange(8.0).reshape(2, 2, 2),
    "command": np.array([[7.0, 8], [9, 10]]),
    "reward": np.array([0.0, 1]),
    "going": np.array([True, False]),
    "text": [b"lift", "drop"],
}


def select(given=None, options=None, **changes):
    arguments = {
        "observed": {"state": ["arm", "grip"], "environment_state": ["pose"]},
        "own": ColumnRoles(action=("command",), reward="reward", instruction="text"),
        "cameras": {"top": "rgb"},
    }
    return select_columns("set", ARRAYS, ColumnRoles.of(given), options or ReadOptions(), **arguments | changes)


def test_the_readers_choice_is_joined_recorded_and_logged_once(caplog):
    caplog.set_level(logging.INFO)
    select(options=(options := ReadOptions()))
    recording = select(options=options, names={"arm": ["pan", "lift"]}).recording("set", ARRAYS, metadata={"fps": 5})
    assert recording.observations["state"].tolist() == [[1, 2, 5], [3, 4, 6]]
    assert recording.observations["environment_state"].shape == (2, 2, 2)
    assert {name: info.tolist() for name, info in recording.infos.items()} == {"going": [1, 0], "task_index": [0, 1]}
    assert recording.metadata == {
        "fps": 5,
        "tasks": {0: "lift", 1: "drop"},
        "names": {"observation/state": ["pan", "lift", "grip"]},
        "parts": {
            "observation/state": {"arm": 2, "grip": 1},
            "observation/environment_state": {"pose": 4},
            "action": {"command": 2},
        },
        "columns": {
            "observation": ["arm", "grip", "pose"],
            "action": ["command"],
            "reward": ["reward"],
            "instruction": ["text"],
            "cameras": ["rgb"],
        },
    }
    assert caplog.messages == [
        "set: state: arm + grip; environment_state: pose; action: command; reward: reward; instruction: text; "
        "cameras: rgb; not used: going"
    ]


def test_the_users_roles_replace_the_readers():
    given = {"observation": ["grip", "pose"], "action": ["command", "grip"], "cost": "grip", "not_terminal": "going"}
    recording = select(given).recording("set", ARRAYS, dones=np.ones(2))
    assert {name: part.tolist() for name, part in recording.observations.items()} == {
        "state": [[5, 0, 1, 2, 3], [6, 4, 5, 6, 7]]
    }
    assert recording.actions.tolist() == [[7, 8, 5], [9, 10, 6]]
    assert (recording.rewards.tolist(), recording.terminals.tolist(), recording.dones) == ([-5, -6], [0, 1], None)
    assert {"arm", "reward"} <= recording.infos.keys()


def test_equal_names_in_two_columns_are_told_apart():
    names = select({"action": ["arm", "command"]}, names={"arm": ["x", "y"], "command": ["x", "y"]}).metadata["names"]
    assert names["action"] == ["arm.x", "arm.y", "command.x", "command.y"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"action": "comand"}, "action: unknown column 'comand'. Nearest: command"),
        ({"observation": "rgb"}, "cannot be the camera 'rgb'"),
        ({"observation": "text"}, "cannot be 'text'"),
        ({"observation": "depth"}, "cannot be 'depth', because it holds depth"),
        ({"reward": "arm"}, "one value per row, but 'arm' has 2"),
    ],
)
def test_a_column_that_cannot_play_its_role_is_named(given, message):
    with pytest.raises(rlpipe.DataError, match=message):
        select(given, left_out={"depth": "it holds depth"})


def test_nothing_is_ignored_without_a_word(caplog):
    select({"order": "grip"}, left_out={"depth": "it holds depth"})
    assert "order is ignored" in caplog.text
    assert "'depth' is left out, because it holds depth" in caplog.text
    with pytest.raises(rlpipe.DataError, match=r"missing key 'action'\. Found: arm, command.*data\.columns\.action"):
        select(own=ColumnRoles())
