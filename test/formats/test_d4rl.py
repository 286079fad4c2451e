"""Files as people really save them, and files that are broken."""

import h5py
import numpy as np
import pytest

import rlpipe
from helpers import arrays, column, point_data, write

CLEAN = arrays([0, 1, 2, 100, 101, 102], timeouts=[2], terminals=[5], successors=[1, 2, 3, 101, 102, 103])


def spoiled(key, row, value):
    array = CLEAN[key].astype(np.float64)
    array[row] = value
    return {key: array}


@pytest.mark.parametrize(
    "change",
    [
        lambda array: array.astype(np.float64),
        lambda array: array.astype(np.float16),
        lambda array: array.astype(">f4"),
        lambda array: array.astype(np.uint8) if array.dtype == bool else array,
        lambda array: array.reshape(6, -1),
        lambda array: array.reshape(6),
    ],
    ids=["float64", "float16", "big-endian", "integer flags", "trailing axes", "no trailing axes"],
)
def test_ordinary_variations_load_the_same(tmp_path, change):
    path = write(tmp_path / "mes données (1).h5", {key: change(array) for key, array in CLEAN.items()})
    path.chmod(0o444)
    assert (rlpipe.load(str(path))[:] == rlpipe.load(CLEAN)[:]).all()


def test_linked_arrays_and_attributes_are_read(tmp_path):
    path = write(tmp_path / "linked.hdf5", {key: CLEAN[key] for key in CLEAN if key != "timeouts"})
    with h5py.File(path, "a") as file:
        file["cuts"] = np.arange(6) == 0
        file["timeouts"] = file["cuts"]
        file.attrs["robot"] = "arm"
    buffer = rlpipe.load(path)
    assert column(buffer[:], "episode") == [0, 1, 1, 2, 2, 2]
    assert buffer.metadata == {"robot": "arm"}


def test_nothing_else_in_the_file_is_lost():
    extra = {
        "costs": np.arange(6),
        "infos": {"arm": {"x": np.full(6, np.nan)}, "note": np.array(list("abcdef"))},
        "seed": 3,
    }
    buffer = rlpipe.load(CLEAN | extra)
    assert column(buffer[:], "info", "costs") == list(range(6))
    assert buffer[:]["info", "arm", "x"].isnan().all()
    assert (buffer.metadata["seed"], list(buffer.metadata["infos"]["note"])) == (3, list("abcdef"))


def test_a_name_cannot_be_both_an_array_and_a_group():
    with pytest.raises(
        rlpipe.DataError, match="'infos/arm' names both an array and the group that holds 'infos/arm/x'"
    ):
        rlpipe.load(CLEAN | {"infos/arm": np.ones(6), "infos/arm/x": np.ones(6)})


def test_actions_are_kept_as_recorded():
    assert column(rlpipe.load(CLEAN | {"actions": np.full((6, 1), 3e30)})[:1], "action") == [np.float32(3e30)]
    assert rlpipe.load(CLEAN | {"actions": np.ones((6, 1), np.int32)})[:]["action"].tolist() == [1] * 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": None}, "missing key 'rewards'. Found: actions"),
        ({"actions": np.zeros((5, 1))}, "'actions' has 5 rows and 'observations' has 6"),
        ({"timeouts": np.zeros(7)}, "'timeouts' has 7 rows"),
        ({"infos/qpos": np.zeros((2, 3))}, "'infos/qpos' has 2 rows"),
        ({"next_observations": np.zeros((6, 2))}, r"'next_observations' has shape \(6, 2\)"),
        ({"rewards": np.zeros((6, 2))}, "'rewards' must hold one value per row"),
        ({"rewards": np.array([b"a"] * 6)}, "'rewards' must hold numbers"),
        ({"observations": 1.0}, "'observations' must hold numbers"),
        ({"episode_terminals": np.zeros(5)}, "'episode_terminals' must hold a 0 or a 1 for each of the 6 rows"),
        ({key: array[:0] for key, array in CLEAN.items()}, "is empty"),
        (spoiled("observations", 3, np.nan), "'observations' has NaN or infinite values .* row 3"),
        (spoiled("next_observations", 5, -np.inf), "'next_observations' has NaN or infinite values .* row 5"),
        (spoiled("next_observations", 1, np.nan), "'next_observations' has NaN or infinite values .* row 1"),
        (spoiled("actions", 1, 1e300), "'actions' has NaN or infinite values .* row 1"),
        (spoiled("rewards", 0, np.inf), "'rewards' has NaN or infinite values .* row 0"),
        (spoiled("terminals", 4, np.nan), "'terminals' must be 0 or 1, but row 4"),
        (spoiled("timeouts", 4, 0.5), "'timeouts' must be 0 or 1, but row 4"),
    ],
)
def test_bad_content_is_named(tmp_path, change, message):
    path = write(tmp_path / "bad.hdf5", {key: value for key, value in (CLEAN | change).items() if value is not None})
    with pytest.raises(rlpipe.DataError, match=f"bad.hdf5: .*{message}"):
        rlpipe.load(path)


@pytest.mark.parametrize(
    ("keep", "message"),
    [(0, "0 bytes in no known format"), (100, "cut short"), (20_000, "cut short"), (-1, "cut short")],
)
def test_a_cut_file_is_named(tmp_path, keep, message):
    path = write(tmp_path / "cut.hdf5", point_data())
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(rlpipe.DataError, match=f"cut.hdf5: .*{message}"):
        rlpipe.load(path)


def test_wrong_paths_and_names(tmp_path):
    with pytest.raises(rlpipe.DataError, match=r"absent\.hdf5: no such file"):
        rlpipe.load(tmp_path / "absent.hdf5")
    with pytest.raises(rlpipe.DataError, match="a folder in no known format"):
        rlpipe.load(tmp_path)
    with pytest.raises(rlpipe.DataError, match="Nearest: hopper-medium-v2"):
        rlpipe.load("hoper-medium-v2")
