"""Resuming a run, and starting from its weights."""

import json
import math
import shutil
import signal

import numpy as np
import pytest
import torch
import yaml

import rlpipe
from fixtures.make_runs import actions
from helpers import (
    ONE_PER_CLASS,
    ROOT,
    At,
    Crash,
    arrays,
    assert_identical,
    crash,
    fit,
    learned,
    metrics,
    point_data,
    summary,
    write,
)
from rlpipe.objectives.bc import BC
from rlpipe.runs.folder import FORMAT as RUN_FORMAT
from rlpipe.training import checkpoints
from rlpipe.training.checkpoints import Checkpoints


def edit_config(folder, section, **changes):
    values = yaml.safe_load((folder / "config.yaml").read_text())
    (values[section] if section else values).update(changes)
    (folder / "config.yaml").write_text(yaml.safe_dump(values))


@pytest.mark.heavy
def test_ctrl_c_saves_first(train, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(hooks=[At(11, lambda _: signal.raise_signal(signal.SIGINT))])
    assert Checkpoints(tmp_path / "run").steps() == [11]
    assert not (tmp_path / "run/summary.json").exists()
    rlpipe.fit(f"resume={tmp_path / 'run'}")
    assert_identical(learned(tmp_path / "run"), learned(train(name="whole")))


@pytest.mark.heavy
def test_a_run_killed_before_any_checkpoint_starts_over_from_its_init(train, tmp_path):
    first = train("seed=5", name="first")
    with pytest.raises(Crash):
        train(f"init={first}", "log.every=1", hooks=[At(3, crash)])
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "los')
    rlpipe.fit(f"resume={tmp_path / 'run'}")
    assert [line["step"] for line in metrics(tmp_path / "run")] == list(range(1, 21))
    assert_identical(learned(tmp_path / "run"), learned(train(f"init={first}", name="whole")))


@pytest.mark.heavy
def test_a_run_killed_before_its_summary_finishes_without_repeating_itself(train):
    folder = train("env.id=Point-v0", "eval.video=false")
    before = (summary(folder), metrics(folder))
    (folder / "summary.json").unlink()
    rlpipe.fit(f"resume={folder}")
    assert (summary(folder), metrics(folder)) == before


@pytest.mark.heavy
def test_extending_recomputes_the_schedule(train):
    folder = train("log.every=1")
    assert rlpipe.fit(f"resume={folder}", "train.steps=40")["steps"] == 40
    rates = [line["lr/actor"] for line in metrics(folder)]
    assert rates[19] < 3e-6
    assert rates[20:] == pytest.approx(
        [1.5e-4 * (1 + math.cos(math.pi * done / 40)) for done in range(20, 40)], rel=1e-3
    )
    assert rlpipe.fit(f"resume={folder}")["steps"] == 40


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.steps=5", "20 updates already"),
        ("seed=1", "seed cannot change"),
        ("algo=bc", "algo cannot change"),
        ("algo.beta=1", "algo.beta cannot change"),
        ("eval.episods=1", "eval.episods"),
        ("out=elsewhere", "use init"),
    ],
)
def test_resume_refuses_other_settings_and_leaves_the_run_whole(train, override, message):
    folder = train()
    before = {path: path.read_bytes() for path in folder.rglob("*.*") if path.name != ".lock"}
    with pytest.raises(rlpipe.RlpipeError, match=message):
        rlpipe.fit(f"resume={folder}", override)
    assert {path: path.read_bytes() for path in before} == before


def test_resume_follows_moved_data_and_refuses_changed_data(train, tmp_path):
    folder = train().rename(tmp_path / "moved run")
    moved = (tmp_path / "point.hdf5").rename(tmp_path / "moved.hdf5")
    assert rlpipe.fit(f"resume={folder}", f"data.path={moved}", "train.steps=21")["steps"] == 21
    write(moved, point_data() | {"rewards": point_data()["rewards"] + 1})
    with pytest.raises(rlpipe.DataError, match="differs from the data"):
        rlpipe.fit(f"resume={folder}")


@pytest.mark.heavy
@pytest.mark.parametrize("shard_files", ["null", "1"])
def test_resume_refuses_changed_infos_that_the_algorithm_reads(train, tmp_path, shard_files):
    data = point_data("comde") | {"infos/unread": np.zeros(2000)}
    path = write(tmp_path / "skills.hdf5", data)
    folder = train("algo=comde", f"data.path={path}", f"data.window={shard_files}", "train.steps=2", "data.holdout=0")
    write(path, data | {"infos/unread": np.ones(2000)})
    assert rlpipe.fit(f"resume={folder}", "train.steps=3")["steps"] == 3
    write(path, data | {"infos/skills_done": np.roll(data["timeouts"], 5)})
    with pytest.raises(rlpipe.DataError, match="trained on, in info/skills_done"):
        rlpipe.fit(f"resume={folder}")


@pytest.mark.heavy
def test_init_keeps_weights_and_normaliser_on_other_data(train, tmp_path):
    first = train(name="first")
    shifted = {key: point_data()[key] + 3 for key in ("observations", "next_observations")}
    other = write(tmp_path / "other.hdf5", point_data() | shifted)
    start = learned(train(f"init={first}", f"data.path={other}", "train.steps=0", "seed=1", name="start"))
    assert_identical(start["objective"], learned(first)["objective"])
    tuned = learned(train(f"init={first}", f"data.path={other}", "train.steps=5"))
    assert tuned["optimizers"]["0/actor"][0] == 5
    assert_identical(tuned["objective"]["policy.module.mean"], start["objective"]["policy.module.mean"])


@pytest.mark.heavy
def test_init_from_another_algorithm_takes_what_they_share(train, caplog):
    first = train("algo=bc", name="first")
    policy, observations = rlpipe.load_policy(train(f"init={first}", "train.steps=0")), torch.randn(4, 2)
    assert torch.equal(policy(observations), rlpipe.load_policy(first)(observations))
    assert "lacks some or all weights of: actor, critic, value." in caplog.text
    weights = learned(train(f"init={first}", "algo=td3_bc", "train.steps=0", name="td3"))["objective"]
    assert torch.equal(weights["actor_target.net.head.bias"], learned(first)["objective"]["actor.net.head.bias"])


@pytest.mark.heavy
def test_init_refuses_data_that_does_not_fit(train, tmp_path):
    first = train(name="first")
    other = write(tmp_path / "other.hdf5", point_data() | {"actions": np.zeros((2000, 3))})
    with pytest.raises(rlpipe.RlpipeError, match="does not fit this data"):
        train(f"init={first}", f"data.path={other}")
    with pytest.raises(rlpipe.RlpipeError, match="other network sizes"):
        train(f"init={first}", "algo.hidden=[16,8]")
    assert not (tmp_path / "run").exists()


def test_a_policy_of_ones_own_loads_into_a_module(train):
    def objective(profile):
        made = BC(profile, hidden=[4], lr=0.01)
        made.policy = rlpipe.Policy(profile, torch.nn.Sequential(made.actor))
        policies.append(made.policy)
        profiles.append(profile)
        return made

    policies, profiles = [], []
    folder = train(objective=objective)
    with pytest.raises(rlpipe.RlpipeError, match="into="):
        rlpipe.load_policy(folder)
    with pytest.raises(rlpipe.RlpipeError, match="made in Python"):
        rlpipe.fit(f"resume={folder}")
    assert_identical(
        rlpipe.load_policy(folder, into=objective(profiles[0]).policy).state_dict(), policies[0].state_dict()
    )


STORED = sorted(config.parent for config in ROOT.glob("test/fixtures/run-format-*/*/config.yaml"))


@pytest.mark.heavy
@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_run_opens_and_resumes(tmp_path, stored):
    folder = shutil.copytree(stored, tmp_path / "run")
    for which, expected in yaml.safe_load((folder / "expected.yaml").read_text()).items():
        torch.testing.assert_close(actions(folder, which), torch.tensor(expected), rtol=1e-3, atol=1e-4)
    settings = yaml.safe_load((folder / "config.yaml").read_text())
    longer = f"online.steps={steps + 2}" if (steps := settings["online"]["steps"]) else "train.steps=6"
    data = [f"data.path={stored / settings['data']['path']}"] if settings["data"]["path"] else []
    assert rlpipe.fit(f"resume={folder}", *data, longer)["steps"] == 6
    assert [line["step"] for line in metrics(folder)] == [2, 4, 6]


def test_every_format_so_far_has_stored_runs_of_every_algorithm():
    assert checkpoints.FORMAT == RUN_FORMAT
    assert {stored.parent.name for stored in STORED} >= {f"run-format-{each}" for each in range(1, RUN_FORMAT + 1)}
    assert {stored.name.removesuffix("_small") for stored in STORED} >= set(ONE_PER_CLASS)


def test_newer_formats_are_refused_by_name(train):
    folder = train()
    edit_config(folder, None, format=2)
    torch.save({"format": 2}, Checkpoints(folder).path(20))
    for attempt in (lambda: rlpipe.fit(f"resume={folder}"), lambda: rlpipe.load_policy(folder)):
        with pytest.raises(rlpipe.RlpipeError, match="format 2, which needs a newer rlpipe"):
            attempt()


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["episode column", "rllib"])
def test_a_run_from_before_a_readers_correction_resumes_with_its_own_rows(tmp_path, monkeypatch, kind):
    if kind == "rllib":
        steps = {"obs": [[0.0], [1.0]], "actions": [0.0, 1.0], "rewards": [0, 1], "dones": [False, True]}
        (path := tmp_path / "log.json").write_text(json.dumps(steps | {"type": "SampleBatch", "eps_id": [0, 0]}))
    else:
        path = write(tmp_path / "log.hdf5", arrays(range(4), timeouts=None) | {"episode": [0, 0, 1, 1]})
    options = ("algo=bc", f"data.path={path}", "data.holdout=0", "train.steps=1")
    corrected = fit(*options, f"out={tmp_path / 'new'}")["dataset"]
    monkeypatch.setattr("rlpipe.config.compose.READER_VERSION", 1)
    earlier = rlpipe.fit("task=custom", *options, f"out={tmp_path / 'old'}")["dataset"]
    monkeypatch.undo()
    config = tmp_path / "old/config.yaml"
    config.write_text(config.read_text().replace("  reader_version: 1\n", ""))
    assert rlpipe.fit(f"resume={tmp_path / 'old'}", "train.steps=2")["dataset"] == earlier != corrected
