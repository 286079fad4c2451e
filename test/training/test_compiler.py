"""The compiled update against the eager one."""

import copy
import shutil

import pytest
import torch
import yaml

import rlpipe
from algorithm_cases import case
from helpers import ONE_PER_CLASS, assert_identical, learned, losses, point_data, summary, tiny
from rlpipe.config import resolve
from rlpipe.objectives.bc import BC
from rlpipe.training.checkpoints import Checkpoints
from rlpipe.training.trainer import Trainer
from rlpipe.training.update_cost import matmul_operations

RUN = ("log.every=1", "checkpoint.every=11", "train.clip=1.0")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("algo", "backend"),
    [
        *((algo, "traced") for algo in ONE_PER_CLASS if algo != "iql"),
        ("iql", "inductor"),
        *(pytest.param(algo, "inductor", marks=pytest.mark.slow) for algo in ONE_PER_CLASS if algo != "iql"),
    ],
    indirect=["backend"],
)
def test_compiled_matches_eager_and_resumes_bit_for_bit(train, tmp_path, algo, backend, device):
    options = (*RUN, f"algo={algo}", f"device={device}", *case(algo).SAME_NOISE, *case(algo).WHEN_COMPILED)
    options += ("algo.hidden=[16]",) * ("hidden" in tiny(algo))  # tracing takes its time over each layer
    eager, compiled = train(*options, name="eager"), train(*options, "compile=true", name="compiled")
    assert (summary(eager)["compiled"], summary(compiled)["compiled"]) == (False, True)
    torch.testing.assert_close(losses(compiled), losses(eager), rtol=1e-4, atol=1e-6)
    # Adam enlarges rounding where the true gradient is zero, as in the bias of attention's keys.
    torch.testing.assert_close(learned(compiled), learned(eager), rtol=1e-4, atol=5e-5)

    Checkpoints(shutil.copytree(compiled, tmp_path / "broken")).path(20).unlink()
    assert rlpipe.fit(f"resume={tmp_path / 'broken'}")["compiled"]
    exact = {"rtol": 0, "atol": 0} if device == "cpu" else {}
    torch.testing.assert_close(learned(tmp_path / "broken"), learned(compiled), **exact)


@pytest.mark.heavy
@pytest.mark.amp
@pytest.mark.parametrize("amp", ["bf16", "fp16"])
def test_compiled_amp_follows_eager_amp(train, amp, backend, device):
    class Steeper(rlpipe.Hook):
        """Makes the first scales overflow in fp16."""

        pure = True

        def after_forward(self, stage, losses):
            return {name: 1000 * value for name, value in losses.items()}

    options = (*RUN, "algo=bc", f"amp={amp}", f"device={device}")
    eager = train(*options, name="eager", hooks=[Steeper()])
    compiled = train(*options, "compile=true", name="compiled", hooks=[Steeper()])
    assert summary(compiled)["compiled"]
    assert losses(compiled)[0]["loss_actor"] > 100
    torch.testing.assert_close(losses(compiled), losses(eager), rtol=0.05, atol=0)
    if amp == "fp16":
        assert losses(compiled)[0]["amp/skipped"] == 1
        assert 0 < learned(compiled)["optimizers"]["0/actor"][0] == learned(eager)["optimizers"]["0/actor"][0] < 20


def test_a_python_hook_selects_eager_and_fires_every_time(train, caplog):
    class Counter(rlpipe.Hook):
        calls = 0

        def before_step(self, stage, gradients):
            self.calls += 1

    assert not summary(train("compile=true", hooks=[hook := Counter()]))["compiled"]
    assert hook.calls == 20
    assert "eager instead: the hook Counter" in caplog.text


def test_a_run_that_fell_back_resumes_eager(train):
    class Impure(rlpipe.Hook):
        def after_step(self, stage, metrics):
            return metrics

    assert not rlpipe.fit(f"resume={train('compile=true', hooks=[Impure()])}", "train.steps=25")["compiled"]


def test_a_module_hook_selects_eager(train, caplog):
    calls = []

    class Attach(rlpipe.Hook):
        def on_start(self, trainer):
            trainer.objective.critic.register_forward_hook(lambda *_: calls.append(1))

    train("compile=true", hooks=[Attach()])
    assert len(calls) == 20
    assert "eager instead: the module 'critic'" in caplog.text


class Branching(BC):
    def actor_loss(self, batch):
        loss = super().actor_loss(batch) + torch.rand(())
        return loss if loss.item() > 0 else -loss


class Caching(BC):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.view = self.actor.net.head.bias.detach()

    def actor_loss(self, batch):
        return super().actor_loss(batch) * (1 + self.view.abs().sum())


@pytest.mark.heavy
@pytest.mark.parametrize(("kind", "reason"), [(Branching, "cannot be traced"), (Caching, "keeps views")])
def test_a_loss_that_cannot_be_traced_runs_eager_as_if_never_tried(train, caplog, kind, reason):
    def objective(profile):
        return kind(profile, hidden=[8], lr=0.01)

    tried = train("compile=true", name="tried", objective=objective)
    assert reason in caplog.text
    assert_identical(learned(tried), learned(train(objective=objective)))


@pytest.mark.heavy
@pytest.mark.usefixtures("traced_only")
@pytest.mark.parametrize(
    ("steps", "compiler", "choice", "reason"),
    [(19, True, False, "not repay"), (20, False, False, "no C++ compiler"), (20, True, True, "long enough")],
)
def test_auto_says_what_it_chose_and_records_it(train, monkeypatch, caplog, steps, compiler, choice, reason):
    monkeypatch.setattr(resolve, "WORTH_COMPILING", 20)
    if not compiler:
        monkeypatch.setenv("CXX", "absent-compiler")
    folder = train(*RUN, "algo=bc", "compile=auto", f"train.steps={steps}")
    assert reason in caplog.text
    assert yaml.safe_load((folder / "config.yaml").read_text())["compile"] is summary(folder)["compiled"] is choice
    assert rlpipe.fit(f"resume={folder}", "train.steps=25")["compiled"] is choice


def test_an_updates_operations_are_counted_without_a_trace_of_it():
    buffer = rlpipe.load(point_data(), 64)
    objective, batch = rlpipe.make_objective("bc", buffer, hidden=[8]), dict(buffer.sample().items(True, True))
    before = copy.deepcopy(objective.state_dict()), torch.get_rng_state()
    first, second = 2 * 64 * batch["observation"].shape[1] * 8, 2 * 64 * 8 * batch["action"].shape[1]
    # Each layer has a product for its output and one for its weights' gradient. The second also passes a gradient back.
    assert matmul_operations(objective, batch) == 2 * first + 3 * second
    assert_identical((objective.state_dict(), torch.get_rng_state()), before)


@pytest.mark.heavy
@pytest.mark.parametrize(("width", "compiles"), [(4, False), (64, True)])
def test_auto_compiles_a_short_run_whose_updates_are_costly(train, monkeypatch, width, compiles):
    monkeypatch.setattr(resolve, "_FEWEST_UPDATES", 20)
    monkeypatch.setattr(resolve, "_MANY_OPERATIONS", 10**6)
    monkeypatch.setattr(Trainer, "_compile", lambda _: True)
    options = ("algo=td3_bc", f"algo.hidden=[{width},{width}]")
    chosen = train(*options, "compile=auto")
    assert summary(chosen)["compiled"] is compiles
    assert_identical(learned(chosen), learned(train(*options, name="eager")))


def test_compile_true_without_a_compiler_is_an_error(train, monkeypatch):
    monkeypatch.setenv("CXX", "absent-compiler")
    with pytest.raises(rlpipe.RlpipeError, match=r"C\+\+ compiler"):
        train("compile=true")
