import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rlpipe
from helpers import arrays, assert_identical, fit, point_data
from recordings import frame, write_aloha
from rlpipe.buffers.batch_loader import BatchLoader
from rlpipe.buffers.hindsight import HindsightSampler
from rlpipe.buffers.samplers import Sampler
from rlpipe.buffers.windows import Windows
from rlpipe.objectives import Goals


def numbered(lengths, *, finals=True):
    """Step t of episode e has the observation 100 e + t."""
    states = np.concatenate([100 * episode + np.arange(length) for episode, length in enumerate(lengths)])
    return rlpipe.load(
        arrays(states, timeouts=np.cumsum(lengths) - 1, successors=states + 1 if finals else None), all_rows=True
    )


def drawn(buffer, rows, goals):
    found = buffer.with_goals(buffer[list(rows)], {"g": goals})["goals", "g"]
    return {key: value.flatten().numpy() for key, value in found.items()}


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.booleans(), st.sampled_from([None, 0.0, 0.9]))
def test_a_later_goal_stays_in_its_episode(lengths, finals, discount):
    buffer = numbered(lengths, finals=finals)
    rows = buffer[:]
    found = drawn(buffer, range(len(buffer)), Goals(discount=discount, subgoal_steps=2))
    here, episode = rows["observation"].flatten().numpy(), rows["episode"].numpy()
    end = 100 * episode + np.array(lengths)[episode] - (not finals)
    assert (np.minimum(here + 1, end) <= found["observation"]).all()
    assert (found["observation"] <= end).all()
    np.testing.assert_array_equal(found["reached"], found["observation"] == here)
    np.testing.assert_array_equal(found["subgoal"], np.minimum(here + 2, found["observation"]))
    np.testing.assert_array_equal(
        drawn(buffer, range(len(buffer)), Goals(steps=3))["observation"], np.minimum(here + 3, end)
    )


def test_a_block_of_batches_has_the_goals_that_each_would_get_alone():
    table = numbered([4, 9, 30], finals=True).storage
    sampler = HindsightSampler(Sampler(Windows(table, table.keys, {}), torch.arange(43)), {"g": Goals(discount=0.9)})
    loader = BatchLoader({sampler: 8}, seed=3, rank=1, world_size=2)
    for update in (0, 1, 31, 32):
        alone = sampler.draw(8, np.random.default_rng((3, update)), update, slice(1, None, 2))
        assert_identical(loader[update], alone)
    assert loader.ready


def test_the_shares_and_the_distances():
    buffer, many = numbered([4, 96]), 20_000

    def shares(goals):
        return np.bincount(drawn(buffer, [0] * many, goals)["observation"].astype(int).clip(max=5), minlength=6) / many

    assert shares(Goals()) == pytest.approx([0, 1 / 4, 1 / 4, 1 / 4, 1 / 4, 0], abs=0.01)
    assert shares(Goals(discount=0.5)) == pytest.approx([0, 1 / 2, 1 / 4, 1 / 8, 1 / 8, 0], abs=0.01)
    expected = [0.2 + 0.003, 0.5 + 0.003, 0.003, 0.003, 0, 0.3 * 0.96]
    assert shares(Goals(current=0.2, random=0.3, steps=1)) == pytest.approx(expected, abs=0.01)
    assert set(drawn(buffer, [1] * 50, Goals(random=1, subgoal_steps=9))["subgoal"]) == {4}
    with pytest.raises(rlpipe.DataError, match="must sum to at most 1"):
        Goals(current=0.6, random=0.6)


def test_no_held_out_observation_becomes_a_goal_in_training(tmp_path):
    seen = {"rows": set(), "goals": set()}

    class Look(rlpipe.Hook):
        def before_forward(self, stage, batch):
            seen["rows"] |= set((batch["observation"] // 100).flatten().tolist())
            seen["goals"] |= set((batch["goals", "actor", "observation"] // 100).flatten().tolist())

    options = ("algo=gciql", "algo.actor_random_goals=1", "data.holdout=0.5", f"out={tmp_path}")
    assert fit(*options, data=numbered([5] * 6), hooks=[Look()])["validation"]["episodes"] == 3
    assert seen["goals"] == seen["rows"]
    assert len(seen["rows"]) == 3


def test_a_policy_goes_where_its_goal_is(tmp_path):
    fit("algo=gcbc", "algo.lr=0.01", "train.steps=200", "train.batch_size=128", f"out={tmp_path}", data=point_data())
    policy, here = rlpipe.load_policy(tmp_path), np.array([0, 1])
    assert policy.act(here, goal=[-0.15, 1]) < -0.3 < 0.3 < policy.act({"obs": here, "goal": [0.15, 1]})
    assert policy.act([here] * 3, goal=[0.15, 1]).shape == (3, 1)
    for goal, message in (
        (None, "needs a goal"),
        ([1.0], r"in the goal, .* shape \(2,\)"),
        ([[0, 1]] * 2, "one goal for each"),
    ):
        with pytest.raises(rlpipe.DataError, match=message):
            policy.act([here] * 3, goal=goal)


@pytest.mark.heavy
def test_a_robots_goal_has_its_frames(tmp_path):
    data = write_aloha(tmp_path / "set", [5] * 4)
    result = fit("algo=gcbc", f"data.path={data}", "data.cameras=[top]", "train.steps=2", f"out={tmp_path / 'run'}")
    assert np.isfinite(result["validation"]["action_error"])
    policy = rlpipe.load_policy(tmp_path / "run")
    here, there = ({"qpos": torch.zeros(4), "images": {"top": frame(number)}} for number in (1, 255))
    action = policy.act(here, goal=there)
    np.testing.assert_array_equal(policy.act(here | {"goal/qpos": there["qpos"], "goal/top": frame(255)}), action)
    assert (policy.act(here, goal=here) != action).any()


@pytest.mark.heavy
def test_a_tables_goal_is_a_row(tmp_path):
    rng, rows = np.random.default_rng(0), []
    for case in range(150):
        move = rng.choice(["up", "down"])
        rows += [{"case": case, "level": level, "move": move} for level in ("mid", "high" if move == "up" else "low")]
    columns = ("data.columns.observation=level", "data.columns.action=move", "data.columns.episode=case")
    (table := tmp_path / "moves.csv").write_text(
        "case,level,move\n" + "".join("{case},{level},{move}\n".format(**row) for row in rows)
    )
    fit("algo=gcbc", f"data.path={table}", *columns, "algo.lr=0.01", "train.steps=40", f"out={tmp_path / 'run'}")
    policy = rlpipe.load_policy(tmp_path / "run")
    assert [policy.act({"level": "mid"}, goal={"level": each}) for each in ("high", "low")] == ["up", "down"]
