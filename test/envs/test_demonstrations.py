"""Scripted demonstrations, and what `collect` leaves when it is stopped."""

import signal
import sys
from contextlib import nullcontext

import h5py
import numpy as np
import pytest
import torch

import forked
import rlpipe
from helpers import need, read, write
from rlpipe.cli import collect
from rlpipe.envs.observing import robot_in
from rlpipe.envs.sims.aloha import Aloha
from rlpipe.runs.demonstrations import demonstrate

TASK = "aloha_sim_transfer_cube_scripted"


@pytest.fixture(autouse=True)
def simulator():
    need("gym_aloha")


@pytest.fixture
def record(monkeypatch, tmp_path):
    """Record three episodes with a script of two steps that fails from most starts. `record.tried` has the starts."""

    def run_script(_, seed):
        record.tried.append(seed)
        return None if seed % 3 else np.random.default_rng(seed).uniform(-1, 1, (2, 14)).astype(np.float32)

    def record(name="out", **changes):
        record.tried.clear()
        return demonstrate({"task": TASK, "out": str(tmp_path / name), "episodes": 3, "cameras": []} | changes)[2]

    record.tried = []
    monkeypatch.setattr(Aloha, "run_script", run_script)
    monkeypatch.setattr(Aloha, "render_camera", lambda _, camera, size: np.full((*size, 3), (9, 0, 0), np.uint8))
    return record


def contents(folder):
    return {path.name: read(path) for path in folder.iterdir()}


@pytest.mark.heavy
def test_a_demonstration_succeeds_when_replayed_from_its_stored_poses(tmp_path):
    demonstrate({"task": TASK, "out": str(tmp_path), "episodes": 1, "cameras": []})
    rows = rlpipe.load(tmp_path)[:]
    assert rows["observation", "environment_state"].shape == (400, 7)
    with rlpipe.make_env(TASK, cameras=[]) as env:
        env.reset(seed=0)
        robot_in(env).physics.data.qpos[-7:] = rows["observation", "environment_state"][0]
        robot_in(env).physics.forward()
        steps = [env.step(action) for action in rows["action"].numpy()]
    assert (steps[-1][1], steps[-1][4]["is_success"]) == (4, True)
    states = torch.tensor(np.array([step[0]["state"] for step in steps[:50]]))
    torch.testing.assert_close(states, rows["observation", "state"][1:51], atol=1e-4, rtol=0)


def test_the_script_inserts_the_peg():
    with rlpipe.make_env("aloha_sim_insertion_scripted", cameras=[]) as env:
        robot = robot_in(env)
        assert robot.run_script(0).shape == (400, 14)
        assert robot.task.get_reward(robot.physics) == 4


def test_demonstrations_have_alohas_layout(record, tmp_path):
    record(episodes=1, cameras=None, image_size=[6, 8])
    with h5py.File(tmp_path / "out/episode_0.hdf5") as file:
        assert file.attrs["sim"]
        assert {file[name].shape for name in ("action", "observations/qpos", "observations/qvel")} == {(2, 14)}
        assert file["observations/images/top"].shape == (2, 6, 8, 3)
    assert rlpipe.load(tmp_path / "out")[1]["observation", "images", "top"][:, 0, 0].tolist() == [9, 0, 0]


def test_a_collection_continues_with_the_episodes_of_an_unbroken_one(record, tmp_path):
    tries, starts = record("whole"), list(record.tried)
    done = record(episodes=1)
    for litter in (".episode_1.hdf5.part", ".episode_7.hdf5.part", ".episodes.lock"):  # as kills leave them
        (tmp_path / "out" / litter).write_bytes(b"cut")
    assert (record(), record.tried) == (tries, starts[done:])
    assert tries == len(starts) > 3
    np.testing.assert_equal(contents(tmp_path / "out"), contents(tmp_path / "whole"))
    (tmp_path / "out/episode_1.hdf5").unlink()
    assert record() == tries
    np.testing.assert_equal(contents(tmp_path / "out"), contents(tmp_path / "whole"))


def test_episodes_of_other_settings_or_tools_are_not_mixed_in(record, tmp_path):
    record(episodes=2)
    write(tmp_path / "foreign/episode_0.hdf5", read(tmp_path / "out/episode_0.hdf5"))
    for changes, message in [
        ({"seed": 1}, "made with seed=0, not 1"),
        ({"cameras": ["top"]}, "made with cameras={}, not {'top'"),
        ({"episodes": 1}, "beyond the 1 that are wanted, such as episode_1.hdf5"),
        ({"name": "foreign"}, "episode_0.hdf5 is not from this command"),
    ]:
        with pytest.raises(rlpipe.RlpipeError, match=f"already holds episodes.*{message}"):
            record(**changes)
    assert sorted(contents(tmp_path / "out")) == ["episode_0.hdf5", "episode_1.hdf5"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_whole_episodes_and_nothing_else(record, tmp_path, monkeypatch, number):
    def extra_columns(_):
        if (tmp_path / ".episode_1.hdf5.part").exists():
            signal.raise_signal(number)
        return {}

    monkeypatch.setattr(Aloha, "extra_columns", extra_columns)
    monkeypatch.setattr(collect, "as_command", nullcontext)  # it would take over the logging
    monkeypatch.setattr(sys, "argv", ["collect", f"task={TASK}", f"out={tmp_path}", "cameras=[]"])
    with pytest.raises(SystemExit, match=str(128 + number)):
        collect.main()
    assert list(contents(tmp_path)) == ["episode_0.hdf5"]


@pytest.mark.end_to_end
def test_a_signal_leaves_nothing_of_a_policys_recording(train, tmp_path):
    run, out = train("algo=bc", "eval.episodes=0"), tmp_path / "out/rows.hdf5"
    arguments = (f"run={run}", f"out={out}", "episodes=1", "env.id=helpers:Point-v0")
    result = forked.run("killed", "SIGTERM", out, "rlpipe.collect", *arguments)
    assert (result.returncode, list(out.parent.iterdir())) == (128 + signal.SIGTERM, []), result.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"task": "pusht"}, "no script for task=pusht"), ({"cameras": ["up"]}, "no camera 'up'"), ({"episodes": 0}, "ep")],
)
def test_a_mistake_leaves_no_folder(record, tmp_path, changes, message):
    with pytest.raises(rlpipe.RlpipeError, match=message):
        record(**changes)
    assert not (tmp_path / "out").exists()
