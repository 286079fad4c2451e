"""Runs on robots' recordings, with a simulator and without."""

import json
import math

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rlpipe
from helpers import At, Crash, assert_identical, crash, fit, learned, metrics, need, summary
from recordings import write_aloha, write_lerobot, write_pickle, xarm_data
from rlpipe.runs.evaluate import evaluate_run
from rlpipe.tasks import TASKS
from rlpipe.training.checkpoints import Checkpoints

pytestmark = pytest.mark.heavy

both_algorithms = pytest.mark.parametrize("algo", ["act", "diffusion"])


@pytest.fixture
def train(tmp_path):
    data = write_aloha(tmp_path / "data", [6, 3, 5, 4], jpeg=True, cameras=("top", "wrist"))

    def train(*overrides, name="run", **options):
        fit(f"data.path={data}", "train.batch_size=4", f"out={tmp_path / name}", *overrides, **options)
        return tmp_path / name

    return train


@pytest.mark.end_to_end
@pytest.mark.amp
@pytest.mark.parametrize(
    ("task", "algo", "online", "amp"),
    [
        pytest.param(*run, amp, marks=[pytest.mark.slow] * (amp != usual))
        for *run, usual in [
            ("aloha_sim_transfer_cube_scripted", "act", 0, "true"),
            ("pusht", "diffusion", 0, "true"),
            ("xarm_lift_medium", "tdmpc", 2, "false"),
        ]
        for amp in ("false", "true")
    ],
)
def test_train_and_then_evaluate_from_real_pixels(real, tmp_path, task, algo, online, amp, device):
    need(TASKS[task].env.id.partition("/")[0])
    import av

    data = (f"task={task}", f"data.path={real(f'lerobot/v1_video/{task}')}", "data.image_size=48")
    steps = (
        f"train.steps={3 - online}",
        f"online.steps={online}",
        "train.batch_size=2",
        "eval.episodes=1",
        "eval.max_steps=4",
    )
    trained = fit(*data, *steps, f"algo={algo}", f"amp={amp}", f"device={device}", f"out={tmp_path}")
    assert (trained["precision"] == "fp32") == (amp == "false")
    assert trained.get("online", {"env_steps": 0})["env_steps"] == online
    assert {"success_rate", "max_reward_mean", "return_mean"} < trained["eval"].keys()
    assert trained["eval"].items() < evaluate_run({"run": tmp_path, "device": device}).items()
    for video in ("step", "eval"):
        with av.open(tmp_path / f"videos/{video}-000000003.mp4") as container:
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        assert len(frames) >= 2
        assert min(frame.std() for frame in frames) > 10


@both_algorithms
def test_without_a_simulator_it_validates_and_keeps_the_best(train, algo):
    folder = train(f"algo={algo}", "eval.every=5", "algo.lr=1e-2")
    losses = {line["step"]: line["validation/loss"] for line in metrics(folder) if "validation/loss" in line}
    assert list(losses) == [5, 10, 15, 20]
    assert Checkpoints(folder).load("best")["step"] == min(losses, key=losses.get)
    validation = summary(folder)["validation"]
    assert (validation["episodes"], validation["loss"]) == (1, losses[20])
    assert evaluate_run({"run": folder})["validation"]["action_error"] == validation["action_error"]


@pytest.mark.pictures
@pytest.mark.parametrize("algo", ["act", pytest.param("diffusion", marks=pytest.mark.slow)])
def test_training_and_evaluating_draw_the_predictions(train, algo):
    evaluate_run({"run": (folder := train(f"algo={algo}", "train.steps=1"))})
    assert all((folder / name).stat().st_size > 10_000 for name in ("predictions.png", "eval-predictions.png"))


def test_held_out_episodes_are_never_trained_on_and_their_error_is_the_policys(train):
    class Watch(rlpipe.Hook):
        def before_forward(self, stage, batch):
            seen.update(batch["observation", "state"][:, 0].tolist())

    seen = set()
    folder = train("algo=bc", "train.batch_size=64", "data.holdout=0.5", hooks=[Watch()])
    held_out = torch.tensor(sorted(set(range(18)) - seen), dtype=torch.float32)
    assert held_out.tolist() == list(range(9, 18))
    states = held_out[:, None].expand(-1, 4)
    predicted = rlpipe.load_policy(folder)(TensorDict(observation={"state": states}))["action"]
    assert summary(folder)["validation"]["action_error"] == pytest.approx((predicted + states).abs().mean().item())


@pytest.mark.parametrize("algo", ["act", pytest.param("diffusion", marks=pytest.mark.slow)])
def test_prefetched_frames_resume_bit_for_bit(train, tmp_path, algo):
    options = (f"algo={algo}", "train.steps=8", "checkpoint.every=3", "eval.every=2")
    with pytest.raises(Crash):
        train(*options, name="broken", hooks=[At(5, crash)])
    rlpipe.fit(f"resume={tmp_path / 'broken'}")
    assert_identical(learned(tmp_path / "broken"), learned(train(*options)))


@both_algorithms
def test_a_policy_takes_the_datas_inputs_and_its_way_of_acting_can_change(train, algo):
    folder = train(f"algo={algo}", "train.steps=1", "data.cameras=[wrist]", "data.image_size=12", "data.fps=30")
    policy = rlpipe.load_policy(folder, execute=2)
    assert policy.inputs == {("observation", "state"): (4,), ("observation", "images", "wrist"): (3, 12, 16)}
    assert (policy.fps, policy.execute) == (30, 2)
    frame = np.zeros((3, 24, 32), np.uint8)
    assert policy(TensorDict(observation={"state": np.zeros(4), "images": {"wrist": frame}}))["action"].shape == (4,)
    with pytest.raises(rlpipe.RlpipeError, match="width cannot change"):
        rlpipe.load_policy(folder, width=3)
    change = {"algo.ensemble": 0.01} if algo == "act" else {"algo.sampler": "ddim"}
    evaluate_run({"run": folder} | change)
    assert list(json.loads((folder / "eval.json").read_text())["acting"].values()) == list(change.values())


@pytest.mark.parametrize(("cameras", "other"), [("null", ("images", "top")), ("[]", ("environment_state",))])
def test_objects_poses_stand_in_for_cameras(tmp_path, cameras, other):
    data = write_aloha(tmp_path / "data", **{"observations/env_state": 1})
    fit("algo=act", "train.steps=0", f"data.path={data}", f"data.cameras={cameras}", f"out={tmp_path / 'run'}")
    assert [key[1:] for key in rlpipe.load_policy(tmp_path / "run").inputs] == [("state",), other]


@pytest.mark.parametrize("algo", ["iql", "act", "tdmpc"])
@pytest.mark.parametrize("layout", ["xarm", "lerobot"])
def test_other_layouts_train_as_they_are(tmp_path, layout, algo):
    data = write_pickle(tmp_path, xarm_data()) if layout == "xarm" else write_lerobot(tmp_path, "v3.0")
    fit(f"algo={algo}", "train.steps=2", f"data.path={data}", f"out={tmp_path / 'run'}")
    assert all(math.isfinite(value) for value in metrics(tmp_path / "run")[0].values())
    assert len(rlpipe.load_policy(tmp_path / "run").inputs) == (1 if algo == "iql" else 2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algo=iql", r"needs \('next', 'reward'\).*algo=act"),
        ("algo=bc data.cameras=[rear]", "has no camera 'rear'"),
        ("algo=act algo.execute=6", "must be from 1 to 5"),
        ("algo=act task=pusht", "does not fit the environment gym_pusht/PushT-v0"),
        ("algo=diffusion algo.widths=[8,8] algo.horizon=15", "multiple of 2"),
        ("algo=act data.holdout=1", "data.holdout=1"),
    ],
)
def test_a_mistake_is_named_before_training(train, tmp_path, overrides, message):
    if "pusht" in overrides:
        need("gym_pusht")
    with pytest.raises(rlpipe.RlpipeError, match=message):
        train(*overrides.split())
    assert not (tmp_path / "run").exists()
