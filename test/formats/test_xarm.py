import os

import numpy as np
import pytest

import rlpipe
from helpers import column, where
from recordings import numbers, write_pickle, xarm_data


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_masks_tell_terminals_from_timeouts_and_successors_are_kept(tmp_path, protocol):
    rows = rlpipe.load(write_pickle(tmp_path, xarm_data(), protocol))[:]
    assert (where(rows, "terminal"), where(rows, "timeout")) == ([4], [2, 6])
    assert column(rows, "episode") == [0, 0, 0, 1, 1, 2, 2]
    assert column(rows, "next", "reward") == [1, 2, 3, 4, 5, 6, 7]
    assert rows["next", "known"].all()
    after = rows["next", "observation"]
    assert after["state"][:, 0].tolist() == numbers(after["images", "image"]) == [1, 2, 3, 11, 12, 21, 22]
    assert rows["observation", "images", "image"][0, :, -1, 0].tolist() == [220, 30, 10]


def test_successors_are_resized_like_other_frames(tmp_path):
    rows = rlpipe.load(write_pickle(tmp_path, xarm_data()), image_size=18)[:]
    assert rows["next", "observation", "images", "image"].shape == (7, 3, 18, 24)
    assert numbers(rows["next", "observation", "images", "image"]) == [1, 2, 3, 11, 12, 21, 22]


@pytest.mark.parametrize(("kept", "key"), [("state", ("state",)), ("rgb", ("images", "image"))])
def test_one_modality_and_singular_names(tmp_path, kept, key):
    data = {name[:-1]: value[kept] if isinstance(value, dict) else value for name, value in xarm_data().items()}
    observation = rlpipe.load(write_pickle(tmp_path, data) / "buffer.pkl")[:]["observation"]
    assert np.array_equal(observation[key], data["observation"])
    assert len(list(observation.keys(include_nested=True, leaves_only=True))) == 1


def test_a_pickle_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(rlpipe.DataError, match=r"refused to load \w+\.mkdir"):
        rlpipe.load(write_pickle(tmp_path, xarm_data() | {"extra": MakesAFolder()}))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": np.array([{}] * 7)}, "refused to load an array of dtype object"),
        ({"masks": None}, "missing key 'masks'"),
        ({"masks": np.full(7, 0.5)}, "'masks' must be 0 or 1, but row 0"),
        ({"rewards": np.zeros(6)}, "'rewards' has 6 rows"),
    ],
)
def test_bad_contents_are_named(tmp_path, changes, message):
    data = {name: value for name, value in (xarm_data() | changes).items() if value is not None}
    with pytest.raises(rlpipe.DataError, match=message):
        rlpipe.load(write_pickle(tmp_path, data))


def test_a_cut_file_is_named(tmp_path):
    file = write_pickle(tmp_path, xarm_data()) / "buffer.pkl"
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(rlpipe.DataError, match=r"buffer\.pkl.*cut short"):
        rlpipe.load(tmp_path)


def test_other_entries_are_kept_or_named_and_columns_choose_among_them(tmp_path, caplog):
    write_pickle(tmp_path, xarm_data() | {"infos": {"force": np.arange(7.0)}, "seed": 3, "ragged": [[1], [1, 2]]})
    assert column(rlpipe.load(tmp_path)[:], "info", "infos", "force") == [*range(7)]
    assert "not used: infos/force, seed, ragged" in caplog.text
    rows = rlpipe.load(tmp_path, columns={"cost": "infos/force", "terminal": "dones", "action": "rewards"})[:]
    assert (column(rows, "next", "reward")[6], column(rows, "action")[6], where(rows, "terminal")) == (-6, 7, [2, 4])
