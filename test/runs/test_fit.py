"""`rlpipe.fit` inside another program: what it takes, what it leaves alone, and what it says about mistakes."""

import contextlib
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
import torch

import rlpipe
from helpers import (
    At,
    Crash,
    Point,
    arrays,
    assert_identical,
    composing_once,
    crash,
    fit,
    learned,
    point_data,
    summary,
    write,
)
from recordings import write_aloha
from rlpipe import RlpipeError
from rlpipe.runs.evaluate import evaluate_run
from rlpipe.runs.folder import RunFolder

DATA = arrays(range(40), timeouts=range(9, 40, 10))
FEW = ("train.steps=3", "eval.episodes=1", "eval.video=false")


@pytest.fixture
def small(tmp_path):
    def small(*overrides, name="run", data=DATA, **options):
        fit(f"out={tmp_path / name}", "train.steps=3", *overrides, data=data, **options)
        return tmp_path / name

    return small


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.heavy
def test_arrays_a_buffer_and_a_path_give_one_run_and_the_path_is_recorded(small, tmp_path):
    expected = learned(small())
    assert_identical(learned(small(name="buffer", data=rlpipe.load(DATA))), expected)
    assert_identical(learned(small(name="path", data=write(tmp_path / "data.hdf5", DATA))), expected)
    assert rlpipe.fit(f"resume={tmp_path / 'path'}", "train.steps=4")["steps"] == 4
    with pytest.raises(RlpipeError, match=r"given in Python.*data="):
        rlpipe.fit(f"resume={tmp_path / 'run'}", "train.steps=4")


@pytest.mark.heavy
def test_data_settings_apply_to_arrays_and_warn_for_a_buffer(small, caplog):
    assert summary(small("data.exclude_episodes=[0]"))["dataset"]["rows"] == 30
    assert not warnings(caplog)
    small("data.time_limit=5", name="buffer", data=rlpipe.load(DATA))
    assert "data.time_limit does not apply" in warnings(caplog)[0]


@pytest.mark.heavy
def test_an_env_function_scores_and_collects_as_its_id_does(small):
    options = (*FEW, "online.steps=8")
    named = small(*options, "env.id=Point-v0", data=point_data())
    made = small(*options, name="made", data=point_data(), env=lambda: gymnasium.wrappers.TimeLimit(Point(), 20))
    assert_identical(learned(made), learned(named))
    assert (summary(made)["eval"], summary(made)["env"]) == (summary(named)["eval"], "Point")
    assert evaluate_run({"run": made, "env.id": "Point-v0"})["return_mean"] == summary(made)["eval"]["return_mean"]
    with pytest.raises(RlpipeError, match=r"made in Python.*env="):
        rlpipe.fit(f"resume={made}", data=point_data())
    with pytest.raises(RlpipeError, match="must be a function"):
        small(name="instance", env=Point())


def random_state():
    _, key, *place = np.random.get_state()  # noqa: NPY002
    return random.getstate(), key.tolist(), place, torch.get_rng_state().tolist()


def test_the_callers_random_state_stays_also_after_an_error(small):
    before = random_state()
    rlpipe.load_policy(small())
    with pytest.raises(Crash):
        small(name="broken", hooks=[At(1, crash)])
    assert random_state() == before


@pytest.mark.heavy
def test_fits_in_threads_equal_a_lone_one_while_policies_load(small):
    alone = small("algo=td3_bc")

    def work(name):
        folder = small("algo=td3_bc", name=name)
        for _ in range(10):
            rlpipe.load_policy(folder)
        return folder

    with composing_once(), ThreadPoolExecutor(3) as pool:  # the threads' own patches may end in any order
        for folder in pool.map(work, "abc"):
            assert_identical(learned(folder), learned(alone))


@contextlib.contextmanager
def float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.heavy
def test_the_callers_modes_change_nothing(small):
    expected = learned(small())
    for number, mode in enumerate([torch.no_grad(), torch.inference_mode(), float64(), torch.autocast("cpu")]):
        with mode:
            policy = rlpipe.load_policy(folder := small(name=str(number)))
        assert_identical(learned(folder), expected)
        assert policy.act(np.zeros(1)).dtype == np.float32


@pytest.mark.heavy
@pytest.mark.parametrize("share", ["0.5", "null"])
def test_held_out_rows_stay_out_of_the_statistics(small, caplog, share):
    """RandomState(0) puts the second of two episodes first, so that one is held out."""
    data = arrays([0, 2, 100, 102], timeouts=[1, 3])
    policy = rlpipe.load_policy(small("algo=bc", f"data.holdout={share}", data=data))
    assert policy.normalize(torch.tensor([1.0])) == 0
    assert policy.from_unit(torch.tensor([[-1.0], [1]])).flatten().tolist() == [-1, 0]
    assert not warnings(caplog)


@pytest.mark.heavy
def test_held_out_files_stay_out_of_the_statistics(small, tmp_path):
    files = [write(tmp_path / f"{first}.hdf5", arrays([first, first + 2], timeouts=[1])) for first in (0, 100)]
    assert rlpipe.load_policy(small("algo=bc", "data.window=1", data=files)).normalize(torch.tensor([1.0])) == 0


def test_an_offline_policy_picks_only_logged_actions(small):
    data = DATA | {"actions": np.array([3, 7] * 20), "rewards": -np.ones(40)}
    policy = rlpipe.load_policy(small("algo=dqn", data=data))
    assert {policy.act(np.array([value])) for value in range(-100, 100, 5)} <= {3, 7}


def test_every_setting_with_nothing_to_act_on_is_named(small, caplog):
    unused = (
        "+env.kwargs.g=9 stop.at_most=0 data.window_steps=5 data.best_discount=0.5 data.image_size=8 encoder.shift=2"
    )
    unused += " replay.beta=0.1 online.envs=2 eval.agents=2 eval.episodes=3 log.project=mine cuda.table=host"
    small(*unused.split(), "eval.video=false", "replay.alpha=0.6", "train.clip=1")
    named = {message.split()[0] for message in warnings(caplog)}
    assert named == {each.lstrip("+").partition("=")[0] for each in unused.split()}


@pytest.mark.heavy
@pytest.mark.parametrize("key", ["train.steps", "train.warmup", "online.steps", "data.time_limit", "algo.policy_delay"])
def test_a_huge_integer_is_refused_by_name(small, key):
    for number in (10**30, "9" * 5000):
        with pytest.raises(RlpipeError, match=re.escape(key)):
            small("algo=td3_bc", f"{key}={number}")


@pytest.mark.heavy
def test_messages_give_the_true_cause(small, tmp_path):
    with pytest.raises(RlpipeError, match="share of the episodes and not a count"):
        small("data.holdout=5")
    with pytest.raises(RlpipeError, match="for imitation alone, by the validation loss"):
        rlpipe.load_policy(small("data.holdout=0.25"), "best")
    for name in ("checkpoints/theirs.pt", "config.yaml"):
        (other := tmp_path / name[:3] / name).parent.mkdir(parents=True)
        other.write_text("model: theirs")
        with pytest.raises(RlpipeError, match="no run to resume"):
            small(name=name[:3])


def test_the_advice_to_add_an_environment_works_on_resuming(small):
    resume = (f"resume={small(data=point_data())}", "online.steps=4", "eval.episodes=0")
    with pytest.raises(RlpipeError, match=r"Add env\.id"):
        rlpipe.fit(*resume, data=point_data())
    assert rlpipe.fit(*resume, "env.id=Point-v0", data=point_data())["online"]["env_steps"] == 4


@pytest.mark.heavy
def test_pretrained_weights_are_recorded_by_their_whole_path_and_may_move(small, tmp_path, monkeypatch):
    class Early(rlpipe.Hook):
        on_start = staticmethod(crash)

    loaded = []
    monkeypatch.setattr("rlpipe.networks.vision.Backbone.load_pretrained", lambda _, path, *__: loaded.append(path))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Crash):
        small("algo=act_small", "algo.pretrained=weights.pth", data=write_aloha(tmp_path / "data"), hooks=[Early()])
    monkeypatch.chdir("data")
    for moved in ((), ("algo.pretrained=../moved.pth",)):
        with pytest.raises(Crash):
            rlpipe.fit("resume=../run", *moved, hooks=[Early()])
    assert loaded == [str(tmp_path / name) for name in ("weights.pth", "weights.pth", "moved.pth")]


def test_a_run_that_cannot_be_written_to_is_still_evaluated(small, monkeypatch, caplog):
    folder = small(*FEW, "env.id=Point-v0", data=point_data())
    monkeypatch.setattr(os, "access", lambda *_: False)  # the tests may run as root, who can write anywhere
    assert not RunFolder(folder).is_writable()
    assert evaluate_run({"run": folder})["return_mean"] == summary(folder)["eval"]["return_mean"]
    assert "not saved" in caplog.text
    assert not (folder / "eval.json").exists()
