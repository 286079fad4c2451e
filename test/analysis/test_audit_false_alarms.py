"""A sound recording gets no warning, and a fault in it is still found."""

import logging

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sound_recordings import CLOCKS, ROTATIONS, arm, poses, recording, shifts, through

import rlpipe
from recordings import frame, write_lerobot
from rlpipe.analysis.audit.page import as_html
from rlpipe.analysis.audit.scan import audit
from rlpipe.analysis.audit.summary import as_object, as_text


def found(episodes, *, apart=True, notes=False, **changes):
    findings = audit(rlpipe.Recording(**recording(episodes, apart=apart) | changes)).findings
    return [(each.fault.kind, each.rows.tolist()) for each in findings if notes or each.fault.severity != "info"]


def joined(first, second):
    return tuple(map(np.concatenate, zip(first, second, strict=True)))


def rows_of(episode, rows):
    return tuple(part[rows] for part in episode)


def from_rest_to_rest(length, seed):
    time = np.linspace(0, 1, length)[:, None]
    speeds = np.random.default_rng(seed).uniform(3, 9, 6)
    states = (30 + 50 * np.sin(np.pi * time) ** 4 * np.sin(time * speeds)).round(1)
    return states, np.roll(states, -3, 0)


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("lengths", [(373, 374, 372, 373), (299, 300), (600, 600, 600, 601, 598), (450, 449, 451, 290)])
def test_episodes_that_a_clock_ends(lengths, apart):
    episodes = [from_rest_to_rest(length, seed) for seed, length in enumerate(lengths)]
    assert found(episodes, apart=apart, notes=True) == []


@pytest.mark.parametrize("apart", [False, True])
def test_a_cut_a_split_and_a_lost_end_among_timed_episodes(apart):
    episodes = [from_rest_to_rest(length, seed) for seed, length in enumerate((373, 374, 372, 373, 373, 374))]
    assert found([rows_of(episodes[0], slice(120)), *episodes[1:]], apart=apart) == [("cut_episode", [119])]
    halves = rows_of(episodes[0], slice(200)), rows_of(episodes[0], slice(200, None))
    assert ("flag_without_reset", [199]) in found([*halves, *episodes[1:]], apart=apart)
    restarted = joined(halves[0], episodes[1])
    assert ("unflagged_reset", [199]) in found([restarted, *episodes[2:]], apart=apart)


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_teleoperated_arm(seed, timed):
    episodes = arm(seed, 3 + seed, timed=timed, stalls=0.004)
    assert found(episodes) == []
    restarted = joined(rows_of(episodes[0], slice(140)), episodes[1])
    assert ("unflagged_reset", [139]) in found([restarted, *episodes[2:]])
    episodes[1][1][200, 2] = 300
    assert found(episodes) == [("action_out_of_bounds", [len(episodes[0][0]) + 200])]


@pytest.mark.parametrize("made", [*ROTATIONS, *CLOCKS])
def test_a_rotation_that_flips_or_a_clock_that_passes_midnight_is_no_reset_and_hides_none(made):
    for seed in (1, 2):
        episodes = poses(seed, made, 4) if made in ROTATIONS else shifts(seed, made)
        assert found(episodes, apart=False) == []
        lost = found([joined(*episodes[:2]), *episodes[2:]], apart=False)
        assert [rows for kind, rows in lost if kind == "unflagged_reset"] == [[149]]


def test_a_rotation_that_really_jumps_is_found():
    episodes = poses(2, "quaternion with w above 0")
    x, y, z, w = episodes[1][0][60:, 3:7].T
    episodes[1][0][60:, 3:7] = np.column_stack([-y, x, w, -z])  # by half a turn
    assert found(episodes) == [("unflagged_reset", [209])]


def test_a_flip_at_an_episodes_end_is_no_foreign_successor():
    made = recording(episodes := poses(2, "quaternion with w above 0"), apart=False)
    successors = np.concatenate([[*states[1:], states[-1] * [1, 1, 1, -1, -1, -1, -1, 1]] for states, _ in episodes])
    assert found(episodes, apart=False, next_observations=successors.astype(made["observations"].dtype)) == []


def test_a_gripper_that_snaps_in_every_episode_is_a_note():
    rng, episodes = np.random.default_rng(0), poses(2, "Euler angles")
    for states, _ in episodes:
        states[:, -1] = 0.08 * (np.abs(np.arange(150) - rng.integers(50, 100)) < 30) + rng.normal(0, 1e-4, 150)
    assert found(episodes, notes=True) == [("jumping_column", [])]


def test_a_process_that_goes_on_across_fixed_episodes_is_a_note():
    rng = np.random.default_rng(0)
    whole = rng.normal(0, 0.1, (600, 4)).cumsum(0), rng.uniform(-1, 1, (600, 1))
    days = [rows_of(whole, slice(first, first + 100)) for first in range(0, 600, 100)]
    assert found(days, apart=False) == []
    assert found(days, apart=False, notes=True) == [("flag_without_reset", [99, 199, 299, 399, 499])]


def test_demonstrations_of_a_fixed_duration_may_end_in_a_terminal():
    episodes, last = poses(2, "Euler angles"), np.arange(900) % 150 == 149
    assert found(episodes, terminals=last, rewards=last * 1.0) == []
    assert [kind for kind, _ in found(episodes, terminals=last, rewards=np.ones(900))] == ["terminal_at_time_limit"]


def test_actions_in_other_units_than_the_rest_are_not_out_of_bounds():
    rng, episodes = np.random.default_rng(0), poses(2, "Euler angles")
    switches = [np.arange(150) == 149, (np.arange(150) == 40) * -1.0]
    assert found([(states, np.column_stack([actions, *switches])) for states, actions in episodes]) == []
    wide = [(states, rng.normal(0, [0.01] * 59 + [30], (150, 60))) for states, _ in episodes]
    assert found(wide) == []


def test_a_sensor_that_jitters_before_a_still_camera_is_not_frozen():
    rng = np.random.default_rng(0)
    path = np.concatenate([np.zeros((200, 3)), through(rng, np.array([[0, 0, 0], [90, 60, 30]]), 40)])
    states = 5 + path + rng.integers(-1, 2, path.shape) * 0.09
    frames = np.stack([frame(int(angle)) for angle in path[:, 0]]).transpose(0, 3, 1, 2)
    assert found([(states, path)], observations={"state": states, "images/top": frames}) == []
    frames[212:222] = frames[211]
    assert found([(states, path)], observations={"state": states, "images/top": frames})[0][0] == "frozen_frames"


@pytest.fixture
def with_gaps(tmp_path):
    """A LeRobot set with the ids 0, 2 and 3, and a NaN in episode 2."""
    root = write_lerobot(tmp_path / "set", "v2.1", (5, 3, 4, 6))
    (root / "data/chunk-000/episode_000001.parquet").unlink()
    table = pq.read_table(file := root / "data/chunk-001/episode_000002.parquet").to_pydict()
    table["action"][1][0] = np.nan
    pq.write_table(pa.table(table), file)
    return root


def test_the_audit_gives_the_position_and_the_sources_id(with_gaps):
    result = audit(with_gaps)
    finding = as_object(result)["findings"][0]
    assert (finding["episodes"], finding["episode_ids"], finding["repair"]) == ([1], [2], {"exclude_episodes": [1]})
    assert "in episode 1 by position, with the source's id 2" in " ".join(as_text(result).split())
    page = as_html(result)
    assert ("s id 2" in page, "episode 2 (id 3)" in page) == (True, True)


def test_the_log_of_excluded_episodes_gives_both(with_gaps, caplog):
    rows = rlpipe.load(with_gaps, cameras=[], exclude_episodes=[1])[:]
    assert rows["info", "episode_index"].unique().tolist() == [0, 3]
    assert (caplog.records[-1].levelno, caplog.messages[-1][-19:]) == (logging.INFO, "positions: 1 (id 2)")
    with pytest.raises(rlpipe.DataError, match=r"names episode 3, but the last is 2.* id 3 is at position 2"):
        rlpipe.load(with_gaps, cameras=[], exclude_episodes=[1, 3])


def test_a_number_that_is_another_episodes_id_gets_a_warning(caplog):
    made = {"observations": np.arange(6.0), "actions": np.ones(6), "rewards": np.ones(6)}
    rows = rlpipe.load(made | {"episode_id": np.repeat([1, 2, 3], 2)}, exclude_episodes=[1])[:]
    assert rows["observation"].flatten().tolist() == [0, 1, 4, 5]
    (warning,) = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert ("1 (id 2)" in warning, "id 1 is at position 0" in warning) == (True, True)


def table_findings(columns, **roles):
    roles = {"observation": ["stock", "price"], "action": "order", "reward": "gain"} | roles
    findings = audit(pa.table(columns), columns=roles).findings
    return [(each.fault.severity, each.fault.kind) for each in findings if each.fault.kind != "resets_unchecked"]


def test_tables_of_single_decisions_and_of_fixed_durations():
    rng, day = np.random.default_rng(0), np.arange(2000) % 20
    log = {"shop": np.arange(2000) // 20, "days_left": 20 - day, "ended": day == 19, "gain": rng.normal(size=2000)}
    log["stock"] = rng.normal(0, 1, (100, 20)).cumsum(1).ravel()  # it often ends near where another begins
    log |= {"price": log["stock"] / 2 + rng.normal(0, 0.1, 2000), "order": rng.integers(3, size=2000)}
    assert table_findings(log) == []
    assert table_findings(log, episode="shop") == [("info", "terminal_at_time_limit")]
    assert table_findings(log, episode="shop", terminal="ended") == [("error", "terminal_at_time_limit")]
    counted = table_findings(log, episode="shop", terminal="ended", observation=["stock", "price", "days_left"])
    assert counted == [("info", "terminal_at_time_limit")]
    one_step = log | {"shop": np.where(np.arange(2000) == 20, -1, log["shop"])}
    assert "terminal_run" not in [kind for _, kind in table_findings(one_step, episode="shop")]


def test_an_impact_is_no_reset():
    rng, episodes = np.random.default_rng(0), []
    for _ in range(6):
        position, velocity, rows = rng.uniform(-1, 1, 2), rng.normal(0, 1, 2), []
        for push in rng.normal(0, 0.05, (300, 2)):
            rows.append((np.r_[position, velocity], push))
            velocity = np.where(np.abs(position + velocity / 30) > 1, -velocity, velocity + push)
            position = position + velocity / 30
        episodes.append(tuple(map(np.array, zip(*rows, strict=True))))
    assert found(episodes, apart=False) == []
    assert found([joined(*episodes[:2]), *episodes[2:]], apart=False)[0] == ("unflagged_reset", [299])
