"""The loop and its hooks: metrics, checkpoints, the best policy, and runs that go wrong."""

import math
import pickle

import pytest
import torch
from matplotlib.image import imread

import rlpipe
from helpers import At, Crash, arrays, assert_identical, crash, fit, learned, metrics, need, summary
from rlpipe.buffers.batch_loader import BatchLoader
from rlpipe.buffers.samplers import Sampler, usable_rows
from rlpipe.buffers.windows import Windows
from rlpipe.training.checkpoints import Checkpoints

EVALUATED = ("env.id=Point-v0", "eval.video=false")


@pytest.mark.heavy
@pytest.mark.pictures
def test_a_run_folder_has_its_files_and_ends_with_a_log_an_evaluation_and_a_checkpoint(train):
    folder = train(*EVALUATED, "log.every=6", "eval.every=9", "checkpoint.every=4", "checkpoint.keep=2")
    lines = metrics(folder)
    assert [line["step"] for line in lines if "loss_actor" in line] == [6, 12, 18, 20]
    assert [line["step"] for line in lines if "eval/return_mean" in line] == [9, 18, 20]
    assert lines[-1]["rows_sampled"] == 640
    assert {"grad_norm/critic", "lr/actor", "seconds_per_update"} < set(lines[-1])
    assert Checkpoints(folder).steps() == [16, 20]
    assert imread(folder / "curves.png").std() > 0.05
    result = summary(folder)
    assert (result["task"], result["algo"], result["steps"]) == ("custom", "iql", 20)
    assert {"rows": 2000, "episodes": 100, "official": False}.items() < result["dataset"].items()
    assert result["eval"]["return_mean"] == lines[-1]["eval/return_mean"]
    assert result["updates_per_second"] > 0


def test_a_line_holds_the_means_since_the_previous_one(train):
    each = metrics(train("algo=td3_bc", "log.every=1", name="each"))
    line = metrics(train("algo=td3_bc", "log.every=10"))[1]
    assert line["loss_critic"] == pytest.approx(sum(row["loss_critic"] for row in each[10:]) / 10)
    assert line["loss_actor"] == pytest.approx(sum(row["loss_actor"] for row in each[11::2]) / 5)


def test_td_batches_skip_rows_without_a_target_and_depend_on_seed_and_update_alone():
    table = rlpipe.load(arrays([0, 1, 2, 100, 101], timeouts=[2], terminals=[4])).storage

    def states(keys, seed=0, update=0):
        windows = Windows(table, keys, {})
        return (
            BatchLoader({Sampler(windows, usable_rows(windows)): 200}, seed=seed)[update]["observation"]
            .flatten()
            .tolist()
        )

    assert set(states(["observation", ("next", "observation")])) == {0, 1, 100, 101}
    assert set(states(["observation"])) == {0, 1, 2, 100, 101}
    assert (
        states(["observation"], 1, 0)
        != states(["observation"])
        == states(["observation"])
        != states(["observation"], 0, 1)
    )


def test_best_goes_by_return_also_across_a_resume(train):
    def spoil(trainer):
        torch.nn.init.constant_(trainer.objective.actor.net.head.bias, 9)

    folder = train(*EVALUATED, "eval.every=5", "checkpoint.every=5", "checkpoint.keep=9", hooks=[At(11, spoil)])
    rlpipe.fit(f"resume={folder}", "train.steps=25")
    best = max(metrics(folder), key=lambda line: line["eval/return_mean"])["step"]
    assert best <= 10
    assert_identical(rlpipe.load_policy(folder, "best").state_dict(), rlpipe.load_policy(folder, best).state_dict())


def test_missing_checkpoints_are_named(train, tmp_path):
    folder = train()
    with pytest.raises(rlpipe.RlpipeError, match="no best checkpoint"):
        rlpipe.load_policy(folder, "best")
    with pytest.raises(rlpipe.RlpipeError, match="It has: last, 20"):
        rlpipe.load_policy(folder, 7)
    with pytest.raises(rlpipe.RlpipeError, match="no such run folder"):
        rlpipe.load_policy(tmp_path / "absent")


def test_a_checkpoint_cannot_run_code(train, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = train()
    torch.save({"format": 1, "policy": Payload()}, Checkpoints(folder).path(20), pickle_module=pickle)
    with pytest.raises(rlpipe.RlpipeError, match="more than tensors"):
        rlpipe.load_policy(folder, 20)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("amp", ["false", "fp16"])
def test_a_non_finite_loss_is_named_with_its_step_and_the_last_good_checkpoint_stays(train, tmp_path, amp):
    class Poison(rlpipe.Hook):
        calls = 0

        def after_forward(self, stage, losses):
            self.calls += 1
            return losses | {"loss_critic": losses["loss_critic"] * (math.nan if self.calls == 13 else 1)}

    with pytest.raises(rlpipe.RlpipeError, match=r"loss_critic became nan .* step 13.*step-000000010"):
        train(f"amp={amp}", "checkpoint.every=5", "checkpoint.keep=1", hooks=[Poison()])
    assert Checkpoints(tmp_path / "run").steps() == [10]
    assert all(weight.isfinite().all() for weight in learned(tmp_path / "run")["objective"].values())
    assert not (tmp_path / "run/summary.json").exists()


@pytest.mark.parametrize("amp", ["false", "fp16"])
def test_gradients_that_stay_non_finite_stop_the_run(train, amp):
    class Poison(rlpipe.Hook):
        def after_backward(self, stage, gradients):
            return {name: gradient * math.nan for name, gradient in gradients.items()}

    with pytest.raises(rlpipe.RlpipeError, match="grad_norm/actor became nan"):
        train("algo=bc", f"amp={amp}", "train.steps=50", hooks=[Poison()])


def test_a_hook_adds_metrics_keeps_state_and_stops_the_run(train):
    class Patience(rlpipe.Hook):
        every, visits = 4, 0

        def measure(self, trainer):
            self.visits += 1
            return {"visits": self.visits}

        def on_metrics(self, trainer, metrics):
            if metrics.get("visits") == 7:
                trainer.stop()

        def state_dict(self):
            return {"visits": self.visits}

        def load_state_dict(self, state):
            self.visits = state["visits"]

    folder = train(*EVALUATED, hooks=[Patience()])
    assert rlpipe.fit(f"resume={folder}", "train.steps=100", hooks=[Patience()])["steps"] == 28
    assert [line["step"] for line in metrics(folder) if "eval/return_mean" in line] == [20, 28]
    assert [line["visits"] for line in metrics(folder) if "visits" in line] == [1, 2, 3, 4, 5, 6, 7]


def test_tensorboard_gets_each_step_once_across_a_resume(train, tmp_path):
    need("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with pytest.raises(Crash):
        train("log.logger=tensorboard", "log.every=2", "checkpoint.every=6", hooks=[At(11, crash)])
    (lost,) = (folder := tmp_path / "run").glob("tensorboard/*")
    lost.rename(lost.with_name("events.out.tfevents.0"))  # files are read in the order of their names' seconds
    rlpipe.fit(f"resume={folder}")
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("loss_actor")
    assert [event.step for event in events] == list(range(2, 21, 2))
    assert [event.value for event in events] == pytest.approx([line["loss_actor"] for line in metrics(folder)])


@pytest.mark.heavy
def test_wandb_gets_the_metrics_offline(train, monkeypatch, tmp_path):
    need("wandb")
    for variable in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    (record,) = train("log.logger=wandb").glob("wandb/offline-run-*/*.wandb")
    assert b"loss_actor" in record.read_bytes()


def test_rewards_are_missed_by_name_before_training(tmp_path):
    data = arrays(range(4))
    buffer = rlpipe.load(rlpipe.Recording(source="demos", observations=data["observations"], actions=data["actions"]))
    with pytest.raises(rlpipe.DataError, match=r"demos: the algorithm needs .*reward"):
        fit(f"out={tmp_path}", data=buffer)
    assert fit("algo=bc", f"out={tmp_path}", data=buffer)["steps"] == 20
