import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlpipe
from helpers import arrays, column, command, fit, point_data, summary, where, write
from recordings import numbers, write_aloha, write_lerobot, write_pickle, xarm_data
from rlpipe.data.conversion import convert
from rlpipe.data.sources import LoadOptions

STATES = [0, 1, 2, 10, 11, 20, 21, 22, 23]


def test_only_terminals_at_the_given_length_become_timeouts():
    rows = rlpipe.load(arrays(STATES, terminals=[2, 4, 8]), timeout_at=3)[:]
    assert (where(rows, "terminal"), where(rows, "timeout")) == ([4, 8], [2])
    assert (where(rows, "terminated"), where(rows, "truncated")) == ([4, 8], [2])


def test_a_cut_ends_the_episode_and_forgets_the_successor():
    data = arrays(STATES, timeouts=[4, 8], successors=[1, 2, 10, 11, 20, 21, 22, 23, 24])
    buffer = rlpipe.load(data, cut_at=[2, 4])
    rows = buffer[:]
    assert column(rows, "episode") == [0, 0, 0, 1, 1, 2, 2, 2, 2]
    assert column(rows, "next", "observation") == [1, 2, 0, 11, 0, 21, 22, 23, 24]
    assert where(rows, "timeout") == [2, 4, 8]
    assert set(buffer.sample()["index"].tolist()) == {0, 1, 3, 5, 6, 7, 8}


def test_numbers_are_those_before_any_repair_and_lengths_those_after():
    data = arrays(STATES, terminals=[4, 8])
    rows = rlpipe.load([data, data], cut_at=[2, 11], exclude_episodes=[1, 2], timeout_at=2)[:]
    assert column(rows, "observation") == [0, 1, 2, 10, 11, 20, 21, 22, 23]
    assert column(rows, "info", "source") == [0] * 5 + [1] * 4
    assert (where(rows, "timeout"), where(rows, "terminal")) == ([2, 4], [8])


@settings(max_examples=40)
@given(st.lists(st.integers(1, 5), min_size=2, max_size=6), st.booleans(), st.data())
def test_repairs_match_a_plain_loop(lengths, successors, data):
    count, ends = sum(lengths), (np.cumsum(lengths) - 1).tolist()
    terminals = data.draw(st.lists(st.sampled_from(ends)))
    cuts = data.draw(st.lists(st.integers(0, count - 1)))
    excluded = data.draw(st.lists(st.integers(0, len(lengths) - 1), max_size=len(lengths) - 1))
    after = [row + (1.5 if row in ends else 2) for row in range(count)]
    source = arrays(range(1, count + 1), terminals=terminals, timeouts=list({*ends} - {*terminals}), successors=after)
    if not successors:
        del source["next_observations"]

    expected, step = [], 0
    for row in range(count):
        last, terminal = row in ends or row in cuts, row in terminals and step != 1
        known = row not in cuts and (successors or not last)
        if sum(end < row for end in ends) not in excluded:
            expected.append((row + 1, step, after[row] * known, known, terminal, last and not terminal))
        step = 0 if last else step + 1
    rows = rlpipe.load(source, cut_at=cuts, exclude_episodes=excluded, timeout_at=2)[:]
    keys = [("observation",), ("step",), *(("next", key) for key in ("observation", "known", "terminal", "timeout"))]
    assert list(zip(*(column(rows, *key) for key in keys), strict=True)) == expected


@pytest.mark.parametrize("name", ["observations", "next_observations", "actions", "rewards"])
def test_leaving_an_episode_out_gets_past_its_nan(name):
    data = arrays(STATES, timeouts=[2, 4], successors=np.add(STATES, 1))
    data[name][4] = np.nan
    assert column(rlpipe.load(data, exclude_episodes=[1])[:], "observation") == [0, 1, 2, 20, 21, 22, 23]
    with pytest.raises(rlpipe.DataError, match=f"'{name}' has NaN .* first in row 4"):
        rlpipe.load(data, exclude_episodes=[0])


@pytest.mark.parametrize("layout", ["aloha", "lerobot"])
def test_frames_stay_with_their_rows(layout, tmp_path):
    lengths = (5, 3, 4)
    source = write_aloha(tmp_path, lengths) if layout == "aloha" else write_lerobot(tmp_path, "v3.0", lengths)
    for excluded, kept in {1: [0, 1, 2, 3, 4, 8, 9, 10, 11], 0: [5, 6, 7, 8, 9, 10, 11]}.items():
        rows = rlpipe.load(source, exclude_episodes=[excluded], cut_at=[9])[:]
        assert numbers(*rows["observation", "images"].values()) == kept


def test_final_frames_stay_with_their_episodes(tmp_path):
    sources = [write_pickle(tmp_path, xarm_data()) / "buffer.pkl", tmp_path / "copy"]
    convert(*sources, "minari", LoadOptions())
    for source in sources:
        rows = rlpipe.load(source, exclude_episodes=[1], cut_at=[1])[:]
        assert numbers(*rows["next", "observation", "images"].values()) == [1, 0, 3, 21, 22]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cut_at": [9]}, "cut_at names row 9, but the last is 8"),
        ({"exclude_episodes": [0, 2]}, "names episode 2, but the last is 1"),
        ({"exclude_episodes": [1, 0, 1]}, "leaves none of its 2 episodes"),
        ({"exclude_episodes": [-1]}, "whole numbers from 0"),
        ({"exclude_episodes": [True, False]}, "whole numbers from 0"),
        ({"cut_at": [2**63]}, "cut_at must be .* below"),
        ({"timeout_at": 10**30}, "timeout_at must be .* below"),
        ({"cut_at": 3}, "must be a list"),
        ({"timeout_at": 0}, "positive whole number"),
    ],
)
def test_a_repair_that_does_not_fit_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        rlpipe.load(arrays(STATES, terminals=[2]), **options)


@pytest.mark.heavy
def test_training_and_converting_take_repairs_and_leave_the_source_alone(train, tmp_path):
    folder = train("data.exclude_episodes=[0,99]", "data.cut_at=[25]", "data.timeout_at=20")
    source = tmp_path / "point.hdf5"
    before = source.read_bytes()
    assert [summary(folder)["dataset"][name] for name in ("rows", "episodes")] == [1960, 99]
    repairs = ["--exclude-episodes", 0, 99, "--cut-at", 25]
    assert (
        "99 episodes (1,960 rows)"
        in command("rlpipe.convert", source, "copy", "--to", "minari", *repairs, cwd=tmp_path).stdout
    )
    assert (~rlpipe.load(tmp_path / "copy")[:]["next", "known"]).nonzero().tolist() == [[5, 0]]
    assert source.read_bytes() == before


@pytest.mark.parametrize("other", ["data.window=1", "data.qlearning_dataset=true"])
def test_settings_that_would_renumber_the_rows_are_refused(other, tmp_path):
    source = write(tmp_path / "point.hdf5", point_data())
    with pytest.raises(rlpipe.RlpipeError, match=other.partition("=")[0]):
        fit(f"data.path={source}", f"out={tmp_path / 'run'}", "data.cut_at=[3]", other)


def noted(first=0):
    return arrays(STATES, timeouts=[2, 4]) | {"note": np.array([f"row {first + row}" for row in range(9)])}


def test_text_columns_lose_the_same_rows_and_are_joined():
    assert rlpipe.load(noted(), exclude_episodes=[0, 2]).metadata["note"].tolist() == ["row 3", "row 4"]
    nested = arrays(STATES, timeouts=[2, 4]) | {"infos": {"why": list("abcdefghi")}}
    assert "".join(rlpipe.load(nested, exclude_episodes=[1]).metadata["infos"]["why"]) == "abcfghi"
    metadata = rlpipe.load([noted(), arrays([5, 6]), noted(10)], exclude_episodes=[0, 2, 5, 6]).metadata
    assert metadata["note"] == ["row 3", "row 4", None, None, "row 10", "row 11", "row 12"]
    assert [each.get("note") for each in metadata["sources"]] == [metadata["note"][:2], None, metadata["note"][4:]]
    kept = rlpipe.buffers.D4RLExperienceReplay(noted(), from_env=False).metadata["note"]
    assert kept.tolist() == [f"row {row}" for row in (0, 1, 3, 5, 6, 7)]


def test_lerobots_text_follows_skipping_excluding_and_converting(tmp_path):
    source = write_lerobot(tmp_path / "set", "v2.1", (2, 1, 1, 2), video=False, listed_lengths=(2, 9, 1, 2))
    for number, path in enumerate(sorted(source.glob("data/*/*"))):
        rows = pq.read_table(path)
        pq.write_table(rows.append_column("note", [["abcd"[number]] * len(rows)]), path)
    options = {"skip_damaged": True, "exclude_episodes": [0]}
    assert rlpipe.load(source, **options).metadata["note"] == ["c", "d", "d"]
    convert(source, tmp_path / "copy", "minari", LoadOptions(**options))
    assert rlpipe.load(tmp_path / "copy", exclude_episodes=[0]).metadata["note"] == ["d", "d"]
