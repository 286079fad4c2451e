"""A policy knows its source's names, and takes the source's own columns."""

import numpy as np
import pytest

import rlpipe
from helpers import fit
from rlpipe.policies.standalone import Standalone

NAMES = {"action": ["x", "y"], "observation/state": ["shoulder", "elbow", "gripper"]}
PARTS = {"observation/state": {"observation.state": 2, "observation.gripper": 1}}


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    rng = np.random.default_rng(0)
    recording = rlpipe.Recording(
        source="arm",
        observations={"state": rng.normal(size=(20, 3))},
        actions=rng.normal(size=(20, 2)),
        episode_lengths=[10, 10],
        metadata={"names": NAMES, "parts": PARTS, "tasks": {0: "lift", 1: "push"}, "fps": 30},
    )
    return rlpipe.load_policy(
        fit("algo=bc", "train.steps=1", f"out={tmp_path_factory.mktemp('arm')}/run", data=recording)["out"]
    )


def test_names_rate_and_instructions_reach_the_policy_and_its_export(policy):
    described = Standalone(policy).describe()
    assert policy.names == described["names"] == NAMES
    assert (described["parts"], described["fps"], described["instructions"]) == (PARTS, 30, ["lift", "push"])


def test_the_sources_columns_are_joined_in_their_order(policy):
    states = np.array([[1, 2, 3], [4, 5, 6]], np.float32)
    one, both = policy.act({"observation.state": states[0]}), policy.act(states)
    for gripper in (3, [3]):
        assert np.array_equal(policy.act({"observation.gripper": gripper, "observation.state": [1, 2]}), one)
    assert np.array_equal(policy.act({"observation": {"state": states[:, :2], "gripper": states[:, 2]}}), both)
    assert policy.act({"state": states[:1, :2], "gripper": states[:1, 2:]}).shape == (1, 2)
    with pytest.raises(rlpipe.DataError, match=r"lacks observation\.gripper"):
        policy.act({"observation.state": [1, 2]})
    with pytest.raises(rlpipe.DataError, match="columns of the widths"):
        policy.act({"observation.state": [1, 2], "observation.gripper": [3, 4]})
