import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rlpipe
from helpers import arrays, tiny
from recordings import numbers, write_aloha
from rlpipe import schema
from rlpipe.buffers.ring import Ring
from rlpipe.buffers.table import Table
from rlpipe.buffers.windows import Windows


def load(lengths, **options):
    return rlpipe.load(arrays(range(sum(lengths)), timeouts=np.cumsum(lengths) - 1), all_rows=True, **options)


def test_a_short_episode_is_padded_and_masked():
    buffer = load([2, 50], batch_size=2000, windows={"action": range(5), "observation": [-1, 0]})
    rows = buffer[:3]
    assert (-rows["action"][..., 0]).tolist() == [[0, 1, 1, 1, 1], [1] * 5, [2, 3, 4, 5, 6]]
    assert rows["mask", "action"].sum(1).tolist() == [2, 1, 5]
    assert rows["observation"][..., 0].tolist() == [[0, 0], [0, 1], [2, 2]]
    assert rows["mask", "observation"].tolist() == [[False, True], [True, True], [False, True]]
    assert rows["next", "reward"].shape == (3, 1)
    assert buffer.specs.is_in(buffer[7])
    assert set(buffer.sample()["index"].tolist()) == set(range(52))


@pytest.mark.heavy
@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.lists(st.integers(-8, 8), min_size=1, max_size=5))
def test_windows_never_cross_an_episode(lengths, offsets):
    plain, windowed = load(lengths)[:], load(lengths, windows={"observation": offsets, "next": offsets})[:]
    row = 0
    for length in lengths:
        for step in range(length):
            expected = plain[[row - step + min(max(step + offset, 0), length - 1) for offset in offsets]]
            for key in ("observation", ("next", "observation"), ("next", "done"), ("next", "reward")):
                assert windowed[row][key].tolist() == expected[key].tolist()
            assert windowed[row]["mask", "observation"].tolist() == [0 <= step + each < length for each in offsets]
            row += 1


def test_only_the_frames_asked_for_are_read(tmp_path, monkeypatch):
    top = ("observation", "images", "top")
    buffer = rlpipe.load(write_aloha(tmp_path), windows={"observation": range(-3, 1), top: [1], "action": range(100)})
    gather, read = Table.gather, []

    def counted(table, index, keys):
        read.extend(len(index) for key in keys if "images" in key)
        return gather(table, index, keys)

    monkeypatch.setattr(Table, "gather", counted)
    rows = buffer[[0, 4]]
    assert sum(read) == 2
    assert numbers(rows[top]) == [[1], [4]]
    assert rows["observation", "state"].shape == (2, 4, 4)


@pytest.mark.parametrize(
    ("windows", "message"),
    [({"actions": [0]}, "'actions' is needed"), ({"action": [0.1]}, "whole numbers"), ({"action": 5}, "must list")],
)
def test_a_bad_window_is_named(windows, message):
    with pytest.raises(rlpipe.DataError, match=message):
        load([3], windows=windows)


# Windows and multi-step targets, against plain lists of rows. A row's observation is 10 * episode + step.

EPISODES = st.lists(st.lists(st.sampled_from([False, False, True]), min_size=1, max_size=5), min_size=1, max_size=6)
"""For each step of each episode, whether it might be terminal."""


def rows_of(number, terminals, *, walks_on=False, final_known=True):
    rows = []
    for step, terminal in enumerate(terminals):
        state, last = 10.0 * number + step, step == len(terminals) - 1
        terminal &= walks_on or last
        flags = {schema.TERMINAL: terminal, schema.TIMEOUT: last and not terminal, schema.DONE: last or terminal}
        values = {schema.OBSERVATION: state, schema.NEXT_OBSERVATION: state + 1, schema.REWARD: 2 * state + 1}
        values |= {schema.ACTION: (state % 7 + 1) / 8}
        rows.append(
            {schema.EPISODE: np.array(number), schema.STEP: np.array(step)}
            | {key: np.array([flag]) for key, flag in (flags | {schema.KNOWN: final_known or not last}).items()}
            | {key: np.array([value], np.float32) for key, value in values.items()}
        )
    return rows


def stacked(rows):
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}


@st.composite
def tables(draw):
    """Also as in AntMaze, where terminals stand inside episodes, and without successors at the ends."""
    walks_on, known = draw(st.booleans()), draw(st.booleans())
    episodes = [rows_of(*each, walks_on=walks_on, final_known=known) for each in enumerate(draw(EPISODES))]
    columns = stacked(rows := [row for episode in episodes for row in episode])
    recording = rlpipe.Recording(
        source="made",
        observations=columns[schema.OBSERVATION],
        next_observations=columns[schema.NEXT_OBSERVATION] if known else None,
        actions=columns[schema.ACTION],
        rewards=columns[schema.REWARD],
        terminals=columns[schema.TERMINAL],
        terminal_resets=not walks_on,
        episode_lengths=list(map(len, episodes)),
    )
    return rlpipe.load(recording).storage, rows


@st.composite
def wrapped_rings(draw):
    """Environments share out the episodes. Writing stops when one runs out, so the others are inside an episode."""
    num_envs = draw(st.integers(1, 3))
    episodes = [rows_of(*each) for each in enumerate(draw(EPISODES) * 2 * num_envs)]
    by_env = [[row for episode in episodes[env::num_envs] for row in episode] for env in range(num_envs)]
    steps = list(zip(*by_env, strict=False))
    ring = Ring(steps[0][0], capacity=draw(st.integers(num_envs, num_envs * len(steps) - 1)), num_envs=num_envs)
    slots = {}
    for rows in steps:
        slots.update(zip(ring.add(stacked(rows)).tolist(), rows, strict=True))
    return ring, [slots[slot] for slot in range(len(ring))]


STORES = st.one_of(tables(), wrapped_rings())


def onwards(row, rows):
    """Return a row and those that follow in its episode."""
    later = [each for each in rows if each[schema.EPISODE] == row[schema.EPISODE] and each["step"] >= row["step"]]
    return sorted(later, key=lambda each: each["step"].item())


def with_targets(row, rows, most):
    """Return the first of those that have a TD target, up to a terminal."""
    stretch = []
    for each in onwards(row, rows)[:most]:
        if not (each[schema.KNOWN] or each[schema.TERMINAL]):
            break
        stretch.append({key: value.item() for key, value in each.items()})
        if each[schema.TERMINAL]:
            break
    return stretch


@given(wrapped_rings(), st.integers(1, 6))
def test_a_wrapped_rings_windows_have_the_stored_flags(store, length):
    (ring, rows), keys = store, [schema.TERMINAL, schema.TIMEOUT, schema.DONE, schema.NEXT_OBSERVATION]
    windows = Windows(ring, keys, {"next": range(length)}).items_at(torch.arange(len(rows)))
    for key in keys:
        found = [values[mask].tolist() for values, mask in zip(windows[key], windows["mask", *key], strict=True)]
        assert found == [[each[key].tolist() for each in onwards(row, rows)[:length]] for row in rows]
        assert ring.arrays[key].tolist() == [row[key].tolist() for row in rows]


@settings(max_examples=50)
@given(tables())
def test_returns_to_go_stay_in_their_episode(store):
    table, rows = store
    found = Windows(table, [schema.RETURN_TO_GO], {}).items_at(torch.arange(len(rows)))[schema.RETURN_TO_GO]
    for row, value in zip(rows, found.flatten().tolist(), strict=True):
        expected = 0
        for each in reversed(onwards(row, rows)):
            expected = each[schema.REWARD].item() + (0 if each[schema.TERMINAL] else expected)
        assert value == expected


@functools.cache
def blank(algo, **changes):
    """Return an objective whose networks all give 0, so that a row's priority is the size of its target."""
    actions = np.array([0, 1] if algo == "dqn" else [[-1.0], [1.0]])
    unscaled = rlpipe.load(arrays([0, 0]) | {"actions": actions})
    objective = rlpipe.make_objective(algo, unscaled, **tiny(algo) | changes, discount=0.5)
    for parameter in objective.parameters():
        parameter.data.zero_()
    return objective


def check_priorities(objective, store, steps, expected):
    held, rows = store
    stretches = {index: stretch for index, row in enumerate(rows) if (stretch := with_targets(row, rows, steps))}
    if stretches:
        keys = [key for key in objective.in_keys if key[0] != "mask"]
        batch = Windows(held, keys, objective.windows).take(torch.tensor(list(stretches)))
        with torch.no_grad():
            found = objective(batch.set("priority_weight", torch.ones(len(batch))))["priority"]
        assert found.tolist() == pytest.approx([expected(stretch) for stretch in stretches.values()])


@pytest.mark.heavy
@given(STORES, st.sampled_from([1, 2, 4]))
def test_dqns_n_step_returns_stay_in_their_episode(store, steps):
    dqn = blank("dqn", hidden=(), head_hidden=(), dueling=False, n_step=steps)
    dqn.critic_target.head.head.weight.data[:] = 1  # a state's value is its number

    def n_step_return(stretch):
        value = 0 if stretch[-1][schema.TERMINAL] else stretch[-1][schema.NEXT_OBSERVATION]
        for row in reversed(stretch):
            value = row[schema.REWARD] + value / 2
        return value

    check_priorities(dqn, store, steps, n_step_return)


@pytest.mark.heavy
@settings(max_examples=50)
@given(STORES)
def test_tdmpcs_rollouts_stay_in_their_episode(store):
    tdmpc = blank("tdmpc", horizon=3)
    tdmpc.value.last.bias.data[:] = 2

    def errors_of_two_critics(stretch):
        return 2 * sum((row[schema.REWARD] + (not row[schema.TERMINAL])) / 2**step for step, row in enumerate(stretch))

    check_priorities(tdmpc, store, 3, errors_of_two_critics)


@settings(max_examples=50)
@given(STORES)
def test_rebracs_next_action_comes_from_its_own_episode(store):
    actions = {row[schema.OBSERVATION].item(): row[schema.ACTION].item() for row in store[1]}

    def target(stretch):
        (row,) = stretch
        straying = 0 if row[schema.TERMINAL] else actions.get(row[schema.NEXT_OBSERVATION], 0) ** 2
        return row[schema.REWARD] - straying / 2

    check_priorities(blank("rebrac", policy_noise=0, critic_beta=1), store, 1, target)
