import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlpipe
from helpers import arrays
from recordings import numbers, write_aloha
from rlpipe.buffers.table import Table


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
