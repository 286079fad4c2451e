import numpy as np
import pytest

import rlpipe
from helpers import column, fit, need, where
from rlpipe.config.compose import compose
from rlpipe.runs.ogbench_data import collect_ogbench
from rlpipe.tasks import TASKS


def write(path, positions, finals, **changes):
    qpos = np.array(positions, np.float32)
    arrays = {"observations": qpos, "actions": -qpos, "terminals": np.isin(range(len(qpos)), finals), "qpos": qpos}
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(path, **{name: each for name, each in (arrays | changes).items() if each is not None})
    return path


def test_a_terminal_row_is_a_final_observation_and_a_timeout(tmp_path, caplog):
    rows = rlpipe.load(write(tmp_path / "any.npz", [[n] for n in range(8)], [2, 3]))[:]
    assert (column(rows, "observation"), column(rows, "next", "observation")) == ([0, 1, 4, 5, 6], [1, 2, 5, 6, 7])
    assert (where(rows, "timeout"), where(rows, "terminal")) == ([1, 4], [])
    assert ("next", "reward") not in rows.keys(True)
    assert "ends inside an episode" in caplog.text


def test_other_archives_read_as_before_and_faults_are_named(tmp_path):
    rows = rlpipe.load(write(tmp_path / "a-v0.npz", [[0], [1], [2]], [2], rewards=np.ones(3)))[:]
    assert (len(rows), where(rows, "terminal")) == (3, [2])
    plain = write(tmp_path / "mine.npz", [[0], [1], [2]], [2], qpos=None)
    with pytest.raises(rlpipe.DataError, match="rewards"):
        rlpipe.load(plain)
    assert len(rlpipe.load(plain, format="ogbench")) == 2
    for changes, message in (
        ({"actions": np.ones((2, 1))}, "'actions' has the shape"),
        ({"terminals": np.arange(3)}, "one flag"),
    ):
        with pytest.raises(rlpipe.DataError, match=message):
            rlpipe.load(write(tmp_path / "bad.npz", [[0], [1], [2]], [2], **changes))


def test_names_find_ogbenchs_own_cache_and_success_is_a_terminal_inside_the_episode(tmp_path, monkeypatch):
    need("ogbench")
    monkeypatch.setenv("HOME", str(tmp_path))
    path = [[0, 0], [20, 20.9], [20, 20], [20, 21.1], [20, 20]]  # the first task's goal is at (20, 20)
    write(tmp_path / ".ogbench/data/pointmaze-medium-navigate-v0.npz", path, [4])
    write(tmp_path / ".ogbench/data/pointmaze-medium-navigate-v0-val.npz", path[1:], [3])
    rows = rlpipe.load("pointmaze-medium-navigate-singletask-task1-v0")[:]
    assert (column(rows, "next", "reward"), where(rows, "terminal")) == ([-1, 0, 0, -1], [1, 2])
    assert (column(rows, "episode"), where(rows, "timeout")) == ([0] * 4, [3])
    assert column(rlpipe.load("pointmaze-medium-navigate-singletask-v0-val")[:], "next", "reward") == [0, 0, -1]
    with pytest.raises(rlpipe.DataError, match=r"ogbench/antmaze-large-stitch-v0\.npz and put it in"):
        rlpipe.load("antmaze-large-stitch-singletask-v0")


def test_every_name_has_the_packages_simulator_and_limit_and_no_preset_of_d4rls():
    need("ogbench")
    import gymnasium

    rlpipe.make_env("pointmaze-medium-navigate-v0").close()
    tasks = [task for task in TASKS.values() if task.is_ogbench]
    assert (len(tasks), len({task.file_name for task in tasks})) == (47 * 7, 47)
    for task in tasks:
        assert gymnasium.spec(task.env.id.removeprefix("ogbench/")).max_episode_steps == task.step_limit
    settings = compose(["task=antmaze-large-navigate-singletask-v0", "algo=iql"])
    assert (settings.algo["reward_shift"], settings.eval.episodes) == (0, 50)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "name",
    ["pointmaze-teleport-stitch-v0", "cube-single-play-v0", pytest.param("scene-play-v0", marks=pytest.mark.slow)],
)
def test_a_seed_repeats_the_start_and_the_goal(name):
    need("ogbench")
    before = np.random.get_state()  # noqa: NPY002
    with rlpipe.make_env(name) as env:
        first, other, again = ((each[0], each[1]["goal"]) for each in (env.reset(seed=seed) for seed in (1, 2, 1)))
    np.testing.assert_array_equal(again, first)
    assert not np.array_equal(other, first)
    np.testing.assert_equal(np.random.get_state(), before)  # noqa: NPY002


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["pointmaze-medium-stitch", pytest.param("cube-single-play", marks=pytest.mark.slow)])
def test_collected_data_loads_as_the_packages_loader_loads_it(tmp_path, monkeypatch, name):
    need("ogbench")
    monkeypatch.setenv("RLPIPE_HOME", str(tmp_path))
    (tmp_path / "ogbench").mkdir()
    settings = {
        "task": f"{name}-v0",
        "out": str(tmp_path / f"ogbench/{name}-v0.npz"),
        "episodes": 12 if "maze" in name else 1,
    }
    collect_ogbench(settings)
    import ogbench

    task = f"{name}-singletask-task3-v0"
    _, *parts = ogbench.make_env_and_datasets(task, str(tmp_path / "ogbench"))
    for suffix, theirs in zip(("", "-val"), parts, strict=True):
        rows = rlpipe.load(task + suffix)[:]
        keys = {"observations": "observation", "actions": "action", "next_observations": ("next", "observation")}
        for own, key in (keys | {"rewards": ("next", "reward"), "terminals": ("next", "timeout")}).items():
            np.testing.assert_array_equal(rows[key].squeeze(-1), theirs[own])
        np.testing.assert_array_equal(~rows["next", "terminal"][:, 0], theirs["masks"])
    assert np.ptp(parts[0]["observations"], axis=0).max() > 1
    with pytest.raises(rlpipe.RlpipeError, match="exists"):
        collect_ogbench(settings)


@pytest.mark.heavy
def test_success_is_reported_for_each_of_the_five_goals(tmp_path):
    need("ogbench")
    data = write(tmp_path / "maze.npz", np.linspace([0, 0], [1, 1], 20), [19])
    options = (
        "task=pointmaze-medium-navigate-v0",
        "algo=gcbc",
        f"data.path={data}",
        "eval.episodes=2",
        "eval.max_steps=3",
    )
    scores = fit(*options, "train.steps=1", "eval.video=false", f"out={tmp_path / 'run'}")["eval"]
    assert (scores["episodes"], scores["success_rate"]) == (10, 0)
    assert list(scores["envs"]) == [f"ogbench/pointmaze-medium-goal{goal}-v0" for goal in range(1, 6)]
