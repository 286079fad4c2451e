"""The updater against torch.optim, and its behaviour under AMP."""

import copy
import math

import pytest
import torch
from torch import nn

import rlpipe
from helpers import ALGORITHMS, assert_identical, metrics, point_data, tiny
from rlpipe.objectives import Adam, Descend, Objective, Track
from rlpipe.training.precision import LossScaler, Precision
from rlpipe.training.updater import OptimizerOverrides, Updater

CPU = Precision(torch.device("cpu"))


class Regression(Objective):
    def __init__(self, stages):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
        self.target = copy.deepcopy(self.net).requires_grad_(False)
        self.stages = lambda: stages(self)

    def fit_loss(self, batch):
        return (self.net(batch["x"]) - 5).square().mean()


def run(updater, steps, batch):
    batch = {key: value.to(updater.precision.device) for key, value in batch.items()}
    updates = [updater.update(batch, step) for step in range(steps)]
    return [dict(zip(each.names, each.values.tolist(), strict=True)) for each in updates]


def offline(algo, precision, hooks=()):
    objective = rlpipe.make_objective(algo, rlpipe.load(point_data(algo)), **tiny(algo))
    buffer = rlpipe.load(point_data(algo), batch_size=32, windows=objective.windows)
    sample = buffer.with_goals(buffer.sample(), objective.goals)
    keys = [*objective.in_keys, *(key for key in sample.keys(True, True) if key[0] == "goals")]
    return Updater(objective, precision, steps=10, hooks=hooks), {key: sample[key] for key in keys}


def everything(updater):
    return copy.deepcopy({"weights": updater.objective.state_dict(), "moments": updater.state_dict()["optimizers"]})


def test_steps_match_torch_optim_with_decay_clipping_and_a_schedule():
    settings = Adam(0.05, betas=(0.8, 0.99), eps=1e-6, weight_decay=0.1, schedule="cosine")
    objective = Regression(lambda self: [Descend(self.fit_loss, self.net, settings, clip=2.0)])
    oracle, batch = copy.deepcopy(objective), {"x": torch.randn(16, 3)}
    optimizer = torch.optim.AdamW(oracle.net.parameters(), 0.05, (0.8, 0.99), 1e-6, 0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
    for line in run(Updater(objective, CPU, steps=30), 30, batch):
        optimizer.zero_grad()
        (loss := oracle.fit_loss(batch)).backward()
        norm = nn.utils.clip_grad_norm_(oracle.net.parameters(), 2.0)
        expected = {"loss_fit": loss.item(), "grad_norm/net": norm.item(), "lr/net": schedule.get_last_lr()[0]}
        assert line == pytest.approx(expected, rel=1e-3)
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(objective.net.state_dict(), oracle.net.state_dict())


@pytest.mark.heavy
def test_the_moments_of_a_dead_unit_end_at_zero_and_never_turn_subnormal():
    updater = Updater(Regression(lambda own: [Descend(own.fit_loss, own.net, Adam(1e-3))]), CPU, steps=1000)
    updater.update({"x": torch.ones(2, 3)}, 0)
    mean = updater.moments[0]
    assert mean.all()
    for step in range(1, 1000):
        updater.update({"x": torch.zeros(2, 3)}, step)
        assert ((mean == 0) | (mean.abs() >= torch.finfo().tiny)).all()
    assert not mean.any()


def test_optimizer_overrides_replace_the_stages_schedule():
    objective = Regression(lambda self: [Descend(self.fit_loss, self.net, Adam(1.0, schedule="cosine"))])
    lines = run(
        Updater(objective, CPU, steps=6, overrides=OptimizerOverrides(schedule="linear", warmup=2)),
        6,
        {"x": torch.ones(2, 3)},
    )
    assert [line["lr/net"] for line in lines] == [0.5, 1, 1, 0.75, 0.5, 0.25]


def test_stages_run_in_order_and_only_when_due():
    objective = Regression(
        lambda self: [Descend(self.fit_loss, self.net, Adam(0.1)), Track(self.net, self.target, 0.25, every=2)]
    )
    updater, start, batch = Updater(objective, CPU, steps=2), objective.net[2].bias.item(), {"x": torch.ones(2, 3)}
    updater.update(batch, 0)
    assert objective.target[2].bias.item() == start
    updater.update(batch, 1)
    assert objective.target[2].bias.item() == pytest.approx(0.75 * start + 0.25 * objective.net[2].bias.item())


def test_a_parameter_in_two_groups_belongs_to_the_first():
    objective = Regression(lambda self: [Descend(self.fit_loss, {self.net[0]: Adam(0.001), self.net: Adam(0.1)})])
    run(Updater(objective, CPU, steps=1), 1, {"x": torch.ones(2, 3)})
    moved = [(objective.net[layer].bias - objective.target[layer].bias).abs().max().item() for layer in (0, 2)]
    assert moved == pytest.approx([0.001, 0.1], rel=1e-3)  # Adam's first step is the learning rate


@pytest.mark.amp
def test_hook_points_come_in_order_around_scaling_and_clipping(device):
    seen = []

    def recorder(point):
        def record(self, stage, value):
            bias = value.get("net.2.bias", None)
            seen.append((point, stage, torch.is_autocast_enabled(device), None if bias is None else abs(bias.item())))

        return record

    points = ["before_forward", "after_forward", "after_backward", "before_clip", "before_step", "after_step"]
    hook = type("Recorder", (rlpipe.Hook,), {point: recorder(point) for point in points})()

    class Tiny(Regression):
        def fit_loss(self, batch):
            return 0.25 * self.net[2].bias.sum()

    objective = Tiny(lambda self: [Descend(self.fit_loss, self.net, Adam(0.1), clip=0.125)])
    run(Updater(objective, Precision(torch.device(device), "fp16"), steps=1, hooks=[hook]), 1, {"x": torch.ones(2, 3)})
    gradients = [None, None, 0.25 * 2**16, 0.25, pytest.approx(0.125, rel=1e-4), None]
    assert seen == [(p, "fit_loss", p == "after_forward", g) for p, g in zip(points, gradients, strict=True)]


@pytest.mark.amp
@pytest.mark.parametrize(
    ("amp", "dtype"), [("false", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_hidden_layers_use_the_half_type_and_heads_fp32_in_training_and_evaluation(train, amp, dtype, device):
    seen = set()

    class Watch(rlpipe.Hook):
        def on_start(self, trainer):
            actor, critic = trainer.objective.actor.net, trainer.objective.critic.net
            for name, layer in {"hidden": actor.hidden[0], "q": critic.hidden[1], "head": critic.head}.items():
                layer.register_forward_hook(
                    lambda module, _, out, name=name: seen.add((name, module.training, out.dtype))
                )

    train(f"amp={amp}", f"device={device}", "env.id=Point-v0", "eval.video=false", "train.steps=2", hooks=[Watch()])
    assert seen == {
        ("hidden", True, dtype),
        ("hidden", False, dtype),
        ("q", True, dtype),
        ("head", True, torch.float32),
    }


@pytest.mark.amp
def test_a_later_stage_sees_the_weights_that_an_earlier_one_stepped():
    objective = Regression(lambda self: [Descend(self.fit_loss, self.net, Adam(0.1)) for _ in range(2)])
    (line,) = run(Updater(objective, Precision(torch.device("cpu"), "bf16"), steps=1), 1, {"x": torch.ones(2, 3)})
    assert line["loss_fit/1"] < 0.9 * line["loss_fit"]


@pytest.mark.heavy
@pytest.mark.amp
@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize("which", [0, -1])
def test_an_overflow_in_any_stage_leaves_weights_moments_and_targets(algo, which, device):
    class Overflow(rlpipe.Hook):
        stage = None

        def after_backward(self, stage, gradients):
            if stage == self.stage:
                return gradients | {next(iter(gradients)): next(iter(gradients.values())) + math.inf}

    updater, batch = offline(algo, Precision(torch.device(device), "fp16"), [hook := Overflow()])
    updater.scaler.scale.fill_(64)
    assert run(updater, 1, batch)[0]["amp/skipped"] == 0
    before, hook.stage = (
        everything(updater),
        [stage for stage in updater.stages if isinstance(stage, Descend)][which].name,
    )
    assert updater.update(batch, 1).values.isfinite().all()
    assert_identical(everything(updater), before)
    assert updater.scaler.scale == 32


@pytest.mark.amp
def test_the_scale_follows_torchs_grad_scaler(monkeypatch):
    monkeypatch.setattr(LossScaler, "GROWTH_INTERVAL", 3)
    ours, theirs = LossScaler(), torch.amp.GradScaler("cpu", growth_interval=3)
    weight = nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([weight])
    for finite in torch.rand(60) > 0.25:
        optimizer.zero_grad()
        theirs.scale(weight * (1 if finite else math.inf)).backward()
        theirs.step(optimizer)
        theirs.update()
        ours.update(finite)
        assert ours.scale == theirs.get_scale()


@pytest.mark.heavy
@pytest.mark.amp
@pytest.mark.parametrize("amp", ["false", "bf16", "fp16"])
def test_actions_at_the_bounds_give_finite_losses(tmp_path, amp, device):
    data = point_data() | {"actions": (point_data()["actions"] > 0) * 2.0 - 1}
    rlpipe.fit(
        f"amp={amp}",
        f"device={device}",
        "train.steps=3",
        "train.batch_size=8",
        f"out={tmp_path}",
        data=rlpipe.load(data),
    )
    assert math.isfinite(metrics(tmp_path)[0]["loss_actor"])
