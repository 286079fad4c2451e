"""Choosing a device, and whole runs on a GPU that is simulated on the CPU."""

import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import yaml

import rlpipe
from algorithm_cases import RESET_INFOS, case
from fake_gpu import fake_gpu
from helpers import ONE_PER_CLASS, At, assert_identical, fit, learned, point_data, point_env, slow_but, summary
from recordings import write_aloha
from rlpipe.cli import main
from rlpipe.objectives.bc import BC
from rlpipe.policies import export
from rlpipe.runs import phases
from rlpipe.training.checkpoints import Checkpoints
from rlpipe.training.devices import choose_device
from rlpipe.training.optimizer import _bias_correction
from rlpipe.training.updater import Updater

SHORT = ("train.steps=2", "train.batch_size=4", "algo=bc")


@pytest.fixture
def gpu(monkeypatch):
    """A simulated CUDA device, on which each update must also be fit for a CUDA graph."""
    update = Updater.update

    def as_if_captured(*arguments):
        with mock.patch.object(gpu, "capturing", True):
            return update(*arguments)

    monkeypatch.setattr(Updater, "update", as_if_captured)
    with fake_gpu() as gpu:
        yield gpu


def whole_run(algo):
    return (
        *(f"algo={algo}", f"env.id={point_env(algo)}", "train.steps=2", "train.batch_size=4", "data.holdout=0.01"),
        *(f"online.steps={2 * case(algo).ONLINE}", "eval.episodes=1", "eval.max_steps=3", "eval.video=false"),
    )


def run_command(*words):
    with mock.patch("sys.argv", ["rlpipe", *map(str, words)]), mock.patch("rlpipe.cli.common.showing_messages"):
        main.main()


@pytest.mark.heavy
@pytest.mark.parametrize("algo", ONE_PER_CLASS)
def test_every_algorithm_updates_evaluates_resumes_and_acts_on_the_device(train, gpu, algo):
    folder = train(*whole_run(algo), "device=cuda")
    assert summary(folder)["device"] == "cuda"
    assert gpu.calls > 100
    more = "online.steps=3" if case(algo).ONLINE else "train.steps=3"
    assert rlpipe.fit(f"resume={folder}", more)["steps"] > 2
    observation = {"observation": point_data()["observations"][0], "info": RESET_INFOS, "goal": [0, 1]}
    actions = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        policy = rlpipe.load_policy(folder).to(device)
        actions.append(policy.act(observation))
    np.testing.assert_array_equal(*actions)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "algo", slow_but(["iql", "diffusion"], [algo for algo in ONE_PER_CLASS if algo not in ("dt", "comde")])
)
def test_a_run_on_the_device_is_evaluated_there_and_exported_for_the_cpu(train, gpu, tmp_path, algo):
    folder = train(*whole_run(algo), "device=cuda")
    before = gpu.calls
    run_command("eval", f"run={folder}")
    assert gpu.calls > before
    acting = {"diffusion": ["algo.sampler=ddim"], "tdmpc": ["algo.plan=false"]}.get(algo, [])
    traced = export._traced

    def outside_the_simulation(module):  # which cannot follow symbolic sizes
        assert {each.device.type for each in (*module.parameters(), *module.buffers(), *module.examples(2))} == {"cpu"}
        with torch.overrides._pop_mode_temporarily():
            return traced(module)

    with mock.patch.object(export, "_traced", outside_the_simulation):
        run_command("export", folder, tmp_path / "policy.pt2", *acting)
    assert (tmp_path / "policy.pt2").stat().st_size


@pytest.mark.heavy
@pytest.mark.parametrize("algo", slow_but(["iql", "dt"], ONE_PER_CLASS))
def test_every_algorithm_runs_eager_on_mps_and_without_float64(train, algo, caplog):
    with fake_gpu("mps") as gpu:
        folder = train(*whole_run(algo), "device=mps", "compile=true")
    assert gpu.calls > 100
    assert (summary(folder)["device"], summary(folder)["compiled"]) == ("mps", False)
    assert "mps is never compiled" in caplog.text
    torch.testing.assert_close(learned(folder), learned(train(*whole_run(algo), name="cpu")), atol=1e-4, rtol=1e-4)


@pytest.mark.heavy
@pytest.mark.parametrize("algo", slow_but(["bc"], ["bc", "act", "diffusion"]))
def test_frames_reach_the_device(gpu, tmp_path, algo):
    data = (f"data.path={write_aloha(tmp_path / 'data')}", "data.cameras=[top]")
    fit(*SHORT, f"algo={algo}", *data, "device=cuda", f"out={tmp_path / 'run'}")
    assert rlpipe.load_policy(tmp_path / "run").cameras


@pytest.mark.parametrize(
    "stray",
    [
        lambda loss: loss * torch.ones(1),
        lambda loss: loss * torch.tensor(2.0),
        lambda loss: loss * torch.tensor([2.0], device=loss.device),
        lambda loss: loss * loss.item(),
    ],
)
def test_a_stray_cpu_tensor_in_an_update_is_caught(train, gpu, stray):
    class Stray(BC):
        def actor_loss(self, batch):
            return stray(super().actor_loss(batch))

    with pytest.raises(RuntimeError, match="touches the host"):
        train(*SHORT[:2], "device=cuda", objective=lambda profile: Stray(profile, hidden=[4], lr=0.1))


def test_the_simulated_gpu_refuses_what_a_real_one_does(gpu):
    here, there = torch.ones(2), torch.ones(2, device="cuda")
    assert ((there * torch.tensor(2.0))[torch.tensor([0])].device.type, there.cpu().is_cpu) == ("cuda", True)
    for mistake in (lambda: here + there, lambda: torch.cat([there, here]), lambda: here[there.long()]):
        with pytest.raises(RuntimeError, match="same device"):
            mistake()
    with pytest.raises(TypeError, match="numpy"):
        there.numpy()


@pytest.mark.heavy
@pytest.mark.parametrize("setting", ["cuda.table=auto", "cuda.table=host", "replay.prioritized=true"])
def test_a_run_draws_the_cpus_batches_wherever_its_table_is(train, gpu, setting):
    options = ("algo=dqn", "train.steps=3", setting)
    folder = train(*options, "device=cuda")
    assert_identical(learned(folder), learned(train(*options, "cuda.table=auto", name="cpu")))


def test_seeds_that_run_in_turn_share_one_copy_of_the_table(train, gpu):
    with mock.patch.object(phases, "DeviceStorage", wraps=phases.DeviceStorage) as copying:
        train(*SHORT, "algo=dqn", "replay.prioritized=true", "seeds=[0,1,2]", "device=cuda")
    assert copying.call_count == 1


def switches():
    backends = torch.backends
    return backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, backends.cudnn.benchmark


@pytest.mark.parametrize("wanted", [True, False])
def test_tf32_and_cudnns_tuning_hold_during_a_run_and_no_longer(train, gpu, wanted):
    seen, before = [], switches()
    options = (f"cuda.tf32={wanted}", f"cuda.cudnn_benchmark={wanted}", "device=cuda")
    train(*SHORT, *options, hooks=[At(1, lambda _: seen.append(switches()))])
    assert (seen, switches()) == ([(wanted,) * 3], before)


def test_new_runs_use_tf32_and_earlier_ones_keep_pytorchs_switches(train, gpu):
    folder, seen = train(*SHORT), []
    recorded = yaml.safe_load((folder / "config.yaml").read_text())
    assert (recorded["cuda"].pop("tf32"), recorded["cuda"].pop("cudnn_benchmark")) == (True, True)
    (folder / "config.yaml").write_text(yaml.safe_dump(recorded))
    rlpipe.fit(f"resume={folder}", "device=cuda", "train.steps=3", hooks=[At(3, lambda _: seen.append(switches()))])
    assert seen == [switches()]


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_run_from_a_gpu_resumes_on_a_machine_without_one(train, kind):
    checkpoints = Checkpoints(folder := train(*SHORT))
    checkpoint = checkpoints.read(2)
    checkpoint["training"]["rng"][f"torch_{kind}"] = torch.zeros(1, 16, dtype=torch.uint8)
    checkpoints.save(checkpoints.path(2), checkpoint)
    assert rlpipe.fit(f"resume={folder}", "train.steps=3")["steps"] == 3


def test_the_bias_correction_keeps_its_digits_without_float64():
    with fake_gpu("mps"):
        found = [_bias_correction(beta, torch.tensor(3, device="mps")).item() for beta in (0.999, 0.9, 0)]
    assert found == pytest.approx([0.002997001, 0.271, 1], rel=1e-6)


def test_each_rank_takes_the_gpu_of_its_number():
    with fake_gpu(count=2):
        assert choose_device("cuda", 1) == choose_device("auto", 1) == torch.device("cuda:1")
        for name, rank, error in [("cuda:0", 1, "on one GPU"), ("auto", 2, "no such GPU"), ("mps", 0, "one process")]:
            with pytest.raises(rlpipe.RlpipeError, match=error):
                choose_device(name, rank)


def old_driver():
    warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old. Please update it.", stacklevel=1)
    return False


@pytest.mark.parametrize(("available", "cause"), [(old_driver, "driver .* is too old"), (lambda: True, "no kernel")])
def test_a_gpu_that_is_counted_but_does_not_work_is_refused_or_passed_over(monkeypatch, caplog, available, cause):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", available)
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=RuntimeError("CUDA error: no kernel image")))
    with pytest.raises(rlpipe.RlpipeError, match=cause):
        choose_device("cuda")
    assert choose_device("auto").type == "cpu"
    assert "Running on the CPU, because" in caplog.text
