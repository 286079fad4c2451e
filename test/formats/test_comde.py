import numpy as np
import pytest

import rlpipe
from helpers import column, where
from recordings import write_comde


def test_files_become_episodes_with_their_skills_and_instruction(tmp_path):
    (write_comde(tmp_path, 12) / "videofeature_mapping").write_bytes(b"\x80\x04")
    rows = rlpipe.load(tmp_path)[:]
    assert column(rows[::5], "observation") == list(range(0, 1200, 100))
    assert (where(rows[:10], "timeout"), where(rows, "terminal"), "reward" in rows["next"]) == ([4, 9], [], False)
    info = rows[5:10]["info"]
    assert column(info, "skills_idxs") == [2, 2, 0, 0, 0]
    assert column(info, "skills_done") == [0, 1, 0, 0, 1]
    assert column(info, "parameter") == [1.5, 1.5, -0.25, -0.25, -0.25]
    assert column(info, "first_observation") == [100, 100, 102, 102, 102]
    assert (info["source_skills"][0, :3].tolist(), info["target_skills"][0, :3].tolist()) == ([2, 1, -1], [2, 0, -1])
    assert (info["sequential_requirement"][0].tolist(), info["non_functionality"][0]) == ([2, 1, 0], 1)


def test_numbers_as_numpy_prints_them(tmp_path):
    write_comde(tmp_path, 1, parameter=str({np.int64(0): np.float64(-0.25), 2: np.float32(1.5)}))
    assert column(rlpipe.load(tmp_path / "0/data0.hdf5")[1:3], "info", "parameter") == [1.5, -0.25]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"parameter": "{0: __import__('os').mkdir('ran'), 2: 1}"}, "must be a literal dict"),
        ({"parameter": "[" * 999}, "must be a literal dict"),
        ({"parameter": "{0: 1}"}, "no finite number for skill 2"),
        ({"sequential_requirement": "shuffle"}, "'shuffle', not 'sequential'"),
        ({"non_functionality": "rain"}, "'rain', not one of: wind"),
        ({"skills_idxs": [2, 2, -1, 0, 0]}, "must hold skill ids"),
        ({"skills_done": [0, 1]}, "'skills_done' has 2 rows"),
        ({"target_skills": list(range(17))}, "lists 17 skills"),
        ({"target_skills": None}, "missing key 'target_skills'"),
        ({"observations": np.zeros((5, 3))}, r"'observation' has rows of shape \(3,\)"),
    ],
)
def test_a_damaged_file_is_named_or_skipped(tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    write_comde(write_comde(tmp_path), 1, first=1, **change)
    with pytest.raises(rlpipe.DataError, match=f"data1.hdf5: .*{message}"):
        rlpipe.load(tmp_path)
    assert column(rlpipe.load(tmp_path, skip_damaged=True)[::5], "observation") == [0, 200]
    assert not (tmp_path / "ran").exists()
