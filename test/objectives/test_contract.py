"""What every algorithm under configs/algo must do."""

import math

import pytest
import torch
from tensordict import TensorDict

import rlpipe
from algorithm_cases import RESET_INFOS, case
from helpers import (
    ALGORITHMS,
    At,
    Crash,
    assert_identical,
    crash,
    learned,
    metrics,
    point_data,
    point_env,
    slow_but,
    summary,
    tiny,
)
from rlpipe.envs.evaluator import evaluating

pytestmark = pytest.mark.heavy

every_algorithm = pytest.mark.parametrize("algo", ALGORITHMS)
# Shrunk for a test, an algorithm is nearly its own `_small` preset.
TWINS = {"bc", *(algo for algo in ALGORITHMS if f"{algo}_small" in ALGORITHMS)}
twins_are_slow = pytest.mark.parametrize(
    "algo", [pytest.param(algo, marks=[pytest.mark.slow] * (algo in TWINS)) for algo in ALGORITHMS]
)


def online(algo, steps):
    return steps if case(algo).ONLINE else 0


def updates(amp):
    return 20 if amp == "fp16" else 8  # fp16 skips its first updates, until the loss scale has fallen


@pytest.mark.heavy
@every_algorithm
def test_called_on_a_batch_it_returns_losses_and_changes_nothing(algo):
    objective = rlpipe.make_objective(algo, rlpipe.load(point_data(algo)), **tiny(algo))
    buffer = rlpipe.load(point_data(algo), windows=objective.windows)
    batch = buffer.with_goals(buffer.sample(), objective.goals).select(
        *objective.in_keys, *["goals"] * bool(objective.goals)
    )
    weights, rows = {name: value.clone() for name, value in objective.state_dict().items()}, batch.clone()
    losses = [value for name, value in objective(batch).items() if name.startswith("loss")]
    assert losses
    assert all(loss.requires_grad and loss.shape == () for loss in losses)
    assert_identical(objective.state_dict(), weights)
    assert (batch == rows).all()


@pytest.mark.parametrize("algo", ["act", "comde", "dt", "tdmpc"])
def test_a_policy_with_a_memory_takes_one_reset_flag_for_all_or_one_each(algo):
    policy = rlpipe.make_objective(algo, rlpipe.load(point_data(algo)), **tiny(algo)).policy
    infos = {("info", name): torch.tensor([value] * 3) for name, value in RESET_INFOS.items()}

    def act(*is_init):
        with evaluating(policy, torch.device("cpu"), seed=0):
            inputs = {"observation": torch.ones(3, 2), "is_init": torch.tensor(is_init), **infos}
            return policy(TensorDict(inputs))["action"]

    assert_identical(act(True, True, True), act(True))
    with pytest.raises(rlpipe.DataError, match=r"needs one 'is_init' per observation, but got \(2,\)"):
        act(True, False)


@pytest.mark.amp
@pytest.mark.parametrize("amp", slow_but(["bf16", "fp16"], ["false", "bf16", "fp16"]))
@twins_are_slow
def test_it_trains_evaluates_and_reloads(train, algo, amp, device):
    live, observations = {}, torch.tensor(point_data(algo)["observations"][:8])

    def act(policy):
        policy.reset()
        with evaluating(policy, torch.device(device), seed=0):
            if "goal" in policy.in_keys:
                return policy.to(device)(observations.to(device), -observations.to(device))
            if not policy.reset_infos:
                return policy.to(device)(observations.to(device))
            infos = {("info", name): torch.tensor([value] * 8) for name, value in RESET_INFOS.items()}
            return policy.to(device)(TensorDict({"observation": observations, **infos}, [8], device=device))["action"]

    def keep(trainer):
        live["action"] = act(trainer.objective.policy)

    options = (f"algo={algo}", f"amp={amp}", f"device={device}", f"env.id={point_env(algo)}", "eval.video=false")
    steps = (f"train.steps={updates(amp) - online(algo, 3)}", f"online.steps={online(algo, 3)}", "eval.max_steps=6")
    folder = train(*options, *steps, f"checkpoint.every={updates(amp) // 2}", hooks=[At(updates(amp), keep)])
    assert all(math.isfinite(value) for line in metrics(folder) for value in line.values())
    assert summary(folder)["eval"]["episodes"] == 10
    torch.testing.assert_close(act(rlpipe.load_policy(folder)), live["action"])
    earlier, last = (rlpipe.load_policy(folder, which).state_dict() for which in (updates(amp) // 2, "last"))
    assert any(not torch.equal(earlier[name], last[name]) for name in last)


@pytest.mark.parametrize(
    ("algo", "amp"),
    [
        pytest.param(algo, amp, marks=[pytest.mark.slow] * (algo in TWINS if amp == "false" else algo != "td3_bc"))
        for algo in ALGORITHMS
        for amp in ("false", "fp16")  # the loss scale belongs to the updater, whatever the algorithm
    ],
)
def test_it_resumes_bit_for_bit(train, tmp_path, algo, amp):
    half = updates(amp) // 2 + 1  # odd, so that it falls between two delayed stages
    options = (f"algo={algo}", f"amp={amp}", f"train.steps={updates(amp)}", f"checkpoint.every={half}", "log.every=1")
    options += ("data.holdout=0.01",)
    whole = train(*options, name="whole")
    with pytest.raises(Crash):
        train(*options, name="broken", hooks=[At(half + 1, crash)])
    rlpipe.fit(f"resume={tmp_path / 'broken'}")
    assert_identical(learned(tmp_path / "broken"), learned(whole))
    untimed = [[line | {"seconds_per_update": 0} for line in metrics(run)] for run in (whole, tmp_path / "broken")]
    assert untimed[0] == untimed[1]


@twins_are_slow
def test_the_seed_decides_the_run_and_evaluating_does_not(train, algo):
    options = (f"algo={algo}", f"env.id={point_env(algo)}", "eval.video=false", f"online.steps={online(algo, 4)}")
    options += ("train.steps=4", "train.batch_size=8", "eval.max_steps=3")
    first = learned(train(*options, "eval.every=3", "eval.episodes=1", name="first"))
    assert_identical(learned(train(*options, "eval.episodes=0", name="second")), first)
    with pytest.raises(AssertionError):
        assert_identical(learned(train(*options, "seed=1", "eval.episodes=0", name="third")), first)
