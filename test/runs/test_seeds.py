"""Seeds that train together, against the same seeds trained alone."""

import json
import shutil
import signal
from threading import get_ident
from unittest import mock

import pytest
import torch

import rlpipe
from helpers import (
    ALGORITHMS,
    At,
    Crash,
    assert_identical,
    crash,
    fit,
    learned,
    metrics,
    need,
    point_data,
    summary,
    tiny,
)
from rlpipe.data.sources import Sources
from rlpipe.objectives.bc import BC
from rlpipe.runs.evaluate import evaluate_run
from rlpipe.runs.folder import RunFolder
from rlpipe.threads import using_threads
from rlpipe.training import parallel_stacks
from rlpipe.training.checkpoints import Checkpoints
from rlpipe.training.stacked_update import StackedUpdate

STACKED = ["awac", "bc", "bc_best", "cql", "discrete_cql", "discrete_iql", "dt", "flow", "flow_small", "fql"]
STACKED += ["gcbc", "gciql", "hiql", "iql", "rebrac", "rlpd", "td3_bc"]
# It draws noise and has two kinds of update, and is the quickest such to trace.
NOISY = ("algo=td3_bc", "algo.hidden=[]", "checkpoint.every=5", "checkpoint.keep=9")


def untimed(folder):
    return [line | {"seconds_per_update": 0} for line in metrics(folder)]


def of_seed(seed, action):
    return lambda trainer: action(trainer) if trainer.seed == seed else None


@pytest.fixture(scope="module")
def data():
    return rlpipe.load(point_data())


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, data):
    group = tmp_path_factory.mktemp("unbroken")
    fit(*NOISY, "seeds=[0,1,2]", f"out={group}", data=data)
    return group


@pytest.mark.heavy
def test_these_algorithms_stack():
    buffers = {algo: rlpipe.load(point_data(algo)) for algo in ALGORITHMS}
    assert [algo for algo in buffers if rlpipe.make_objective(algo, buffers[algo], **tiny(algo)).stacks] == STACKED


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("algo", "backend"),
    [
        *((algo, "traced") for algo in STACKED if algo not in ("bc", "flow", "gcbc", "gciql")),
        *(pytest.param(algo, "inductor", marks=pytest.mark.slow) for algo in STACKED if algo != "bc_best"),
    ],
    indirect=["backend"],
)
def test_each_stacked_update_equals_a_lone_one(train, caplog, algo, backend, device):
    options = (f"algo={algo}", f"device={device}", "train.steps=6", "log.every=1", "train.clip=0.05")
    group = train(*options, "seeds=[3,0]", "compile=true", name="group")
    assert f"2 stacked seeds of {algo}" in caplog.text
    for seed in (0, 3):
        stacked, lone = group / f"seed-{seed}", train(*options, f"seed={seed}", name=f"lone{seed}")
        assert summary(stacked)["compiled"]
        torch.testing.assert_close(untimed(stacked), untimed(lone), rtol=1e-4, atol=1e-6)
        torch.testing.assert_close(learned(stacked), learned(lone), rtol=1e-4, atol=5e-5)
    assert untimed(group / "seed-0")[0] != untimed(group / "seed-3")[0]


@pytest.mark.parametrize(
    ("seeds", "threads", "megabytes", "workers", "size"),
    [(8, 2, 4, 2, 1), (8, 2, 0.1, 2, 4), (8, 2, 1, 2, 2), (3, 2, 4, 1, 1), (5, 16, 4, 5, 1), (8, 6, 0.1, 2, 4)],
)
def test_seeds_are_divided_to_fill_the_cores_and_fit_their_caches(seeds, threads, megabytes, workers, size):
    assert parallel_stacks.division(seeds, threads, int(megabytes * 2**20)) == (workers, size)


@pytest.mark.heavy
@pytest.mark.parametrize("room", [1, 10**9])
def test_stacks_on_several_cores_learn_as_lone_seeds_and_resume_bit_for_bit(tmp_path, data, monkeypatch, backend, room):
    threads, update = set(), StackedUpdate.update
    monkeypatch.setattr(parallel_stacks, "_BYTES_PER_THREAD", room)
    monkeypatch.setattr(
        StackedUpdate, "update", lambda *each: threads.add((get_ident(), torch.get_num_threads())) or update(*each)
    )
    with using_threads(2):
        fit(*NOISY, "seeds=[0,1,2,3]", "compile=true", f"out={tmp_path / 'group'}", data=data)
        assert threads and all(ident != get_ident() and count == 1 for ident, count in threads)
        broken = shutil.copytree(tmp_path / "group", tmp_path / "broken")
        Checkpoints(broken / "seed-3").path(20).unlink()
        rlpipe.fit(f"resume={broken}", data=data)
        assert torch.get_num_threads() == 2
    assert_identical(learned(broken / "seed-3"), learned(tmp_path / "group/seed-3"))
    for seed in (0, 3):
        fit(*NOISY, f"seed={seed}", f"out={tmp_path / str(seed)}", data=data)
        stacked, lone = learned(tmp_path / f"group/seed-{seed}"), learned(tmp_path / str(seed))
        torch.testing.assert_close(stacked, lone, rtol=1e-4, atol=5e-5)


@pytest.mark.heavy
@pytest.mark.amp
def test_seeds_stack_in_bf16(train, device):
    options = ("algo=bc", "log.every=1", f"device={device}")
    stacked = metrics(train(*options, "seeds=[0,1]", "amp=bf16", name="group") / "seed-1")[0]["grad_norm/actor"]
    lone = [
        metrics(train(*options, "seed=1", f"amp={amp}", name=amp))[0]["grad_norm/actor"] for amp in ("bf16", "false")
    ]
    assert stacked == pytest.approx(lone[0], rel=0.02)
    assert stacked != pytest.approx(lone[1], rel=1e-5)


@pytest.mark.heavy
@pytest.mark.amp
def test_stacked_seeds_each_have_their_own_loss_scale_in_fp16(train, device):
    class Steeper(rlpipe.Hook):
        pure = True

        def after_forward(self, stage, losses):
            return {name: 1000 * value for name, value in losses.items()}

    options = ("algo=td3_bc", "algo.hidden=[8]", "amp=fp16", "log.every=1", f"device={device}")
    group = train(*options, "seeds=[0,1]", name="group", hooks=[Steeper()])
    for seed in (0, 1):
        lone = train(*options, f"seed={seed}", name=str(seed), hooks=[Steeper()])
        torch.testing.assert_close(untimed(group / f"seed-{seed}"), untimed(lone), rtol=0.02, atol=1e-3)
        assert 0 < sum(line["amp/skipped"] for line in metrics(lone)) < 20


@pytest.mark.heavy
def test_a_seed_that_goes_nan_is_marked_and_the_others_finish_untouched(tmp_path, data, unbroken):
    def poison(trainer):
        trainer.objective.critic.net.head.bias.data.fill_(torch.nan)

    result = fit(*NOISY, "seeds=[0,1,2]", f"out={tmp_path}", data=data, hooks=[At(7, of_seed(1, poison))])
    assert [run["seed"] for run in result["runs"]] == [0, 2]
    assert "loss_critic became nan (non-finite) at step 8" in result["failed"][1]
    assert "step 8" in json.loads((tmp_path / "seed-1/failed.json").read_text())["error"]
    assert not (tmp_path / "seed-1/summary.json").exists()
    assert Checkpoints(tmp_path / "seed-1").steps() == [5]
    for seed in ("seed-0", "seed-2"):
        assert_identical(learned(tmp_path / seed), learned(unbroken / seed))

    assert not rlpipe.fit(f"resume={tmp_path}", data=data)["failed"]
    assert not (tmp_path / "seed-1/failed.json").exists()
    torch.testing.assert_close(learned(tmp_path / "seed-1"), learned(unbroken / "seed-1"))


@pytest.mark.heavy
def test_a_group_resumes_bit_for_bit_from_unequal_checkpoints(tmp_path, data, unbroken):
    group = shutil.copytree(unbroken, tmp_path / "group")
    for seed, kept in {0: 15, 1: 0, 2: 5}.items():
        saved = Checkpoints(group / f"seed-{seed}")
        for step in range(kept + 5, 21, 5):
            saved.path(step).write_bytes(b"damaged") if kept else saved.path(step).unlink()
    assert [run["steps"] for run in rlpipe.fit(f"resume={group}", data=data)["runs"]] == [20] * 3
    for seed in ("seed-0", "seed-1", "seed-2"):
        assert_identical(learned(group / seed), learned(unbroken / seed))


@pytest.mark.heavy
def test_each_seed_is_an_ordinary_run_folder(tmp_path, data, unbroken):
    folder = shutil.copytree(unbroken / "seed-2", tmp_path / "moved")
    fit(*NOISY, "seed=2", "train.steps=25", f"out={tmp_path / 'lone'}", data=data)
    assert rlpipe.fit(f"resume={folder}", "train.steps=25", data=data)["seed"] == 2
    torch.testing.assert_close(learned(folder), learned(tmp_path / "lone"))
    moved, lone = (RunFolder(each).recorded().model_dump(exclude={"out"}) for each in (folder, tmp_path / "lone"))
    assert moved == lone
    assert evaluate_run({"run": folder, "env.id": "Point-v0", "eval.video": False})["step"] == 25
    for attempt in (lambda: rlpipe.load_policy(unbroken), lambda: evaluate_run({"run": unbroken})):
        with pytest.raises(rlpipe.RlpipeError, match=r"group of seeds. Name one of them, such as .*seed-0"):
            attempt()
    for again in ("seeds=[5,2]", "seed=5"):
        with pytest.raises(rlpipe.RlpipeError, match="already holds a run"):
            fit(*NOISY, again, f"out={unbroken}", data=data)
    assert not (unbroken / "seed-5").exists()


@pytest.mark.heavy
def test_ctrl_c_saves_every_seed_and_one_that_stops_early_holds_up_no_other(train, tmp_path, caplog):
    hooks = [At(4, of_seed(0, lambda trainer: trainer.stop()))]
    hooks.append(At(11, of_seed(1, lambda _: signal.raise_signal(signal.SIGINT))))
    with pytest.raises(KeyboardInterrupt):
        train("algo=bc", "seeds=[0,1,2]", hooks=hooks)
    assert [Checkpoints(tmp_path / f"run/seed-{seed}").steps() for seed in range(3)] == [[4], [11], [11]]
    assert [path.parent.name for path in tmp_path.rglob("summary.json")] == ["seed-0"]
    assert f"Continue with resume={tmp_path / 'run'}\n" in caplog.text


def test_seeds_read_the_data_once_and_are_evaluated_from_their_own_starts(train):
    options = ("algo=bc", "env.id=Point-v0", "eval.video=false", "eval.episodes=2")
    with mock.patch.object(Sources, "episodes", autospec=True, side_effect=Sources.episodes) as reading:
        group = train(*options, "seeds=[0,1]")
    assert reading.call_count == 1
    assert summary(group / "seed-1")["eval"] == pytest.approx(summary(train(*options, "seed=1", name="lone"))["eval"])


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("algo=sac", "sac does not stack"),
        ("replay.prioritized=true", "its own priorities"),
        ("env.id=Point-v0 eval.episodes=0 train.steps=15 online.steps=5", "its own rows online"),
    ],
)
def test_others_run_in_turn_and_resuming_finds_those_that_never_started(train, tmp_path, caplog, settings, reason):
    with pytest.raises(Crash):
        train(*settings.split(), "seeds=[0,1]", hooks=[At(3, crash)])
    assert reason in caplog.text
    assert [run["seed"] for run in rlpipe.fit(f"resume={tmp_path / 'run'}")["runs"]] == [0, 1]
    assert_identical(learned(tmp_path / "run/seed-1"), learned(train(*settings.split(), "seed=1", name="lone")))


def test_each_seed_starts_from_its_namesake_in_another_group(train, unbroken):
    group = train(*NOISY, "seeds=[2,1]", f"init={unbroken}", "train.steps=0")
    for seed in ("seed-1", "seed-2"):
        assert_identical(learned(group / seed)["objective"], learned(unbroken / seed)["objective"])


def test_what_cannot_be_kept_apart_is_refused(train):
    class Patience(rlpipe.Hook):
        def state_dict(self):
            return {}

    class Dropping(BC):
        def actor_loss(self, batch):
            return torch.nn.functional.dropout(super().actor_loss(batch))

    with pytest.raises(rlpipe.RlpipeError, match="Patience keeps state"):
        train("seeds=[0,1]", hooks=[Patience()])
    with pytest.raises(rlpipe.RlpipeError, match="each seed may stand once"):
        train("seeds=[1,1]")
    with pytest.raises(rlpipe.RlpipeError, match="cannot be stacked: it draws noise with"):
        train("seeds=[0,1]", objective=lambda profile: Dropping(profile, hidden=[], lr=0.1))


@pytest.mark.slow
def test_each_stacked_seed_has_its_own_wandb_run(train):
    need("wandb")
    group = train("algo=bc", "seeds=[0,1]", "log.logger=wandb")
    assert [len(list(group.glob(f"seed-{seed}/wandb/offline-run-*"))) for seed in (0, 1)] == [1, 1]


@pytest.mark.parametrize("in_turn", [False, True])
def test_seeds_that_were_interrupted_before_they_had_folders_are_resumed_too(train, tmp_path, in_turn):
    options = ("algo=bc", "algo.hidden=[]", "train.steps=2", "data.holdout=0", "seeds=[0,1,2]")
    write_settings = RunFolder.write_settings

    def only_the_first(folder, settings):
        crash(None) if settings.seed else write_settings(folder, settings)

    with mock.patch.object(BC, "stacks", not in_turn):
        with mock.patch.object(RunFolder, "write_settings", only_the_first), pytest.raises(Crash):
            train(*options)
        assert [run["seed"] for run in rlpipe.fit(f"resume={tmp_path / 'run'}")["runs"]] == [0, 1, 2]
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["seed-0", "seed-1", "seed-2"]
