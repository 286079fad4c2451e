"""The estimators of `rlpipe ope`, against values that are worked out by hand or solved exactly."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rlpipe
from helpers import arrays
from rlpipe.analysis.ope import behaviour, fqe
from rlpipe.analysis.ope.estimates import estimate
from rlpipe.analysis.ope.importance import ImportanceWeights
from rlpipe.analysis.ope.intervals import Bootstrap
from rlpipe.analysis.ope.logs import Logs

# Three states and two actions. Action 1 pays less at once, but leads to the state that pays most.
MOVES = np.array([[[0.9, 0.1, 0], [0.2, 0.7, 0.1]], [[0.7, 0.3, 0], [0.1, 0.2, 0.7]], [[0.5, 0.3, 0.2], [0, 0.2, 0.8]]])
PAY = np.array([[1.0, 0], [2, 1], [6, 5]])
CHANCE = np.array([0.3, 0.5, 0.4])  # of action 1, in the logs
POLICIES = np.array([[0, 0, 0], [1, 1, 1], [1, 0, 0]])


@pytest.fixture(autouse=True)
def few_updates(monkeypatch):
    monkeypatch.setattr(fqe, "UPDATES", (120, 120))
    monkeypatch.setattr(behaviour, "UPDATES", (48, 48))


def logs_of(lengths, rewards, *, discount=0.5, timed_out=False, **more):
    rows, flags = len(rewards), np.ones(len(lengths), bool)
    usual = {"states": np.zeros((rows, 1), "f"), "actions": np.zeros(rows, int), "action_count": 2, "checked": flags}
    ends = {"lengths": np.array(lengths), "timed_out": flags & timed_out}
    return Logs(rewards=np.array(rewards, float), discount=discount, **ends, **usual | more)


def play(episodes, steps, discount, *, stop=0.0, seed=0, chance=CHANCE, knows_chances=True):
    """Episodes start in state 0. After each step in state 2, they end in a terminal with the probability `stop`."""
    rng, state, parts = np.random.default_rng(seed), np.zeros(episodes, int), []
    alive = np.ones(episodes, bool)
    for _ in range(steps):
        action = (rng.random(episodes) < chance[state]).astype(int)
        parts.append((state, action, PAY[state, action] + rng.normal(0, 0.5, episodes), alive))
        alive = alive & ~((state == 2) & (rng.random(episodes) < stop))
        state = (MOVES[state, action].cumsum(1) > rng.random((episodes, 1))).argmax(1)
    states, actions, rewards, kept = (np.transpose(each) for each in zip(*parts, strict=True))
    states, actions = states[kept], actions[kept]
    chances = np.where(actions, chance[states], 1 - chance[states]) if knows_chances else None
    own = {"states": np.eye(3, dtype="f")[states], "actions": actions, "probabilities": chances}
    return logs_of(kept.sum(1), rewards[kept], discount=discount, timed_out=alive, **own), states


def solved(chance, steps, discount, *, stop=0.0, start=(1, 0, 0)):
    """The value of taking action 1 with these probabilities, by backward induction."""
    value = np.zeros(3)
    for _ in range(steps):
        q = PAY + discount * np.array([1, 1, 1 - stop])[:, None] * (MOVES @ value)
        value = (1 - chance) * q[:, 0] + chance * q[:, 1]
    return value @ start


def estimates(logs, chosen, *, trained_on=False, device="cpu"):
    return estimate(logs, np.array(chosen), trained_on=[trained_on] * len(chosen), device=torch.device(device))


def test_importance_sampling_and_doubly_robust_by_hand():
    logs = logs_of([2, 2, 1, 2], [1, 2, 3, 4, 5, 6, 7])
    matches, chances = np.array([1, 1, 1, 0, 1, 0, 1], bool), np.array([0.5, 0.5, 0.25, 0.5, 0.5, 0.5, 0.5])
    weights = ImportanceWeights(logs, matches, chances, Bootstrap(4))
    # The episodes weigh 2, 4, 2, 0 at the first step. At the second they weigh 4, 0, 2, 0: the third has ended.
    assert weights.mean(logs.rewards)[0] == pytest.approx((2 * 1 + 4 * 3 + 2 * 5) / 8 + 0.5 * (4 * 2) / 6)
    q, v = np.array([2.0, 1, 4, 9, 3, 9, 9]), np.array([2.0, 1, 4, 6, 3, 7, 9])
    errors = [1 + 0.5 * 1 - 2, 3 + 0.5 * 6 - 4, 5 - 3], 2 - 1
    expected = (2 + 4 + 3 + 7) / 4 + np.dot([2, 4, 2], errors[0]) / 8 + 0.5 * 4 * errors[1] / 6
    assert weights.doubly_robust(q, v)[0] == pytest.approx(expected)
    assert weights.reach == 1
    assert weights.effective_size == pytest.approx(21.5 / (15 / (64 / 24) + 6.5 / (36 / 20)))


def test_the_weights_tell_when_no_episode_follows_the_policy():
    logs = logs_of([2, 2], [1, 2, 1, 2])
    assert ImportanceWeights(logs, np.array([1, 0, 0, 1], bool), np.full(4, 0.5), Bootstrap(2)).reach == 0.5
    never = ImportanceWeights(logs, np.zeros(4, bool), np.full(4, 0.5), Bootstrap(2))
    assert (never.reach, never.effective_size, never.mean(logs.rewards)[0]) == (0, 0, 0)


@settings(max_examples=15)
@given(st.lists(st.integers(1, 6), min_size=2, max_size=8), st.sampled_from([0.5, 0.9, 1]), st.integers(0, 99))
def test_on_its_own_logs_a_policy_gets_their_mean_return_whatever_the_model(lengths, discount, seed):
    rewards, q = np.random.default_rng(seed).normal(size=(2, sum(lengths)))
    logs, ones = logs_of(lengths, rewards, discount=discount), np.ones(sum(lengths))
    episodes = np.split(rewards, np.cumsum(lengths)[:-1])
    mean = np.mean([sum(discount**step * reward for step, reward in enumerate(each)) for each in episodes])
    weights = ImportanceWeights(logs, ones > 0, ones, Bootstrap(len(lengths)))
    assert [logs.returns.mean(), weights.mean(rewards)[0], weights.doubly_robust(q, q)[0]] == pytest.approx([mean] * 3)


@pytest.mark.parametrize("episodes", [8, 300, 20_000])
def test_intervals_are_students_for_normal_returns(episodes):
    returns, bootstrap = np.random.default_rng(0).normal(size=episodes), Bootstrap(episodes)
    value, low, high = bootstrap.interval(bootstrap.means(returns))
    import scipy.stats  # here, since the GPU tests run without it

    expected = scipy.stats.ttest_1samp(returns, 0).confidence_interval(0.9)
    assert value == pytest.approx(returns.mean())
    assert (low, high) == pytest.approx(expected, abs=0.06 * (expected.high - expected.low))
    assert bootstrap.interval(bootstrap.means(returns * 0), error=2) == pytest.approx((0, -3.29, 3.29), rel=0.08)


def test_an_episode_ends_at_its_first_terminal():
    data = arrays(range(7), terminals=[1, 2], timeouts=[3, 6])
    flags = {name: data[name] for name in ("observations", "actions", "rewards", "terminals", "timeouts")}
    table = rlpipe.load(rlpipe.Recording(source="maze", terminal_resets=False, **flags))._table
    logs, rows = Logs.of(table, 0.5, None)
    assert (rows.tolist(), logs.timed_out.tolist()) == ([0, 1, 4, 5, 6], [False, True])
    assert logs.returns.tolist() == [1 + 2 / 2, 5 + 6 / 2 + 7 / 4]


def test_only_a_few_long_episodes_are_cut_into_pieces():
    pieces = logs_of([105], np.ones(105)).in_pieces()
    assert (pieces.lengths.tolist(), pieces.timed_out.tolist()) == ([10] * 9 + [15], [True] * 9 + [False])
    for logs in (logs_of([105] * 10, np.ones(1050)), logs_of([30] * 4, np.ones(120), discount=0.99)):
        assert logs.in_pieces() is logs


def test_a_late_time_limit_is_no_terminal_unless_the_return_is_paid_there():
    steady, at_the_end = logs_of([20] * 3, np.ones(60)), logs_of([20] * 3, np.arange(60) % 20 == 19)
    assert (steady.timed_steps, np.flatnonzero(~steady.has_target).tolist()) == (1, [19, 39, 59])
    assert (at_the_end.timed_steps, at_the_end.has_target.all()) == (20, True)


def test_rows_are_unsupported_as_far_as_the_logs_have_no_match():
    matches = np.arange(100) % 2 == 0
    matches[:40] = False
    assert behaviour.never_taken(-np.arange(100), matches, 2).nonzero()[0].tolist() == [*range(40), 41, 43, 45, 47]


@pytest.mark.parametrize(
    ("episodes", "steps", "discount", "options"),
    [
        pytest.param(500, 6, 1.0, {}, id="timeouts"),
        pytest.param(400, 200, 0.95, {"stop": 0.6, "knows_chances": False}, id="terminals"),
        pytest.param(20, 300, 0.8, {}, id="late timeouts", marks=pytest.mark.heavy),
        pytest.param(2000, 1, 0.99, {}, id="one step"),
    ],
)
def test_a_small_mdp_gets_its_exact_values(episodes, steps, discount, options, device):
    logs, states = play(episodes, steps, discount, **options)
    logged, policies = estimates(logs, POLICIES[:, states], device=device)
    truths = [solved(each, steps, discount, stop=options.get("stop", 0)) for each in (CHANCE, *POLICIES)]
    for found, truth in zip(policies, truths[1:], strict=True):
        assert found.value == pytest.approx(truth, rel=0.1, abs=0.05)
        assert abs(found.value - truth) < found.high - found.low < 0.35 * max(truth, 1)
        assert found.warnings == [] or steps > 10  # for longer episodes, so few updates do not settle
        assert not found.credibly_better or truth > truths[0]
    assert abs(logged.value - truths[0]) < logged.high - logged.low
    assert policies[np.argmax(truths[1:])].credibly_better
    if steps < 10:
        for name, (found, truth) in itertools.product(policies[0].estimators, zip(policies, truths[1:], strict=True)):
            assert abs(found.estimators[name].value - truth) < found.estimators[name].high - found.estimators[name].low


def test_one_long_episode_gets_the_value_of_its_typical_state():
    logs, states = play(1, 6000, 0.9)
    pieces = logs.in_pieces()
    start = np.bincount(states[pieces.starts]) / pieces.episodes
    _, policies = estimates(pieces, POLICIES[:, states])
    truths = [solved(each, 200, 0.9, start=start) for each in POLICIES]
    assert [each.value for each in policies] == pytest.approx(truths, rel=0.05)


@pytest.mark.heavy
def test_continuous_actions_get_their_exact_values(backend, monkeypatch):
    """A state moves by the action, and costs its square. Taking -k times the state leaves (1 - k) of it."""
    monkeypatch.setattr(fqe, "UPDATES", (200, 200))
    monkeypatch.setattr(fqe, "WORTH_COMPILING", 0)
    rng = np.random.default_rng(0)
    state, parts = rng.uniform(-1, 1, 600), []
    for _ in range(4):
        parts.append((state, action := rng.normal(-0.3 * state, 0.3)))
        state = state + action
    states, actions = (np.transpose(each).reshape(-1, 1).astype("f") for each in zip(*parts, strict=True))
    own = {"states": states, "actions": actions, "action_count": None}
    logs = logs_of([4] * 600, -(states[:, 0] ** 2), discount=0.9, timed_out=True, **own)
    _, (*near, far) = estimates(logs, [-0.1 * states, -0.6 * states, states * 0 + 2])
    truths = [-(parts[0][0] ** 2).mean() * sum((0.9 * (1 - k) ** 2) ** np.arange(4)) for k in (0.1, 0.6)]
    assert [each.value for each in near] == pytest.approx(truths, rel=0.1)
    assert [each.credibly_better for each in (*near, far)] == [False, True, False]
    assert "leaves the data's support" in far.warnings[0]


def test_continuous_control_in_many_dimensions_is_warned_of_and_never_best(monkeypatch):
    monkeypatch.setattr(fqe, "UPDATES", (30, 30))
    states, actions = np.split(np.random.default_rng(0).normal(size=(1200, 10)).astype("f"), [9], axis=1)
    logs = logs_of([20] * 60, actions[:, 0], discount=0.99, states=states, actions=actions, action_count=None)
    _, (found,) = estimates(logs, [actions * 0 + 1])
    assert (found.gain.low > 0, found.credibly_better) == (True, False)
    assert found.warnings[0].startswith("It may drift out of the data's support")
    for change in ({"discount": 0.5}, {"states": states > 0}, {"states": states[:, :8]}, {"action_count": 2}):
        assert not replace(logs, **change).is_thin


def test_an_action_that_the_logs_never_take_is_warned_of_and_never_best():
    logs, states = play(300, 6, 1.0, chance=np.array([0.5, 0.5, 0]))
    _, (outside, inside) = estimates(logs, np.array([[1, 1, 1], [1, 1, 0]])[:, states])
    assert outside.unsupported.mean() == pytest.approx((states == 2).mean(), abs=0.02)
    assert "leaves the data's support" in outside.warnings[0]
    assert (outside.credibly_better, inside.credibly_better) == (False, True)


def test_a_policy_that_remembers_its_lucky_rows_is_not_credibly_better():
    rng = np.random.default_rng(0)
    actions, rewards = rng.integers(2, size=2000), rng.normal(size=2000)
    own = {"states": rng.normal(size=(2000, 4)).astype("f"), "actions": actions, "probabilities": np.full(2000, 0.5)}
    lucky = np.where(rewards > 0, actions, 1 - actions)
    _, (found,) = estimates(logs_of([1] * 2000, rewards, **own), [lucky], trained_on=True)
    assert found.estimators["importance_sampling"].low > 0.7
    assert (abs(found.value) < 0.1, found.credibly_better) == (True, False)
    assert [text[:22] for text in found.warnings] == ["It was trained on thes", "The estimators disagre"]


def test_an_unsettled_fit_is_warned_of_and_the_last_layer_makes_up_for_it(monkeypatch):
    monkeypatch.setattr(fqe, "UPDATES", (3, 3))
    logs, states = play(300, 6, 1.0)
    _, (found,) = estimates(logs, POLICIES[1:2, states])
    assert found.value == pytest.approx(solved(POLICIES[1], 6, 1.0), rel=0.07)
    assert found.warnings[0].startswith("FQE has not settled")


def test_rewards_that_never_vary_give_no_gain():
    logs, states = play(30, 3, 0.5)
    for reward in (0, 7):
        _, (found,) = estimates(replace(logs, rewards=logs.rewards * 0 + reward), POLICIES[1:2, states])
        assert (found.value, found.credibly_better) == (pytest.approx(1.75 * reward, abs=0.01), False)


def test_few_rows_are_warned_of():
    logs, states = play(6, 6, 1.0)
    logged, (found,) = estimates(logs, POLICIES[1:2, states])
    assert "only 6 episodes" in logged.warnings[0]
    assert any(each.startswith("The effective sample size is small") for each in found.warnings)
    assert not found.credibly_better


def test_an_estimate_depends_neither_on_the_others_nor_on_the_unit_of_the_rewards():
    logs, states = play(100, 4, 0.9)
    in_cents = replace(logs, rewards=100 * logs.rewards)
    (alone,), (_, second) = estimates(logs, POLICIES[1:2, states])[1], estimates(in_cents, POLICIES[:2, states])[1]
    assert [second.value, second.low, second.high] == pytest.approx(
        np.multiply([alone.value, alone.low, alone.high], 100), rel=1e-3
    )


@pytest.mark.slow
def test_intervals_cover_the_truth_on_fresh_logs():
    covered, truths = [], [solved(each, 6, 0.9) for each in POLICIES]
    for seed in range(20):
        logs, states = play(200, 6, 0.9, seed=seed)
        policies = estimates(logs, POLICIES[:, states])[1]
        covered.append([each.low <= truth <= each.high for each, truth in zip(policies, truths, strict=True)])
    assert np.sum(covered, 0).min() >= 16
