import math
from unittest import mock

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rlpipe
from helpers import arrays, fit, point_data, tiny
from rlpipe.networks.flow import overlap_weights
from rlpipe.runs.evaluate import evaluate_run


def flow(data, **changes):
    return rlpipe.make_objective("flow_small", rlpipe.load(data), **tiny("flow") | changes)


def test_the_loss_by_hand():
    objective = flow(arrays([0, 1, 2]), chunk=2, patch=1)  # the actions are 0, -1 and -2, so 1, 0 and -1 in units
    batch = rlpipe.load(arrays([0, 1, 2]), windows=objective.windows)[[0, 2]]
    objective.actor.velocity = lambda noisy, time, condition: noisy
    with (
        mock.patch("torch.randn", lambda shape, device: torch.full(shape, 2.0)),
        mock.patch("torch.rand", lambda *shape, device: torch.full(shape, 0.25)),
    ):
        # The error is 1.5 + a / 4 - (a - 2). The second row's second action lies past the episode's end.
        assert objective(batch)["loss_flow"].item() == pytest.approx((2.75**2 + 3.5**2 + 4.25**2) / 3)


def test_sampling_takes_euler_steps_and_guidance_is_as_published():
    actor = flow(point_data()).actor
    actor.velocity = lambda actions, time, condition: actions + time[..., None]
    state, noise = torch.zeros(2, 1, 2), torch.ones(2, 4, 1)
    assert actor(state, noise).unique().tolist() == [1.5 + (1.5 + 0.5) / 2]
    guided = actor(state, noise, torch.tensor([0.0, torch.nan]).view(2, 1, 1), delay=1)
    first = 1 + (1 + 5 * 2 * (0 - 2)) / 2  # the estimate is 2x, and the weight is capped at 5
    second = first + (first + 0.5 + 2 * 1.5 * (0 - (1.5 * first + 0.25))) / 2
    assert guided[..., 0].tolist() == [[pytest.approx(second), 2.5, 2.5, 2.5], [2.5] * 4]


def test_the_weights_of_the_overlap():
    fading = [c * (math.exp(c) - 1) / (math.e - 1) for c in (3 / 4, 2 / 4, 1 / 4)]
    assert overlap_weights(2, 5).tolist() == pytest.approx([1, 1, *fading])


def counting(algo, **changes):
    """Return a policy whose plan from the state s is 10 s, 10 s + 1 and so on."""
    policy = rlpipe.make_objective(algo, rlpipe.load(point_data()), **tiny(algo) | changes).policy
    policy._plan = lambda inputs, *_: 10 * inputs["observation"][:, :, :1] + torch.arange(policy.chunk)[:, None]
    return policy


@pytest.mark.parametrize(
    ("algo", "changes", "expected"),
    [
        ("flow", {"chunk": 6, "execute": 3}, [0, 1, 2, 3, 4, 32, 33, 34, 62]),
        ("act", {"chunk": 6, "execute": 3, "ensemble": 0.0}, [0, 1, 2, 3, 4, (5 + 32) / 2, 33, 34, (35 + 62) / 2]),
    ],
)
def test_a_late_plan_takes_over_where_the_robot_has_got_to(algo, changes, expected):
    policy = counting(algo, **changes)
    policy.simulate_delay(2)
    assert [policy.act(np.array([step, 0.0])).item() for step in range(9)] == expected
    with pytest.raises(rlpipe.RlpipeError, match=r"needs algo\.execute from 4 to 2"):
        policy.simulate_delay(4)


def test_a_chunk_keeps_the_actions_that_run_during_the_delay():
    policy = counting("flow")
    assert policy.predict_action_chunk([1, 0], previous=[[7], [8]], delay=1).tolist() == [[7], [11], [12], [13]]
    for bad in ({"delay": 1}, {"previous": [[1, 2]]}, {"previous": [[np.nan]]}, {"previous": [[1]], "delay": -1}):
        with pytest.raises(rlpipe.DataError, match=r"(delay|previous) must"):
            policy.predict_action_chunk([1, 0], **bad)
    with pytest.raises(rlpipe.DataError, match="no batch axis"):
        policy.predict_action_chunk([[1, 0]])


@pytest.mark.heavy
def test_it_learns_both_modes_and_real_time_chunking_stays_in_one(tmp_path):
    data = point_data() | {"actions": np.repeat(np.tile([[1.5], [-1.5]], (50, 1)), 20, 0).astype(np.float32)}
    data = {name: value for name, value in data.items() if name != "next_observations"}
    sizes = ("algo.width=16", "algo.feedforward=32", "algo.sampling_steps=10", "algo.lr=0.01", "train.batch_size=64")
    fit("algo=flow_small", f"out={tmp_path / 'run'}", "train.steps=250", "data.holdout=0", *sizes, data=data)
    switches = {}
    for realtime in (True, False):
        policy = rlpipe.load_policy(tmp_path / "run", realtime=realtime)
        policy.simulate_delay(1)
        with torch.inference_mode():  # as LeRobot calls it
            actions = np.stack([policy(TensorDict(observation=torch.ones(200, 2)))["action"] for _ in range(4)])
        assert 0.35 < (actions[0] > 0).mean() < 0.65
        assert (abs(actions) > 1).mean() > 0.8
        switches[realtime] = (actions[2] * actions[3] < 0).mean()
    assert switches[True] < 0.1 < 0.35 < switches[False]


def test_a_delay_is_evaluated_and_reported_or_refused(train):
    options = {"env.id": "Point-v0", "eval.episodes": 1, "eval.video": False, "eval.delay": 2}
    folder = train("algo=flow_small", "train.steps=2")
    late, prompt = (evaluate_run({"run": folder} | options | more) for more in ({}, {"eval.delay": 0}))
    assert late["delay"] == 2
    assert late["return_mean"] != prompt["return_mean"]
    with pytest.raises(rlpipe.RlpipeError, match=r"eval\.delay needs a policy that plans chunks"):
        train("algo=bc", "env.id=Point-v0", "eval.video=false", "eval.delay=2", name="bc")
