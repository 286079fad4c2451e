"""The commands, as a user runs them."""

import json
import signal
import subprocess
import sys
import time

import pytest

import rlpipe
from helpers import SMALL, assert_identical, command, learned, need, point_data, summary, tiny_overrides, write
from rlpipe.runs.evaluate import evaluate_run
from rlpipe.training.checkpoints import Checkpoints

pytestmark = pytest.mark.end_to_end


@pytest.mark.d4rl
def test_the_main_job_on_real_rows_and_then_eval(real_files, tmp_path, device):
    data = real_files / "walker2d_medium_replay-v2_subset.hdf5"
    options = ["train.steps=200", "eval.episodes=2", "eval.video=false", f"device={device}"]
    trained = command("rlpipe.train", "task=walker2d-medium-replay-v2", f"data.path={data}", *options, cwd=tmp_path)
    assert trained.returncode == 0, trained.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    (folder,) = (tmp_path / "runs").iterdir()
    result = summary(folder)
    score = 100 * (result["eval"]["return_mean"] - 1.629008) / (4592.3 - 1.629008)
    assert result["eval"]["normalized_score"] == pytest.approx(score)
    assert f"normalized score {score:.1f}" in trained.stdout
    assert {"rows": 10_394, "episodes": 40, "official": False}.items() < result["dataset"].items()

    evaluated = command("rlpipe.eval", f"run={folder}", "eval.checkpoint=best", f"device={device}")
    assert f"normalized score {score:.1f}" in evaluated.stdout, evaluated.stderr
    assert result["eval"].items() < json.loads((folder / "eval.json").read_text()).items()


@pytest.mark.d4rl
@pytest.mark.parametrize(("task", "file"), [("door-expert-v1", "door-expert-v1"), ("ant-medium-v2", "ant_medium-v2")])
def test_other_families_are_scored(train, real_files, task, file, device):
    need("gymnasium_robotics")
    options = ("eval.episodes=1", "eval.max_steps=5", "eval.video=false", f"device={device}")
    results = summary(train(f"task={task}", f"data.path={real_files / file}.hdf5", *options))["eval"]
    assert -20 < results["normalized_score"] < 20
    assert results.get("success_rate") == (0 if task.startswith("door") else None)


def test_eval_takes_an_environment_later_and_checks_its_settings(train):
    run = {"run": train("eval.video=false", "eval.episodes=0")}
    with pytest.raises(rlpipe.RlpipeError, match=r"Add env\.id=NAME"):
        evaluate_run(run)
    with pytest.raises(rlpipe.DataError, match="the policy does not fit the environment Pendulum-v1"):
        evaluate_run(run | {"env.id": "Pendulum-v1"})
    with pytest.raises(rlpipe.RlpipeError, match="seed cannot change"):
        evaluate_run(run | {"seed": 3})
    assert evaluate_run(run | {"env.id": "Point-v0"})["episodes"] == 10
    report = evaluate_run(run | {"env.id": "Point-v0", "eval.episodes": 3, "eval.max_steps": 4, "amp": True})
    assert (report["episodes"], report["length_mean"], report["step"]) == (3, 4, 20)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rlpipe.train", "task=hoper-medium-v2"], "Nearest: hopper-medium-v2"),
        (["rlpipe.train", "task=hopper-medium-v2"], "gym_mujoco_v2/hopper_medium-v2.hdf5 and put it in"),
        (["rlpipe.eval", "run=absent"], "not a run folder"),
    ],
)
def test_a_mistake_exits_with_a_short_message(tmp_path, arguments, message):
    result = command(*arguments, cwd=tmp_path)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert len(result.stderr.splitlines()) <= 4
    assert not list(tmp_path.iterdir())


def test_a_run_survives_sigterm_and_sigkill(train, tmp_path):
    folder, data = tmp_path / "killed", write(tmp_path / "données.hdf5", point_data())
    options = ["algo=td3_bc", *tiny_overrides("td3_bc"), "checkpoint.every=50"]

    def stop(arguments, how):
        saved = Checkpoints(folder).steps()
        with subprocess.Popen(
            [sys.executable, "-m", "rlpipe.train", *arguments], stderr=subprocess.PIPE, text=True
        ) as job:
            while Checkpoints(folder).steps() == saved and job.poll() is None:
                time.sleep(0.01)
            job.send_signal(how)
            messages = job.communicate()[1]
        assert job.returncode == -how, messages
        return messages

    messages = stop([*SMALL, *options, "train.steps=1000000", f"data.path={data}", f"out={folder}"], signal.SIGTERM)
    assert f"SIGTERM: saved at step {Checkpoints(folder).steps()[-1]}" in messages
    assert "leaked" not in messages + stop([f"resume={folder}"], signal.SIGKILL)
    steps = f"train.steps={Checkpoints(folder).steps()[-1] + 30}"  # TD3+BC has no schedule
    rlpipe.fit(f"resume={folder}", steps)
    assert_identical(learned(folder), learned(train(*options, steps)))
