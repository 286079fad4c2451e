"""Sweeps through Hydra's submitit launcher."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import helpers
from helpers import SMALL, assert_identical, command, learned, point_data, write

pytestmark = pytest.mark.end_to_end

RUN = (*SMALL[:1], *SMALL[2:], "algo=bc", "algo.hidden=[4]", "data.holdout=0", "train.steps=1500", "log.every=10")
LOG, METRICS = "runs/.submitit/*/*.err", "runs/custom/bc/*/seed-0/metrics.jsonl"


@pytest.fixture
def run(tmp_path):
    helpers.need("submitit")
    return (*RUN, f"data.path={write(tmp_path / 'point.hdf5', point_data())}")


def test_a_preempted_job_saves_queues_again_and_ends_as_if_undisturbed(tmp_path, run):
    def written(pattern):
        return "".join(path.read_text() for path in tmp_path.glob(pattern))

    def wait_until(condition):
        while not condition():
            assert not sweep.done(), sweep.result().stderr + written(LOG)
            time.sleep(0.01)

    def signal_after_more_updates(number):
        lines = written(METRICS)
        wait_until(lambda: len(written(METRICS)) > len(lines))
        (controller,) = (path.name for path in tmp_path.glob("runs/.submitit/*") if path.name.isdigit())
        os.kill(psutil.Process(int(controller)).children()[0].pid, number)

    with ThreadPoolExecutor() as background:
        sweep = background.submit(command, "rlpipe.train", "-m", "hydra/launcher=submitit_local", *run, cwd=tmp_path)
        signal_after_more_updates(signal.SIGTERM)  # Slurm's warning, after which the job must not end by itself
        wait_until(lambda: "Resuming" in written(LOG))
        signal_after_more_updates(signal.SIGUSR2)
    assert sweep.result().returncode == 0, sweep.result().stderr
    assert "sweep output dir" in sweep.result().stderr
    log = written(LOG)
    assert re.findall(r"saved at step (\d+)", log) == re.findall(r"Resuming from step (\d+)", log)
    assert re.findall(r"(SIG\w+): saved", log) == ["SIGTERM", "SIGUSR2"]
    (folder,) = tmp_path.glob("runs/custom/bc/*/seed-0")
    helpers.fit(*run, f"out={tmp_path / 'undisturbed'}")
    assert_identical(learned(folder), learned(tmp_path / "undisturbed"))


def test_the_shipped_launcher_submits_an_array_that_may_queue_again(tmp_path, run, monkeypatch):
    (tmp_path / "bin").mkdir()
    for name in ("sbatch", "srun"):
        (tmp_path / "bin" / name).write_text(f'#!/bin/sh\ncp "$1" "{tmp_path}/submitted"\nexit 1\n')
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    launcher = ("hydra/launcher=slurm", "hydra.launcher.partition=short")
    command("rlpipe.train", "-m", *launcher, *run, "seed=0,1,2", cwd=tmp_path)
    asked = set(re.findall(r"#SBATCH --(.*)", (tmp_path / "submitted").read_text()))
    assert asked >= {"array=0-2%3", "partition=short", "gpus-per-node=1", "signal=USR2@120", "time=720"}
    assert "max_num_timeout: 20" in (tmp_path / "runs" / "multirun.yaml").read_text()
    assert "Add -m" in command("rlpipe.train", *launcher, *run, cwd=tmp_path).stderr
