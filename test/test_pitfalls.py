"""Faults that other tools have had, on the smallest inputs that show them. Most others stand with their modules."""

import json

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data.replay_buffers import PrioritizedSampler, SliceSampler

import helpers
import rlpipe
from algorithm_cases import RESET_INFOS
from helpers import ONE_PER_CLASS, At, arrays, assert_identical, column, point_data, point_env
from recordings import numbers, write_lerobot
from rlpipe.config.compose import defaults
from rlpipe.data.conversion import convert
from rlpipe.data.sources import LoadOptions
from rlpipe.objectives import Adam, Descend, Objective
from rlpipe.runs.objective import build_objective
from rlpipe.runs.profile import profile_of
from rlpipe.training.precision import Precision


def build(algo, profile):
    """As `make_objective`, without composing each time."""
    values = defaults(algo, "custom")
    own = {key.removeprefix("algo."): values[key] for key in values if key.startswith("algo.")}
    return build_objective(own | helpers.tiny(algo), profile)


@pytest.mark.parametrize("way", ["windows", "slices"])
def test_an_episodes_last_step_is_sampled(way):
    options = {"windows": {"action": [0]}} if way == "windows" else {"sampler": SliceSampler(slice_len=1)}
    assert set(column(rlpipe.load(arrays([0, 1], terminals=[1]), **options).sample(), "step")) == {0, 1}


@pytest.mark.amp
@pytest.mark.parametrize("algo", ["iql", "awac", "cql", "sac"])
def test_actions_of_one_and_minus_one_give_finite_losses_and_gradients_in_each_precision(algo):
    buffer = rlpipe.load(arrays(range(2), terminals=[1]) | {"actions": np.array([[1.0, -1], [-1, 1]])})
    objective = build(algo, profile_of(buffer.storage))
    objective.actor.net.head.bias.data[:2] = torch.tensor([50, -50])  # the actor's own actions are 1 and -1 too
    for amp in (False, "bf16", "fp16"):
        with Precision(torch.device("cpu"), amp).autocast():
            loss = sum(value for name, value in objective(buffer[:]).items() if name.startswith("loss"))
        gradients = torch.autograd.grad(loss, list(objective.actor.parameters()))
        assert all(value.isfinite().all() for value in (loss, *gradients))


@pytest.mark.heavy
@pytest.mark.parametrize("algo", ONE_PER_CLASS)
def test_a_constant_joint_that_moves_later_gives_finite_actions(algo):
    data, continuous = point_data(algo), point_env(algo) == "Point-v0"
    assert (data["observations"][:, 1] == 1).all()
    if continuous:
        data = data | {"actions": np.c_[data["actions"], np.full(len(data["actions"]), 7.0)]}
    objective = build(algo, profile_of(rlpipe.load(data).storage))
    batch = (buffer := rlpipe.load(data, 8, windows=objective.windows)).with_goals(buffer.sample(), objective.goals)
    assert all(value.isfinite().all() for value in objective(batch).values())

    infos = {("info", name): torch.tensor([value]) for name, value in RESET_INFOS.items()} | {"goal": torch.ones(1, 2)}
    with torch.no_grad():
        action = objective.policy.eval()(TensorDict({"observation": torch.tensor([[0, 1.5]]), **infos}, [1]))["action"]
    assert action.isfinite().all()
    if continuous:
        assert action[0, 1].item() == pytest.approx(7)


def test_a_policy_acts_the_same_once_its_data_is_deleted(train, tmp_path):
    observations, live = torch.tensor([[0.3, 1], [-40, 9]]), []
    folder = train(hooks=[At(20, lambda trainer: live.append(trainer.objective.policy(observations)))])
    (tmp_path / "point.hdf5").unlink()
    assert_identical([rlpipe.load_policy(folder)(observations)], live)


def test_the_environment_gets_actions_that_are_scaled_once(train, monkeypatch):
    class Quarter(Objective):
        def __init__(self, profile):
            super().__init__()
            self.in_keys, self.actor = ["observation"], nn.Linear(2, 1)
            self.actor.weight.data[:], self.actor.bias.data[:] = 0, 0.25
            self.policy = rlpipe.Policy(profile, self.actor)

        def stages(self):
            return [Descend(lambda batch: 0 * self.actor(batch["observation"]).sum(), self.actor, Adam(1))]

    received, step = [], helpers.Point.step
    point_data()  # made before the environment is watched
    monkeypatch.setattr(helpers.Point, "step", lambda env, action: received.append(action.item()) or step(env, action))
    options = ("env.id=Point-v0", "train.steps=1", "online.steps=3", "eval.episodes=1", "eval.video=false")
    train(*options, objective=Quarter)
    assert received == [0.5] * (20 + 3 + 20)  # an evaluation after each phase


def test_image_statistics_do_not_overflow(tmp_path):
    frames = np.zeros((3, 3, 32, 32), np.uint8)
    frames[:, :, 16:] = 255
    recording = rlpipe.Recording(source="made", observations={"images/top": frames}, actions=np.zeros((3, 1)))
    convert(recording, tmp_path / "set", "lerobot", LoadOptions())
    statistics = json.loads((tmp_path / "set/meta/stats.json").read_text())["observation.images.top"]
    assert np.ravel([statistics["mean"], statistics["std"]]).tolist() == [0.5] * 6


def test_a_loaded_buffers_priorities_can_be_saved_and_restored(tmp_path):
    data = arrays(range(4), terminals=[3])
    saved, restored = (rlpipe.load(data, sampler=PrioritizedSampler(4, alpha=1, beta=1)) for _ in range(2))
    saved.update_priority(torch.arange(4), torch.tensor([1.0, 2, 4, 8]))
    saved.sampler.dumps(tmp_path)
    restored.sampler.loads(tmp_path)
    sample = restored.sample()
    weights = dict(zip(column(sample, "index"), column(sample, "priority_weight"), strict=True))
    assert weights == pytest.approx({0: 1, 1: 1 / 2, 2: 1 / 4, 3: 1 / 8})


@pytest.mark.parametrize("layout", ["arrays", "lerobot"])
def test_leaving_an_episode_out_changes_no_window_of_the_others(layout, tmp_path):
    source = arrays(range(9), timeouts=[2, 6, 8]) if layout == "arrays" else write_lerobot(tmp_path, "v3.0", [3, 4, 2])
    windows = {"observation": [-2, 0], "action": range(3)}
    whole, chosen = (rlpipe.load(source, windows=windows, exclude_episodes=left_out) for left_out in ([], [0]))
    keys = ("observation", "action", "mask", "step")
    assert_identical(chosen[:].select(*keys).to_dict(), whole[3:].select(*keys).to_dict())
    seen = chosen[:]["observation"]
    rows = seen[..., 0].tolist() if layout == "arrays" else numbers(seen["images", "image"])
    assert rows == [[3, 3], [3, 4], [3, 5], [4, 6], [7, 7], [7, 8]]


@pytest.mark.parametrize("kind", ["d4rl", "minari", "lerobot"])
def test_joining_filtered_sets_brings_no_episode_back_and_shifts_no_reward(kind, tmp_path):
    source, halves = arrays(range(9), timeouts=[2, 6], terminals=[4, 8]), [tmp_path / "first", tmp_path / "second"]
    for target, left_out in zip(halves, ([2, 3], [0, 1]), strict=True):
        convert(source, target, kind, LoadOptions(exclude_episodes=left_out))
    rows = rlpipe.load(halves)[:]
    assert column(rows, "episode") == [0, 0, 0, 1, 1, 2, 2, 3, 3]
    assert column(rows, "next", "reward") == [1, 2, 3, 4, 5, 6, 7, 8, 9]
