"""Queues, ensembles and histories, with an actor whose plans can be worked out by hand."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rlpipe
from rlpipe.networks.planner import Planner
from rlpipe.policies.chunks import ChunkPolicy
from rlpipe.policies.profile import Camera


class Counting(Planner):
    """Plans the latest state, and then one more with every step. It notes what it was given."""

    def __init__(self, chunk, history):
        super().__init__()
        self.chunk, self.history, self.given = chunk, history, []

    def forward(self, state, images):
        self.given.append((state[..., 0].tolist(), images))
        return (state[:, -1:] + torch.arange(self.chunk)[:, None]) / 1024


def make(chunk=10, history=1, execute=None, ensemble=None, **fields):
    zero, bound = torch.zeros(1), torch.tensor([1024.0])
    profile = rlpipe.Profile(
        observation_mean=zero, observation_std=zero, action_low=-bound, action_high=bound, **fields
    )
    return ChunkPolicy(profile, Counting(chunk, history), execute=execute, ensemble=ensemble)


def act(policy, states, is_init=None):
    inputs = TensorDict(observation=torch.tensor(states, dtype=torch.float32)[:, None], batch_size=[len(states)])
    if is_init is not None:
        inputs["is_init"] = torch.tensor(is_init)[:, None]
    return policy(inputs)["action"][:, 0].tolist()


def test_a_plan_is_played_until_the_next_is_due():
    policy = make(execute=3)
    assert [act(policy, [100 * step])[0] for step in range(7)] == [0, 1, 2, 300, 301, 302, 600]
    assert len(policy.module.actor.given) == 3


@pytest.mark.parametrize("execute", [1, 2])
def test_the_ensemble_weighs_the_oldest_plan_most(execute):
    policy, states = make(chunk=4, execute=execute, ensemble=0.5), [0, 50, -3, 20, 70, 5, 9]  # one plan holds a zero
    for step, state in enumerate(states):
        made = [start for start in range(0, step + 1, execute) if step - start < 4]
        expected = np.average([states[at] + step - at for at in made], weights=np.exp(-0.5 * np.arange(len(made))))
        assert act(policy, [state]) == pytest.approx([expected], abs=1e-3)


@pytest.mark.parametrize("ensemble", [None, 0.01])
def test_nothing_leaks_into_the_next_episode_or_another_environment(ensemble):
    policy, fresh, undisturbed = (make(history=2, ensemble=ensemble) for _ in range(3))
    for state in (1, 2, 3):
        act(policy, [state, 10 * state])
        act(undisturbed, [10 * state])
    for step, state in enumerate(range(500, 512)):
        assert act(policy, [state, 40], [step == 0, False]) == act(fresh, [state]) + act(undisturbed, [40])
    policy.reset()
    assert act(policy, [7, 8]) == [7, 8]


def test_the_first_observation_fills_the_history():
    policy = make(history=3, execute=1)
    for state, is_init in [(1, True), (2, False), (3, False), (4, False), (9, True)]:
        act(policy, [state], [is_init])
    seen = [states[0] for states, _ in policy.module.actor.given]
    assert seen == [[1, 1, 1], [1, 1, 2], [1, 2, 3], [2, 3, 4], [9, 9, 9]]


@pytest.fixture
def seeing():
    return make(history=2, execute=4, vectors={("observation", "state"): (1,)}, cameras={"top": Camera((2, 3), (4, 6))})


def observed(**images):
    return TensorDict(observation={"state": torch.zeros(1), **({"images": images} if images else {})})


def test_frames_are_needed_only_for_a_plans_history_and_are_resized_inside(seeing):
    needed = []
    for step in range(9):
        needed.append(seeing.needs_images)
        images = {"top": torch.full((3, 4, 6), step, dtype=torch.uint8)} if needed[-1] else {}
        assert seeing(observed(**images))["action"].shape == (1,)
    assert np.flatnonzero(needed).tolist() == [0, 3, 4, 7, 8]
    frames = torch.cat([images[0] for _, images in seeing.module.actor.given])
    assert frames.shape == (3, 2, 3, 2, 3)
    assert (255 * frames[..., 0, 0, 0]).round().tolist() == [[0, 0], [3, 4], [7, 8]]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ({}, "needs a tensor under .*'top'"),
        ({"side": torch.zeros(3, 4, 6, dtype=torch.uint8)}, "'top'.*but got the keys.*'side'"),
        ({"top": torch.zeros(3, 4, 6)}, "as uint8"),
        ({"top": torch.zeros(4, 6, 3, dtype=torch.uint8)}, r"\(3, 4, 6\) or \(3, 2, 3\), but got \(4, 6, 3\)"),
    ],
)
def test_other_input_is_refused_by_name(seeing, images, message):
    with pytest.raises(rlpipe.DataError, match=message):
        seeing(observed(**images))
