"""`policy.act`, the refusal of non-finite observations, and the restriction to logged actions."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn

import rlpipe
from algorithm_cases import RESET_INFOS
from helpers import ONE_PER_CLASS, arrays, point_data, tiny
from rlpipe.config.compose import compose
from rlpipe.networks.encoders import EncoderSettings
from rlpipe.objectives import ObservationEncoder
from rlpipe.policies.inputs import Camera
from rlpipe.policies.stored import describe, rebuild
from rlpipe.runs.objective import build_objective
from rlpipe.runs.profile import profile_of

ZERO = {"observation_mean": torch.zeros(1), "observation_std": torch.zeros(1)}
STATE = np.array([0.5])
FRAME = np.arange(6, dtype=np.uint8).reshape(1, 2, 3) * 51  # (H, W, 3)
PLANES = FRAME.transpose(2, 0, 1)


def echo(camera="top", vector="state"):
    """Return a policy whose action is its state and then its frame, from 0 to 1, channel by channel."""
    profile = rlpipe.Profile(
        **ZERO,
        action_low=-torch.ones(7),
        action_high=torch.ones(7),
        vectors={("observation", vector): (1,)},
        cameras={camera: Camera((1, 2), (1, 2))},
        encoder=EncoderSettings(nn.Flatten),
    )
    return rlpipe.Policy(profile, ObservationEncoder(profile))


@pytest.mark.parametrize(
    ("policy", "observation"),
    [
        ({}, {"observation.state": STATE, "observation.images.top": FRAME, "task": "lift", "reward": None}),
        ({}, {"observation.state": torch.tensor(STATE), "observation.images.top": torch.tensor(PLANES / 255)}),
        ({}, {"qpos": [0.5], "qvel": [9], "images": {"top": FRAME.tolist(), "side": 0}}),
        ({}, {"observations/qpos": 0.5, "observations/images/top": FRAME[..., ::-1].copy()[..., ::-1]}),
        ({}, {"agent_pos": STATE, "pixels": {"top": FRAME}}),
        ({}, {"observation": {"state": STATE, "images": {"top": PLANES}}}),
        ({}, TensorDict(observation={"state": STATE, "images": {"top": PLANES.copy()}})),
        ({}, {"state": STATE, "sensor_data": {"top": {"rgb": FRAME, "depth": 0}}}),
        ({"camera": "image"}, {"state": STATE, "img": FRAME}),
        ({"camera": "image"}, {"agent_pos": STATE, "pixels": FRAME}),
        ({"camera": "image"}, {"observation.state": STATE, "observation.image": FRAME}),
        ({"camera": "arm_rgb", "vector": "observation"}, {"observation": STATE, "arm": {"rgb": FRAME}}),
        ({"vector": "arm/angle"}, {"arm": {"angle": STATE}, "top": FRAME}),
    ],
)
def test_inputs_are_found_under_their_sources_names_and_in_either_layout(policy, observation):
    action = echo(**policy).act(observation)
    assert (type(action), action.dtype) == (np.ndarray, np.float32)
    assert action.tolist() == pytest.approx([0.5, 0, 0.6, 0.2, 0.8, 0.4, 1], abs=1e-6)


def test_a_batch_gives_a_batch_and_the_mode_is_restored():
    policy = echo()
    assert policy.act({"state": [[0], [1]], "top": np.stack([FRAME] * 2)})[:, 0].tolist() == [0, 1]
    assert policy.training


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (STATE, r"lacks observation\.images\.top.*but got one array"),
        ({"state": STATE, "observation.images.side": FRAME}, r"lacks observation\.images\.top.*images\.side"),
        ({"state": [1, 2], "top": FRAME}, r"shape \(1,\), but got \(2,\)"),
        ({"state": "high", "top": FRAME}, "needs numbers for .*'high'"),
        ({"state": None, "top": FRAME}, r"lacks observation\.state"),
        ({"state": [1e300], "top": FRAME}, "observation must be finite.*inf"),
        ({"state": STATE, "top": FRAME * np.nan}, "observation must be finite.*nan"),
        ({"state": STATE, "top": FRAME * 1.0}, "floats from 0 to 1"),
        ({"state": STATE, "top": FRAME[:, :1]}, r"shape \(3, 1, 2\), but got \(1, 1, 3\)"),
        ({"state": [[0], [1]], "top": FRAME}, "differ in their batch shapes"),
    ],
)
def test_a_wrong_observation_is_refused_by_name(observation, message):
    with pytest.raises(rlpipe.DataError, match=message):
        echo().act(observation)


@pytest.mark.heavy
@pytest.mark.parametrize("algo", ONE_PER_CLASS)
def test_act_is_the_policys_own_call_and_both_refuse_nan(algo):
    policy = rlpipe.make_objective(algo, rlpipe.load(point_data(algo)), **tiny(algo)).policy.eval()
    infos, steps = {("info", name): torch.tensor([value]) for name, value in RESET_INFOS.items()}, torch.randn(3, 2)
    torch.manual_seed(0)
    called = [
        policy(
            TensorDict({"observation": step[None], "reward": torch.ones(1), "goal": infos["info", "goal"], **infos})
        )["action"]
        for step in steps
    ]
    policy.reset()
    torch.manual_seed(0)
    for step, expected in zip(steps.numpy(), called, strict=True):
        action = policy.act(
            {"obs": step, **RESET_INFOS} if policy.reset_infos or "goal" in policy.in_keys else step, reward=1
        )
        assert (type(action), np.shape(action)) == (int if policy.action_count else np.ndarray, policy.action_shape)
        np.testing.assert_allclose(action, expected[0].detach(), atol=1e-5)
    for call in (policy.act, policy):
        with pytest.raises(
            rlpipe.DataError, match=r"the observation must be finite, but 'observation' has nan at \[1\]"
        ):
            bad = torch.tensor([0, torch.nan])
            call(TensorDict(observation=bad, goal=torch.ones(2)) if "goal" in policy.in_keys else bad)


def test_act_refuses_an_observation_that_overflows():
    policy = rlpipe.make_objective("bc", rlpipe.load(point_data()), **tiny("bc")).policy
    with pytest.raises(rlpipe.DataError, match="the action is not finite"):
        policy.act(np.full(2, np.finfo(np.float32).max))


def test_a_subclass_acts_through_its_own_forward():
    class Doubled(rlpipe.Policy):
        def forward(self, tensordict):
            return tensordict.set("action", 2 * super().forward(tensordict)["action"])

    profile = rlpipe.Profile(**ZERO, action_low=-torch.ones(1), action_high=torch.ones(1))
    assert Doubled(profile, nn.Flatten()).act([0.25]).tolist() == [0.5]  # nn.Flatten needs a batch axis


LOGGED = rlpipe.Profile(**ZERO, action_count=4, logged_actions=[1, 3])


def linear(algo, **changes):
    """Return an objective whose networks give the actions the values 9, 1, 8 and 2."""
    objective = build_objective(compose(["task=custom", f"algo={algo}"]).algo | {"hidden": []} | changes, LOGGED)
    for name, parameter in objective.named_parameters():
        parameter.data[:] = torch.tensor([9, 1, 8, 2]) if name.endswith("bias") else 0
    return objective


LINEAR_DQN = {"head_hidden": [], "dueling": False, "n_step": 1}


@pytest.mark.parametrize(("algo", "changes"), [("bc", {}), ("discrete_cql", {}), ("dqn", LINEAR_DQN)])
def test_a_policy_picks_its_best_logged_action_also_when_rebuilt(algo, changes):
    policy = linear(algo, **changes).policy
    description, weights = describe(policy), policy.state_dict()
    assert policy.act([0]) == rebuild(description, weights, {}).act([0]) == 3
    del description["logged_actions"]
    assert rebuild(description, weights, {}).act([0]) == 0


@pytest.mark.parametrize(
    ("algo", "changes"), [("discrete_cql", {}), ("dqn", LINEAR_DQN), ("dqn", LINEAR_DQN | {"double": False})]
)
def test_a_td_target_bootstraps_from_the_best_logged_action(algo, changes):
    objective = linear(algo, discount=0.5, **changes)
    data = arrays([0], timeouts=[0], successors=[0]) | {"actions": np.array([1])}
    batch = rlpipe.load(data, windows=objective.windows)[:].set("priority_weight", torch.ones(1))
    assert objective(batch)["priority"].item() == (1 + 0.5 * 2) - 1


def test_a_users_actor_is_moved_to_the_nearest_logged_action():
    class Rounding(nn.Module):
        def forward(self, state):
            return state[..., 0].long()

    policy = rlpipe.Policy(replace(LOGGED, action_count=10, logged_actions=[8, 2, 3]), Rounding())
    assert policy.act(np.arange(10)[:, None]).tolist() == [2, 2, 2, 3, 3, 3, 8, 8, 8, 8]


def test_a_profile_survives_a_checkpoint_without_its_encoder():
    profile = replace(
        profile_of(rlpipe.load(point_data("comde")).storage),
        cameras={"top": Camera((1, 2), (3, 4))},
        logged_actions=np.array([1, 3]),
        encoder=EncoderSettings(nn.Flatten),
    )
    torch.save(profile.to_plain(), file := io.BytesIO())
    loaded = rlpipe.Profile.from_plain(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert (loaded.inputs, loaded.cameras["top"].recorded_size) == (profile.inputs, (3, 4))
    assert (loaded.logged_actions, loaded.best_return, loaded.encoder) == ([1, 3], profile.best_return, None)
    torch.testing.assert_close(loaded.info_ranges, profile.info_ranges)
    with pytest.raises(rlpipe.RlpipeError, match="profile is damaged"):
        rlpipe.Profile.from_plain({"cameras": {}})
