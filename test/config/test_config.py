"""Settings, presets, and mistakes that are caught before training."""

import re
import sys

import numpy as np
import pytest
import torch

import rlpipe
from helpers import ALGORITHMS, ROOT, compose_once, point_data, summary, write
from rlpipe.config.compose import compose, dotted, explain, use_config_dir
from rlpipe.config.settings import RECORDED_ONLY, matches


def test_tasks_bring_their_environment_and_published_settings_and_overrides_win():
    assert (compose([]).task, compose([]).algo_name) == ("walker2d-demo", "iql")
    main = compose(["task=walker2d-medium-replay-v2"])
    assert (main.train.steps, main.algo["expectile"], main.algo["beta"]) == (10**6, 0.7, 3)
    maze = compose(["algo.beta=1", "task=antmaze-large-play-v2", "train.steps=1e5"])
    assert (maze.train.steps, maze.algo["expectile"], maze.algo["beta"]) == (10**5, 0.9, 1)
    assert (main.env.id, maze.env.id) == ("rlpipe/D4RL-Walker2d-v0", "rlpipe/D4RL-AntMaze-Large-v0")
    assert compose([]).env.id == "Walker2d-v4"  # stored runs of the first demo must resume
    assert compose(["task=pen-human-v1"]).eval.max_steps == 100


@pytest.mark.parametrize("more", ["", "+env.kwargs.g=9", "seed=${train.steps}", "env.id=[A-v0,B-v0] amp=bf16"])
def test_the_tests_shortcut_composes_as_hydra_does(more):
    overrides = ["algo.beta=1", "task=antmaze-large-play-v2", "train.steps=1e2", "algo.hidden=[4]", *more.split()]
    assert compose_once(overrides) == compose(overrides)


@pytest.mark.heavy
def test_the_docs_explain_every_setting():
    page = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    for algo in ALGORITHMS:
        keys = dotted(compose_once(["task=custom", f"algo={algo}"]).model_dump(exclude={"algo_name"}))
        names = [key.removeprefix("data.columns.") for key in keys if not matches(key, RECORDED_ONLY)]
        assert [name for name in names if f"`{name}`" not in page] == []


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("task=walker-medium-replay-v2", "unknown task 'walker-medium-replay-v2'. Nearest: walker2d-medium-replay-v2"),
        ("algo=td3bc", "unknown algorithm 'td3bc'. Nearest: td3_bc"),
        ("train.step=5", "unknown setting 'train.step'. Nearest: train.steps"),
        ("algo=bc algo.actor_lr=1", "Nearest: algo.lr"),
        ("train.steps=-1", "train.steps=-1: input should be greater than or equal to 0"),
        ("train.batch_size=many", "train.batch_size=many: input should be a valid integer"),
        ("amp=fp8", "amp=fp8: input should be a valid boolean"),
        ("walker2d", "cannot read 'walker2d'. Write KEY=VALUE"),
        ("device=gpu", "device=gpu"),
        ("device=cuda:99", "no such GPU"),
        ("algo.expectile=7", "algo.expectile=7: input should be less than or equal to 1"),
        ("+algo.betta=1", "algo.betta=1: unexpected keyword argument"),
        ("algo._target_=os.getcwd", "not a subclass"),
        ("data.path=null", "task=custom needs data.path"),
        ("data.path=absent.hdf5", "absent.hdf5: no such file"),
        ("env.id=Absent-v0", "cannot make the environment 'Absent-v0'"),
        ("env.id=Pendulum-v1", "its observations have shape (2,), and Pendulum-v1's shape (3,)"),
        ("env.id=PointDiscrete-v0", "discrete actions must be whole numbers from 0 to 1, but row 0"),
        ("env.id=FrozenLake-v1", "and FrozenLake-v1's shape (16,)"),
        ("action.low=[0,0]", "action.low has 2 values, but an action has 1"),
        ("action.low=3 action.high=1", "lies above"),
        ("init=absent", "no such run folder"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(train, tmp_path, overrides, message):
    with pytest.raises(rlpipe.RlpipeError, match=re.escape(message)):
        train(*overrides.split())
    assert not (tmp_path / "run").exists()


def test_a_folder_that_holds_a_run_is_not_overwritten(train):
    train()
    with pytest.raises(rlpipe.RlpipeError, match=r"already holds a run.*resume="):
        train()


def test_discrete_actions_saved_as_floats_follow_the_environment_and_only_bc_takes_them(train, tmp_path):
    path = write(
        tmp_path / "choices.hdf5", point_data() | {"actions": (point_data()["actions"] > 0).astype(np.float32)}
    )
    options = (f"data.path={path}", "env.id=PointDiscrete-v0", "eval.video=false")
    with pytest.raises(rlpipe.DataError, match="iql needs continuous actions"):
        train(*options)
    assert rlpipe.load_policy(train("algo=bc", *options))(torch.zeros(3, 2)).dtype == torch.int64


def test_configured_bounds_win_and_actions_outside_them_get_a_warning(train, caplog):
    policy = rlpipe.load_policy(train("env.id=Point-v0", "eval.episodes=0", "action.low=0"))
    assert policy.to_unit(torch.tensor([[0.0], [2.0]])).tolist() == [[-1], [1]]
    assert "lie outside the policy's bounds of 0 to 2" in caplog.text


@pytest.mark.parametrize("name", ["José's run, (2)", "a=b [x]", "123", "back\\slash"])
def test_any_folder_name_works(train, name):
    assert rlpipe.fit(f"resume={train(name=name)}")["out"].endswith(name)


@pytest.mark.d4rl
def test_a_task_without_a_simulator_trains_and_says_so(train, real_files, caplog):
    folder = train("task=kitchen-mixed-v0", f"data.path={real_files / 'antmaze-umaze-v0.hdf5'}")
    assert "no score: kitchen-mixed-v0 has no matching simulator" in caplog.text
    assert summary(folder)["eval"] == {"episodes": 0}


def test_a_missing_launcher_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "hydra_plugins.hydra_submitit_launcher", None)
    with pytest.raises(rlpipe.RlpipeError, match=r"pip install '\.\[slurm\]'"):
        explain(Exception("In 'hydra/launcher/slurm': Could not load 'hydra/launcher/submitit_slurm'."), [])


def test_only_the_config_dir_flag_is_taken_out_of_a_command(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [])
    for flag in (["--config-dir", str(tmp_path)], [f"--config-dir={tmp_path}"]):
        others, (search_path,) = use_config_dir(["-c", "job", *flag, "seed=1"])
        assert (others, str(tmp_path) in search_path) == (["-c", "job", "seed=1"], True)
