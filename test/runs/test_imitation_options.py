"""Quantile normalisation, relative actions, weight averaging and augmentation."""

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional

import rlpipe
from helpers import At, Crash, assert_identical, crash, fit, learned, slow_but
from recordings import write_aloha
from rlpipe.buffers.augmentation import Augment
from rlpipe.policies.export import export
from rlpipe.training.checkpoints import Checkpoints

TOP, NEXT_TOP = ("observation", "images", "top"), ("next", "observation", "images", "top")


def arm(action_names=("elbow", "gripper"), state_names=("gripper", "elbow")):
    """The elbow is anywhere from 0 to 100, and is sent 1 further at each step. The gripper is sent to 5."""
    elbow = (np.linspace(0, 100, 20)[:, None] + np.arange(10)).ravel()
    names = {"action": action_names, "observation/state": state_names}
    return rlpipe.Recording(
        source="arm",
        observations={"state": np.stack([np.cos(elbow), elbow], 1).astype(np.float32)},
        actions=np.stack([elbow + 1, 0 * elbow + 5], 1).astype(np.float32),
        episode_lengths=[10] * 20,
        metadata={"names": {key: list(each) for key, each in names.items() if each}},
    )


def trained(folder, data, *overrides):
    fit(f"out={folder}", "data.holdout=0", "train.steps=2", *overrides, data=data)
    return rlpipe.load_policy(folder)


@pytest.mark.parametrize("algo", slow_but(["flow_small", "act_small"], ["flow_small", "act_small", "diffusion_small"]))
def test_relative_actions_are_differences_from_the_state_of_the_plan(tmp_path, algo):
    chunk = "algo.horizon=4" if algo.startswith("diffusion") else "algo.chunk=4"
    policy = trained(tmp_path / "run", arm(), f"algo={algo}", chunk, "algo.execute=2", "action.relative=true")
    assert policy.relative_to == [1, None]
    shift = policy.history - 1
    torch.testing.assert_close(policy.module.action_range, torch.tensor([[1.0 - shift, 5], [4 - shift, 5]]))
    windows = {"observation": range(-shift, 1), "action": range(-shift, 4 - shift)}
    targets = policy.targets(rlpipe.load(arm(), windows=windows)[[12]])[0, :, 0]
    assert targets.tolist() == pytest.approx([-1, -1 / 3, 1 / 3, 1], abs=1e-4)
    policy._unit_plan = lambda *_: torch.ones(1, policy.chunk, 2)
    actions = [policy.act({"state": [0, elbow]}).tolist() for elbow in (50, 51, 200)]
    assert actions == [pytest.approx([each, 5]) for each in (54 - shift, 54 - shift, 110)]  # the last is at its bound


@pytest.mark.heavy
def test_an_export_adds_the_state_itself(tmp_path):
    policy = trained(tmp_path / "run", arm(), "algo=flow_small", "action.relative=true", "data.normalize=quantile")
    export(policy, tmp_path / "policy.pt2")
    chunk = torch.export.load(tmp_path / "policy.pt2").module()(torch.tensor([[0.0, 70]]), torch.zeros(1, 4, 2))
    assert ((chunk[0, :, 0] - 72.5).abs() < 1.5).all()


@pytest.mark.parametrize(
    ("data", "overrides", "message"),
    [
        (arm(None, None), [], r"action\.absolute=\[6\]"),
        (arm(), ["action.absolute=[thumb]"], "has 'thumb', but the actions are"),
        (arm(state_names=("gripper", "knee")), [], "the state has no 'elbow'"),
        (arm(), ["algo=bc"], "BC cannot learn relative actions"),
    ],
)
def test_nothing_about_relative_actions_is_guessed(tmp_path, data, overrides, message):
    with pytest.raises(rlpipe.RlpipeError, match=message):
        trained(tmp_path / "run", data, "algo=flow_small", "action.relative=true", *overrides)


def test_quantiles_ignore_a_spike_and_keep_a_rare_value(tmp_path):
    values = np.stack([np.arange(201), np.arange(201) == 7], 1).astype(np.float32)
    values[-1, 0] = 1e6
    data = rlpipe.Recording(source="spike", observations=values, actions=values, episode_lengths=[201])
    policy = trained(tmp_path / "run", data, "algo=bc", "data.normalize=quantile")
    ends = torch.tensor([[2.0, 0], [198, 1]])
    for found in (policy.to_unit(ends), policy.normalize(ends)):
        torch.testing.assert_close(found, torch.tensor([[-1.0, -1], [1, 1]]), atol=3e-3, rtol=0)
    torch.testing.assert_close(policy.from_unit(policy.to_unit(ends * 2)), ends * 2)


def weights(trainer):
    return torch.cat([weight.detach().flatten() for weight in trainer.objective.parameters()])


@pytest.mark.parametrize("compiled", [False, True])
def test_the_average_is_saved_and_training_goes_on_from_the_weights(train, traced_only, compiled):
    seen, options = [], ("algo=bc", "algo.lr=0.1", "train.steps=6", f"compile={compiled}")
    train(*options, name="plain", hooks=[At(step, lambda trainer: seen.append(weights(trainer))) for step in range(7)])
    average = seen[0]
    for done, each in enumerate(seen[1:], start=1):
        average = average.lerp(each, max(0.4, (1 + done) ** -0.75))
    policy = rlpipe.load_policy(train(*options, "train.ema=0.6", "log.every=2"))
    torch.testing.assert_close(torch.cat([weight.flatten() for weight in policy.parameters()]), average)


@pytest.mark.heavy
def test_stacked_seeds_average_as_single_runs_do(train):
    options = ("algo=bc", "algo.lr=0.01", "train.steps=6", "train.ema=0.9", "log.every=2")
    alone, stacked = train(*options, "seed=1", name="alone"), train(*options, "seeds=[0,1]") / "seed-1"
    torch.testing.assert_close(learned(stacked)["objective"], learned(alone)["objective"])


@pytest.mark.heavy
def test_augmentation_and_averaging_resume_exactly_and_leave_validation_alone(tmp_path, device):
    options = ["algo=flow_small", f"data.path={write_aloha(tmp_path / 'set', [5] * 4)}", f"device={device}"]
    options += ["train.batch_size=4", "checkpoint.every=2", "train.ema=0.9", "data.holdout=0.3", "train.steps=4"]
    changes = ["augment.brightness=0.3", "augment.hue=0.1", "augment.crop=0.1", "augment.rotation=5"]
    fit(*options, *changes, f"out={tmp_path / 'whole'}")
    with pytest.raises(Crash):
        fit(*options, *changes, f"out={tmp_path / 'broken'}", hooks=[At(3, crash)])
    rlpipe.fit(f"resume={tmp_path / 'broken'}")
    if device == "cpu":
        assert_identical(learned(tmp_path / "broken"), learned(tmp_path / "whole"))
    assert Checkpoints(tmp_path / "whole").load("last")["training"]["updater"]["average"]["in_use"]
    fit(*options, f"out={tmp_path / 'plain'}")
    with pytest.raises(AssertionError):
        assert_identical(learned(tmp_path / "plain"), learned(tmp_path / "whole"))
    untrained = [fit(*options, *each, "train.steps=0", f"out={tmp_path / str(len(each))}") for each in ([], changes)]
    assert untrained[0]["validation"] == untrained[1]["validation"]


class Largest:
    def uniform(self, low, high, size):
        return np.full(size, high, float)


@pytest.mark.parametrize(
    ("amounts", "oracle"),
    [
        ({"brightness": 0.2}, lambda frames: functional.adjust_brightness(frames, 1.2)),
        ({"contrast": 0.3}, lambda frames: functional.adjust_contrast(frames, 1.3)),
        ({"saturation": 0.5}, lambda frames: functional.adjust_saturation(frames, 1.5)),
        ({"rotation": 20}, lambda frames: functional.rotate(frames, 20, functional.InterpolationMode.BILINEAR)),
        ({"crop": 0.5}, lambda frames: functional.resize(frames[..., 10:, 15:], [20, 30])),
    ],
)
def test_each_change_is_torchvisions(amounts, oracle, device):
    frames = torch.randint(60, 180, (2, 3, 20, 30), dtype=torch.uint8)
    changed = Augment(**amounts)({TOP: frames.to(device)}, Largest())[TOP].cpu()
    assert (changed.int() - oracle(frames))[..., 5:-5, 5:-5].abs().max() <= 1


def test_a_hue_turns_colours_and_keeps_grey():
    pixels = torch.tensor([[180, 90, 90], [120, 120, 120]], dtype=torch.uint8).view(2, 3, 1, 1)
    red, grey = Augment(hue=1 / 3)({TOP: pixels}, Largest())[TOP].flatten(1).tolist()
    assert red[0] < max(red)
    assert grey == [120] * 3


def test_a_window_and_its_successor_change_together_and_an_absent_camera_stays_black():
    frames = torch.randint(256, (3, 8, 8), dtype=torch.uint8).expand(4, 2, -1, -1, -1).clone()
    frames[3] = 0
    augment = Augment(brightness=0.3, contrast=0.4, saturation=0.5, hue=0.1, rotation=5, crop=0.1)
    batch = augment({TOP: frames, NEXT_TOP: frames[:, 0], ("mask", *TOP): frames}, np.random.default_rng(0))
    assert_identical(batch[TOP][:, 1], batch[TOP][:, 0])
    assert_identical(batch[TOP][:, 0], batch[NEXT_TOP])
    assert batch["mask", *TOP] is frames
    assert not batch[TOP][3].any()
    assert not torch.equal(batch[TOP][0], batch[TOP][1])
