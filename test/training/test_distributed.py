"""One run on two ranks, over loopback."""

import os
import signal
import subprocess
import sys

import pytest
import torch

import forked
import helpers
import rlpipe
from algorithm_cases import case
from helpers import ONE_PER_CLASS, SMALL, assert_identical, learned, losses, point_data, summary, tiny, write
from ranked import RANK, FailInsideUpdate, Noiseless, SignalInsideUpdate, fit_each
from rlpipe.training.checkpoints import Checkpoints
from rlpipe.training.distributed import RankLost, detecting_lost_ranks

pytestmark = pytest.mark.end_to_end


def options(folder, algo, *more):
    data = folder / f"{algo}.hdf5"
    if not data.exists():
        write(data, point_data(algo))
    return [f"algo={algo}", f"data.path={data}", "data.holdout=0", "log.every=1", *more]


def on_ranks(runs, *hooks):
    main, other = forked.on_ranks(fit_each, runs, hooks)
    assert (main.returncode, other.returncode) == (0, 0), main.stderr + other.stderr
    assert main.stdout == other.stdout
    return main


def assert_equal_on_both(out):
    assert_identical(*(torch.load(f"{out}.{rank}") for rank in (0, 1)))


def test_two_ranks_make_the_updates_of_one_process_on_the_joined_batch(tmp_path):
    folder, runs = tmp_path, {}
    for algo in ONE_PER_CLASS:
        runs[algo] = options(folder, algo, "train.steps=4", "train.clip=1", *case(algo).SAME_NOISE)
    runs["rlpd"].append("algo.critic_updates=1")  # ranks group the rows into several critic updates in another way
    on_ranks({folder / algo: run for algo, run in runs.items()}, Noiseless())
    for algo, overrides in runs.items():
        helpers.fit(*overrides, f"out={folder / 'alone' / algo}", hooks=[Noiseless()])
        on_two, alone = folder / algo, folder / "alone" / algo
        assert_equal_on_both(on_two)
        torch.testing.assert_close(losses(on_two), losses(alone), rtol=1e-4, atol=1e-6, msg=f"{algo}: {{}}".format)
        torch.testing.assert_close(learned(on_two), learned(alone), rtol=1e-4, atol=5e-5, msg=f"{algo}: {{}}".format)


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_a_killed_rank_leaves_a_checkpoint_that_resumes_bit_for_bit(tmp_path, number):
    run, whole, broken = (
        options(tmp_path, "td3_bc", "log.every=5", "replay.prioritized=true"),
        tmp_path / "whole",
        tmp_path / "broken",
    )
    main, other = forked.on_ranks(fit_each, {broken: run}, [SignalInsideUpdate(13, number)])
    assert other.returncode == -number
    assert f"resume={broken}" in main.stdout + main.stderr
    (step,) = Checkpoints(broken).steps()
    assert step in ((10, 11, 12, 13) if number == signal.SIGKILL else (14, 15))
    assert not (broken / "summary.json").exists()

    on_ranks({whole: run, broken: [f"resume={broken}"]})
    assert_equal_on_both(broken)
    assert_identical(learned(broken), learned(whole))
    assert rlpipe.fit(f"resume={broken}", "train.steps=25")["steps"] == 25  # also in one process


@pytest.mark.amp
def test_ranks_stop_overflow_and_fail_together_and_each_error_keeps_its_text(tmp_path):
    """Starting the ranks takes longer than all of these runs."""
    write(tmp_path / "0.hdf5", point_data())
    write(tmp_path / "1.hdf5", helpers.sloppy_data())
    refusals = {
        "train.batch_size=33": "cannot be split among 2 ranks",
        "online.steps=10": "online training runs in one process",
        "seeds=[0,1]": "seeds and sweeps",
        f"seed={RANK}": "seed is 0 on rank 0 and 1 on rank 1",
        f"data.path={tmp_path / RANK}.hdf5": "the data's hash is",
    }
    runs = {f"refused/{number}": (cause, "iql", wrong) for number, (wrong, cause) in enumerate(refusals.items())}
    runs |= {
        "stopped": ("stopped 3 False", "bc", "log.every=3", "stop.metric=loss_actor", "stop.at_most=100"),
        "fp16": ("fp16 20 False", "iql", "amp=fp16"),
        "diverged": ("non-finite) at step 2", "iql", "algo.critic_lr=1e30"),
        "both": ("both RuntimeError the loss's own fault", "bc", "seed=7"),
        "one": ("one ", "bc", "seed=8"),
    }
    overrides = {tmp_path / name: options(tmp_path, *run) for name, (_, *run) in runs.items()}
    main, other = (rank.stdout.splitlines() for rank in forked.on_ranks(fit_each, overrides, [FailInsideUpdate()]))
    for (expected, *_), *lines in zip(runs.values(), main, other, strict=True):
        assert all(expected in line for line in lines), lines
    assert main[-1].startswith("one RankLost a rank has ended or failed")
    assert other[-1] == "one RuntimeError the loss's own fault"
    assert not list(tmp_path.glob("refused/*/config.yaml"))
    assert_equal_on_both(tmp_path / "fp16")
    assert (tmp_path / "diverged" / "failed.json").exists()


@pytest.mark.parametrize(
    ("text", "kind"),
    [("[gloo/transport/tcp/pair.cc] Connection closed", RankLost), ("index out of bounds", RuntimeError)],
)
def test_in_a_graph_only_a_collectives_error_is_a_lost_rank(text, kind):
    with pytest.raises(kind), detecting_lost_ranks(in_graph=True):
        raise RuntimeError(text)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_command_runs_under_torchrun(tmp_path, device, compiled):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={forked.free_port()}"]
    run = [*SMALL[:-2], *options(tmp_path, "td3_bc", f"algo.hidden={tiny('td3_bc')['hidden']}"), f"device={device}"]
    result = subprocess.run(
        [*launcher, "-m", "rlpipe.train", *run, f"compile={compiled}"],
        cwd=tmp_path,
        env=os.environ | forked.LOOPBACK | {"RLPIPE_HOME": str(tmp_path / "home")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    assert (result.stdout.count("updates/s"), result.stderr.count("on 2 ranks")) == (1, 1)
    assert (summary(folder)["compiled"], helpers.metrics(folder)[-1]["rows_sampled"]) == (compiled, 20 * 32)


@pytest.mark.slow
def test_one_rank_compiles_and_both_stay_equal(tmp_path, monkeypatch):
    monkeypatch.setenv("RLPIPE_HOME", str(tmp_path / "home"))
    eager, compiled = tmp_path / "eager", tmp_path / "compiled"
    runs = {eager: options(tmp_path, "iql"), compiled: options(tmp_path, "iql", "compile=true")}
    main, other = forked.on_ranks(fit_each, runs)
    assert main.stdout == other.stdout == "eager 20 False\ncompiled 20 True\n"
    assert (main.stderr + other.stderr).count("Compiling the update") == 1
    assert_equal_on_both(compiled)
    torch.testing.assert_close(learned(compiled), learned(eager), rtol=1e-4, atol=5e-5)
