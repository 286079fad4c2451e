"""Real files, with the d4rl package as the oracle."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchrl.envs import DoubleToFloat, GymEnv, TransformedEnv

import rlpipe
from helpers import arrays, column, read, where, write
from rlpipe.buffers import D4RLExperienceReplay

pytestmark = pytest.mark.d4rl

SUBSET = "walker2d_medium_replay-v2_subset.hdf5"
# Rows and episodes of each file.
FILES = {
    "ant_medium-v2.hdf5": (2000, 2),
    "antmaze-medium-diverse-v0.hdf5": (67, 1),
    "antmaze-umaze-v0.hdf5": (1402, 2),
    "door-cloned-v0.hdf5": (300, 2),
    "door-cloned-v1.hdf5": (400, 2),
    "door-expert-v1.hdf5": (400, 2),
    "door-human-v0.hdf5": (300, 2),
    "halfcheetah_medium-v2.hdf5": (2000, 2),
    "halfcheetah_medium_replay-v1.hdf5": (2000, 2),
    "hopper_medium.hdf5": (524, 2),
    "hopper_random-v1.hdf5": (50, 2),
    "pen-human-v1.hdf5": (400, 2),
    "walker2d_medium-v2.hdf5": (2000, 2),
    "walker2d_medium.hdf5": (747, 2),
    "walker2d_medium_replay-v1.hdf5": (31, 2),
    SUBSET: (10_394, 40),
}


def get_dataset(d4rl, path):
    shapes = {name: SimpleNamespace(shape=array.shape[1:]) for name, array in read(path).items() if "/" not in name}
    env = SimpleNamespace(observation_space=shapes["observations"], action_space=shapes["actions"])
    return d4rl.offline_env.OfflineEnv.get_dataset(env, h5path=path)


def assert_same_transitions(rows, expected):
    keys = {
        "observations": "observation",
        "actions": "action",
        "next_observations": ("next", "observation"),
        "rewards": ("next", "reward"),
        "terminals": ("next", "terminal"),
    }
    for name, key in keys.items():
        ours = rows[key].numpy()
        np.testing.assert_array_equal(ours[:, 0] if expected[name].ndim == 1 else ours, expected[name], strict=True)


@pytest.mark.parametrize("name", FILES)
def test_rows_are_the_files_own(real_files, name):
    stored, rows = read(real_files / name), rlpipe.load(real_files / name)[:]
    assert (len(rows), int(rows["episode"][-1]) + 1) == FILES[name]
    for key, ours in (("observations", "observation"), ("actions", "action"), ("rewards", ("next", "reward"))):
        np.testing.assert_array_equal(rows[ours].flatten(), stored[key].astype(np.float32).flatten())
    assert where(rows, "terminal") == np.flatnonzero(stored["terminals"]).tolist()
    if "timeouts" in stored:
        assert where(rows, "timeout") == np.flatnonzero(stored["timeouts"]).tolist()
    if "next_observations" in stored:
        np.testing.assert_array_equal(rows["next", "observation"], stored["next_observations"].astype(np.float32))
    else:
        inside = rows["episode"][1:] == rows["episode"][:-1]
        assert column(rows, "next", "known") == [*inside.tolist(), False]
        assert torch.equal(rows["next", "observation"][:-1], rows["observation"][1:] * inside[:, None])
    for key in (key for key in stored if key.startswith("infos/")):
        np.testing.assert_array_equal(rows["info", key.removeprefix("infos/")], stored[key])


def test_metadata_is_an_attribute(real_files):
    metadata = rlpipe.load(real_files / "walker2d_medium-v2.hdf5").metadata
    assert metadata["algorithm"] == "SAC"
    assert metadata["policy"]["fc0"]["weight"].shape == (256, 17)


@pytest.mark.parametrize("dropped", [["timeouts"], ["next_observations"], ["timeouts", "next_observations"]])
def test_episodes_survive_missing_keys(real_files, tmp_path, dropped):
    name = "halfcheetah_medium-v2.hdf5"
    stored = {key: value for key, value in read(real_files / name).items() if key not in dropped}
    rows = rlpipe.load(write(tmp_path / name, stored))[:]
    assert where(rows, "timeout") == [999, 1999]
    assert int(rows["next", "known"].sum()) == (1998 if "next_observations" in dropped else 2000)


@pytest.mark.heavy
@pytest.mark.parametrize("name", FILES)
def test_the_dict_from_get_dataset_loads_like_the_file(d4rl, real_files, name):
    from_dict, from_file = rlpipe.load(get_dataset(d4rl, real_files / name)), rlpipe.load(real_files / name)
    assert (from_dict[:] == from_file[:]).all()
    assert from_dict.metadata.keys() == from_file.metadata.keys()


@pytest.mark.heavy
@pytest.mark.parametrize("terminate_on_end", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_from_env_false_is_qlearning_dataset(d4rl, real_files, name, terminate_on_end):
    env = SimpleNamespace(_max_episode_steps=1000)
    expected = d4rl.qlearning_dataset(env, get_dataset(d4rl, real_files / name), terminate_on_end)
    buffer = D4RLExperienceReplay(real_files / name, 8, from_env=False, terminate_on_end=terminate_on_end)
    assert_same_transitions(buffer[:], expected)


@pytest.mark.heavy
@given(
    terminals=st.lists(st.integers(0, 24)),
    timeouts=st.none() | st.lists(st.integers(1, 24)),
    limit=st.integers(2, 7),
    terminate_on_end=st.booleans(),
)
def test_from_env_false_keeps_d4rls_step_counter(d4rl, terminals, timeouts, limit, terminate_on_end):
    data = arrays(range(25), terminals=terminals, timeouts=timeouts)
    expected = d4rl.qlearning_dataset(SimpleNamespace(_max_episode_steps=limit), data, terminate_on_end)
    buffer = D4RLExperienceReplay(data, from_env=False, terminate_on_end=terminate_on_end, time_limit=limit)
    assert_same_transitions(buffer[:], expected)


def test_from_env_false_keeps_nothing_of_a_dropped_row():
    """Row 2 is at the time limit, and row 5 is the last."""
    recording = rlpipe.Recording(
        source="two episodes",
        **arrays([0, 1, 2, 100, 101, 102], terminals=[5], timeouts=[2]),
        successes=np.arange(6) == 5,
        episode_lengths=[3, 3],
        steps=np.array([0, 1, 2, 0, 1, 2]),
        infos={"row": list(range(6))},
        metadata={"fps": 10},
    )
    buffer = D4RLExperienceReplay(recording, from_env=False)
    rows = buffer[:]
    assert (column(rows, "observation"), column(rows, "next", "observation")) == ([0, 1, 100, 101], [1, 2, 101, 102])
    assert (column(rows, "episode"), column(rows, "step")) == ([0, 0, 1, 1], [0, 1, 0, 1])
    assert (column(rows, "info", "row"), where(rows, "timeout"), buffer.metadata) == ([0, 1, 3, 4], [1, 3], {"fps": 10})


@pytest.mark.parametrize("name", FILES)
def test_the_two_modes_differ_only_in_the_last_row_and_at_episode_ends(real_files, name):
    options = {"use_timeout_as_done": False, "terminate_on_end": True}
    ours = D4RLExperienceReplay(real_files / name, 8, **options)[:]
    theirs = D4RLExperienceReplay(real_files / name, 8, from_env=False, **options)[:]
    assert len(theirs) == len(ours) - 1
    successors = [("next", "observation"), ("next", "known")]
    assert (ours[:-2].exclude(*successors) == theirs[:-1].exclude(*successors)).all()
    # Their recording stops a row sooner, which makes that row a timeout.
    stops = [("next", "timeout"), ("next", "truncated")]
    assert (ours[-2].exclude(*successors, *stops) == theirs[-1].exclude(*successors, *stops)).all()
    differs = (ours["next", "observation"][:-1] != theirs["next", "observation"]).any(1)
    assert torch.equal(differs, ours["episode"][1:] != ours["episode"][:-1])


@pytest.mark.filterwarnings("ignore:.*out of date")
def test_a_sample_fits_a_gym_rollout(real_files):
    sample = D4RLExperienceReplay(real_files / SUBSET, 4).sample()
    rollout = TransformedEnv(GymEnv("Walker2d-v4"), DoubleToFloat()).rollout(4)
    # Flags stand under "next" alone.
    for key, value in rollout.exclude("done", "terminated", "truncated").items(True, True):
        assert (sample[key].shape, sample[key].dtype) == (value.shape, value.dtype), key


def test_split_trajs_pads_with_zeros_and_masks():
    data = arrays([1, 2, 3, 100, 200, 201], terminals=[3], timeouts=[2])
    buffer = D4RLExperienceReplay(data, 64, split_trajs=True)
    episodes = buffer[:]
    assert (len(buffer), episodes.shape, buffer[1].shape, buffer.sample().shape) == (3, (3, 3), (3,), (64, 3))
    assert episodes["observation"][..., 0].tolist() == [[1, 2, 3], [100, 0, 0], [200, 201, 0]]
    assert episodes["mask"].int().tolist() == [[1, 1, 1], [1, 0, 0], [1, 1, 0]]
    assert not any(value.any() for value in episodes[~episodes["mask"]].values(True, True))
    assert set(buffer.sample()["observation"][:, 0, 0].tolist()) == {1, 100, 200}


def test_split_trajs_holds_every_real_row(real_files):
    episodes = D4RLExperienceReplay(real_files / SUBSET, 2, split_trajs=True)[:]
    assert len(episodes) == 40
    assert (episodes[episodes["mask"]].exclude("mask") == rlpipe.load(real_files / SUBSET)[:]).all()
