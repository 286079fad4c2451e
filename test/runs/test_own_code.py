"""An algorithm, a network or an encoder from outside the package goes wherever rlpipe's own go."""

import json
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import rlpipe
from helpers import (
    SMALL,
    At,
    arrays,
    assert_identical,
    command,
    fit,
    learned,
    need,
    point_data,
    roll_out,
    summary,
    write,
)
from rlpipe import RlpipeError
from rlpipe.objectives import Adam, Descend, Objective
from rlpipe.runs.evaluate import evaluate_run
from rlpipe.runs.folder import RunFolder
from rlpipe.runs.policy import open_policy

pytestmark = pytest.mark.heavy

ALGORITHM = """
from torch import nn

import rlpipe
from rlpipe.objectives import Adam, Descend, Objective


class Regression(Objective):
    def __init__(self, profile: rlpipe.Profile, *, width: int, lr: float) -> None:
        super().__init__()
        self.in_keys, self.lr = ["observation", "action"], lr
        self.net = nn.Sequential(nn.Linear(profile.observation_size, width), nn.SiLU(), nn.Linear(width, 1), nn.Tanh())
        self.policy = rlpipe.Policy(profile, self.net)

    def stages(self):
        return [Descend(self.loss, self.net, Adam(self.lr))]

    def loss(self, batch):
        error = self.net(self.policy.normalize(batch["observation"])) - self.policy.to_unit(batch["action"])
        return {"loss": error.square().mean()}
"""
EVALUATED = ("env.id=Point-v0", "eval.episodes=1", "eval.video=false")


class Mine(Objective):
    def __init__(self, profile, hidden=(4,), lr=0.01, activation=nn.Tanh):
        super().__init__()
        self.in_keys, self.lr = ["observation", "action"], lr
        sizes = (profile.observation_size,) + hidden  # noqa: RUF005, since this needs a tuple
        self.net = nn.Sequential(nn.Linear(*sizes), activation(), nn.Linear(hidden[-1], 1))
        self.policy = rlpipe.Policy(profile, self.net)

    def stages(self):
        return [Descend(self.loss, self.net, Adam(self.lr))]

    def loss(self, batch):
        return {"loss": (self.net(self.policy.normalize(batch["observation"])) - batch["action"]).square().mean()}


@pytest.fixture
def mine(tmp_path):
    def mine(objective, *overrides, name="run"):
        options = (*SMALL, *EVALUATED, *overrides, f"out={tmp_path / name}")
        rlpipe.fit(*options, data=write(tmp_path / "data.hdf5", point_data()), objective=objective)
        return tmp_path / name

    return mine


@pytest.mark.end_to_end
def test_one_file_goes_through_train_resume_eval_collect_and_export(tmp_path, monkeypatch):
    need("onnxruntime")
    import onnxruntime

    (tmp_path / "mine/algo").mkdir(parents=True)
    (tmp_path / "mine/outside_regression.py").write_text(ALGORITHM)
    (tmp_path / "mine/algo/regression.yaml").write_text("{_target_: outside_regression.Regression, width: 4, lr: 0.01}")
    write(tmp_path / "data.hdf5", roll_out("Pendulum-v1", lambda _, rng: rng.uniform(-2, 2, 1), 1))
    run = partial(command, "rlpipe", cwd=tmp_path)
    scored = ("env.id=Pendulum-v1", "eval.max_steps=10", *EVALUATED[1:])
    own = ("--config-dir", "mine", "algo._target_=outside_regression.Regression")

    def succeeds(*words):
        assert (done := run(*words)).returncode == 0, done.stderr

    succeeds("train", *own[:2], "algo=regression", "algo.width=6", "data.path=data.hdf5", *SMALL, *scored, "out=run")
    assert own[2] in run("eval", "run=run").stderr
    succeeds("train", "resume=run", "train.steps=30", *own)
    succeeds("eval", "run=run", *own)
    succeeds("collect", "run=run", "out=new.hdf5", "episodes=1", *own)
    succeeds("export", "run", "policy.onnx", *own)

    result = json.loads((tmp_path / "run/eval.json").read_text())
    assert (result["step"], result["return_mean"]) == (30, summary(tmp_path / "run")["eval"]["return_mean"])
    with pytest.raises(RlpipeError, match="objective="):
        rlpipe.load_policy(tmp_path / "run")
    assert "outside_regression" not in sys.modules
    monkeypatch.syspath_prepend(tmp_path / "mine")
    policy = rlpipe.load_policy(tmp_path / "run", objective=__import__("outside_regression").Regression)
    rows = rlpipe.load(tmp_path / "new.hdf5")[:].numpy()
    (exported,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"observation": rows["observation"]})
    np.testing.assert_allclose(exported, rows["action"], atol=1e-5)
    np.testing.assert_allclose(policy.act(rows["observation"][0]), rows["action"][0], atol=1e-6)


def test_settings_are_recorded_however_they_are_given(mine):
    ways = {
        "typed": (partial(Mine, hidden=(6,)), "algo.lr=0.5"),
        "partial": (partial(Mine, hidden=(6,), lr=0.5),),
        "function": (lambda profile: Mine(profile, (6,), 0.5),),
    }
    folders = [mine(*way, name=name) for name, way in ways.items()]
    for folder in folders:
        assert RunFolder(folder).recorded().algo == {"hidden": [6], "lr": 0.5, "activation": {"_class_": "Tanh"}}
        assert_identical(learned(folder), learned(folders[0]))


def test_the_class_alone_rebuilds_and_resumes_a_run_and_other_settings_are_refused(mine):
    folder = mine(partial(Mine, hidden=(6,), lr=0.5))
    for which in ("last", "best"):
        policy = rlpipe.load_policy(folder, which, objective=Mine)
        assert_identical(policy.module.actor[0].weight, learned(folder)["objective"]["net.0.weight"])
    for changed, key in (({"lr": 0.1}, "algo.lr"), ({"activation": nn.ReLU}, "algo.activation")):
        with pytest.raises(RlpipeError, match=f"{key}.* cannot change"):
            rlpipe.fit(f"resume={folder}", "train.steps=30", objective=partial(Mine, **changed))
    rlpipe.fit(f"resume={folder}", "train.steps=30", objective=Mine)
    assert_identical(learned(folder), learned(mine(partial(Mine, hidden=(6,), lr=0.5), "train.steps=30", name="whole")))


def test_a_command_evaluates_an_objective_from_python_once_it_is_named(mine, monkeypatch):
    monkeypatch.setattr(sys.modules["helpers"], "Mine", Mine, raising=False)
    folder = mine(partial(Mine, hidden=(6,)))
    with pytest.raises(RlpipeError, match=r"algo\._target_=MODULE\.NAME"):
        evaluate_run({"run": folder})
    again = evaluate_run({"run": folder, "algo._target_": "helpers.Mine"})
    assert again["return_mean"] == summary(folder)["eval"]["return_mean"]


def test_an_objective_is_made_once_and_held_out_rows_stay_out_of_its_normaliser(tmp_path):
    made, data = [], arrays([0, 2, 100, 102], timeouts=[1, 3])
    rlpipe.fit(*SMALL, f"out={tmp_path}", data=data, objective=lambda profile: made.append(Mine(profile)) or made[-1])
    assert (len(made), made[0].policy.normalize(torch.tensor([1.0]))) == (1, 0)


def test_a_setting_that_the_objective_does_not_take_is_named(mine, caplog):
    mine(Mine, "algo.expectile=0.5")
    assert "algo.expectile has no effect" in caplog.text
    with pytest.raises(RlpipeError, match=r"unknown setting 'algo\.rate'"):
        mine(Mine, "algo.rate=0.5", name="other")


class Average(nn.Module):
    def __init__(self, size=2):
        super().__init__()
        self.mix = nn.Linear(3, size)

    def forward(self, frames):
        return self.mix(frames.mean((-2, -1)))


def test_an_own_encoder_trains_and_loads_only_when_it_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["helpers"], "Average", Average, raising=False)
    frames = np.random.default_rng(0).integers(256, size=(12, 3, 8, 8), dtype=np.uint8)
    data = rlpipe.Recording(
        source="frames", **arrays(range(12), terminals=[5, 11]) | {"observations": {"images/top": frames}}
    )
    fit(f"out={tmp_path}", "train.steps=2", "encoder.name=helpers.Average", "+encoder.kwargs.size=5", data=data)
    for refused in (partial(rlpipe.load_policy, tmp_path), partial(rlpipe.fit, f"resume={tmp_path}", data=data)):
        with pytest.raises(RlpipeError, match=r"encoder\.name=helpers\.Average"):
            refused()
    policy = rlpipe.load_policy(tmp_path, encoder=Average)
    assert [each.mix.weight.shape for each in policy.modules() if isinstance(each, Average)] == [torch.Size([5, 3])]
    assert rlpipe.fit(f"resume={tmp_path}", "train.steps=3", "encoder.name=helpers.Average", data=data)["steps"] == 3


class Fourier(Objective):
    """Its arguments are loose, and two of its constants are no part of its weights."""

    def __init__(self, profile, activation=nn.Tanh, **options):
        super().__init__()
        self.in_keys, self.net = ["observation", "action"], nn.Linear(2, 1)
        shift = torch.randn(2) * options.get("gain", 1) + profile.observation_mean
        self.policy = rlpipe.Policy(profile, nn.Sequential(activation(), self.net))
        self.policy.module.actor.register_forward_pre_hook(lambda _, inputs: inputs[0] + shift)

    def stages(self):
        return [Descend(lambda batch: self.net(batch["observation"]).square().mean(), self.net, Adam(0.01))]


def fourier(profile, gain=1):
    return Fourier(profile, gain=2 * gain)


@pytest.mark.parametrize("factory", [Fourier, fourier])
def test_a_rebuilt_policy_is_the_trained_one_or_is_refused(tmp_path, monkeypatch, factory):
    trained, state = [], np.ones(2)
    keep = At(2, lambda trainer: trained.append(trainer.objective.policy.act(state)))
    options = (*SMALL, "train.steps=2", f"data.path={write(tmp_path / 'data.hdf5', point_data())}", "seed=3")
    rlpipe.fit(*options, f"out={tmp_path / 'run'}", objective=partial(factory, gain=0.1), hooks=[keep])
    assert rlpipe.load_policy(tmp_path / "run", objective=factory).act(state) == trained[0]

    monkeypatch.setattr(sys.modules["helpers"], "factory", factory, raising=False)
    named = {"algo._target_": "helpers.factory"}
    assert open_policy(tmp_path / "run", "last", named)[0].act(state) == trained[0]
    assert rlpipe.fit(f"resume={tmp_path / 'run'}", "train.steps=3", "algo._target_=helpers.factory")["steps"] == 3

    rlpipe.fit(*options, f"out={tmp_path / 'relu'}", objective=partial(Fourier, activation=nn.ReLU))
    with pytest.raises(RlpipeError, match=r"algo\.activation.* cannot change"):
        rlpipe.load_policy(tmp_path / "relu", objective=factory)


def test_a_resume_refuses_a_setting_that_was_left_to_its_default(tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["helpers"], "Mine", Mine, raising=False)
    options = (*SMALL, "algo=bc", "algo._target_=helpers.Mine", "~algo.hidden", "~algo.lr", "train.steps=1")
    rlpipe.fit(*options, f"out={tmp_path}", data=point_data())
    with pytest.raises(RlpipeError, match=r"algo\.lr cannot change"):
        rlpipe.fit(f"resume={tmp_path}", "algo._target_=helpers.Mine", "+algo.lr=0.5", data=point_data())
