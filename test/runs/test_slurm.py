"""Sweeps through Hydra's submitit launcher."""

import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import helpers
from helpers import SMALL, assert_identical, command, learned, point_data, write
from rlpipe.runs import sweeps

RUN = (*SMALL[:1], *SMALL[2:], "algo=bc", "algo.hidden=[4]", "data.holdout=0", "train.steps=1500", "log.every=10")
LOG, METRICS = "runs/.submitit/*/*.err", "runs/custom/bc/*/seed-0/metrics.jsonl"


@pytest.fixture
def run(tmp_path):
    helpers.need("submitit")
    return (*RUN, f"data.path={write(tmp_path / 'point.hdf5', point_data())}")


@pytest.mark.end_to_end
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


@pytest.mark.end_to_end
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
    command("rlpipe.train", "-m", *launcher, "hydra.launcher.gpus_per_node=0", *run, "seed=4", cwd=tmp_path)
    assert "--gpus" not in (tmp_path / "submitted").read_text()


@pytest.mark.parametrize(
    ("ending", "raised"), [("kill -TERM $$", SystemExit), ("exit 1", subprocess.CalledProcessError)]
)
def test_a_job_has_not_failed_if_requeuing_ends_its_scontrol(tmp_path, monkeypatch, ending, raised):
    helpers.need("submitit")
    from submitit.slurm.slurm import SlurmJobEnvironment

    (tmp_path / "scontrol").write_text(f"#!/bin/sh\n{ending}\n")
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setattr(sweeps, "_attempt", lambda *_: SlurmJobEnvironment()._requeue(1))
    with pytest.raises(raised):  # Hydra stores any Exception as the job's result
        sweeps.run_job(None, {}, tmp_path, ())


@pytest.mark.slurm
def test_a_real_cluster_preempts_and_requeues_a_sweep_that_ends_as_if_undisturbed(tmp_path, run):
    def written(pattern):
        return "".join(path.read_text() for path in tmp_path.glob(pattern))

    def after_more_updates():
        before = len(written(METRICS))
        while len(written(METRICS)) <= before:
            assert not sweep.done(), sweep.result().stderr + written(LOG)
            time.sleep(0.05)

    def slurm(*words):
        return subprocess.run(words, check=True, capture_output=True, text=True, cwd=tmp_path).stdout

    run = (*run, "train.steps=8000", "log.every=50")
    launcher = ["hydra/launcher=slurm", "hydra.launcher.gpus_per_node=0", "hydra.launcher.cpus_per_task=1"]
    launcher += ["hydra.launcher.array_parallelism=1"]
    with ThreadPoolExecutor() as background:
        words = dict(each.split("=", 1) for each in (*launcher, *run, "seed=0,1"))
        sweep = background.submit(command, "rlpipe.train", "-m", *map("=".join, words.items()), cwd=tmp_path)
        after_more_updates()
        slurm("scancel", "--state=RUNNING", "--signal=USR2")  # what a job gets before its time limit
        while "Resuming" not in written(LOG):
            after_more_updates()
        after_more_updates()
        slurm("sbatch", "--wait", "--partition=urgent", "--wrap=true")  # it needs the only core
    assert sweep.result().returncode == 0, sweep.result().stderr + written(LOG)
    assert "PREEMPTION" in written(LOG)
    assert re.findall(r"(SIG\w+): saved", written(LOG))[:2] == ["SIGUSR2", "SIGTERM"]
    for seed in (0, 1):
        (folder,) = tmp_path.glob(f"runs/custom/bc/*/seed-{seed}")
        helpers.fit(*run, f"seed={seed}", f"out={tmp_path / str(seed)}")
        assert_identical(learned(folder), learned(tmp_path / str(seed)))
