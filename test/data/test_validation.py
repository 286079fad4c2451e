"""What loading says of values that float32 cannot hold, and of frames that are not under `images/`."""

import numpy as np
import pytest

import rlpipe
from helpers import arrays, write
from rlpipe.data.conversion import convert
from rlpipe.data.float32 import lossy_columns
from rlpipe.data.sources import LoadOptions

TIME = np.arange(10_000.0)
NOISE = np.random.default_rng(0).normal(size=len(TIME))
LOSSY = {
    "seconds": 1.7e9 + TIME,
    "two rows": 1.7e9 + TIME[:2],
    "hours": 1.7e9 + 3600 * TIME,
    "50 Hz": 1.7e9 + TIME / 50,
    "nanoseconds": 1.7e18 + 1e9 * TIME,
    "shuffled": 1.7e9 + 1000 * NOISE,
    "latitude": 47.3 + 2e-6 * NOISE.cumsum(),
    "one odd integer": np.where(TIME == 77, -(2**24) - 1, 0),
    "unsigned": np.full(9, 2**64 - 1, np.uint64),
}
HARMLESS = {
    "large and varied": 1e20 * NOISE,
    "at rest": 300.1 + 1e-9 * NOISE,
    "creeping": 1.2 + 1e-9 * TIME,
    "constant": np.full(99, 1234.1),
    "time from 0": TIME / 50,
    "air pressure": 101_325 + 50 * NOISE,
    "exact integers": 2**30 * np.arange(99),
    "one row": np.array([1234.1]),
}


@pytest.mark.parametrize("name", LOSSY | HARMLESS)
def test_which_columns_lose_detail(name):
    values = (LOSSY | HARMLESS)[name]
    assert lossy_columns(np.column_stack([np.ones_like(values), values])) == [1] * (name in LOSSY)


def test_a_source_gets_one_warning_that_names_arrays_and_columns(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("rlpipe.formats.flat._BLOCK_BYTES", 2000)
    data = arrays(range(200), timeouts=range(19, 200, 20))
    data |= {"observations": np.column_stack([NOISE, 1.7e9 + TIME])[:200], "rewards": 10**9 + np.arange(200)}
    result = convert(write(tmp_path / "log.hdf5", data), tmp_path / "copy", "minari", LoadOptions())
    said = "'observations' (column 1) and 'rewards' lose detail in float32"
    assert (caplog.text.count("lose detail"), said in caplog.text, said in "".join(result.losses)) == (1, True, True)


def test_values_too_large_for_float32_are_called_so(caplog):
    data = arrays(range(4), timeouts=[1]) | {"rewards": np.array([0, 0, 0, 1e39])}
    with pytest.raises(rlpipe.DataError, match=r"row 3. Values that are too large for float32"):
        rlpipe.load(data)
    assert "'rewards' has values that are too large" in caplog.text
    assert len(rlpipe.load(data, exclude_episodes=[1])) == 2


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
@pytest.mark.parametrize(("path", "camera"), [("", "image"), ("pixels", "pixels"), ("arm/rgb", "arm_rgb")])
def test_frames_are_numbers_with_a_warning_until_they_are_named_as_a_camera(caplog, axes, path, camera):
    frames = np.random.default_rng(0).integers(256, size=(5, 4, 6, 3), dtype=np.uint8)
    data = arrays(range(4))
    state = data.pop("observations")
    for field, rows in (("observations", slice(4)), ("next_observations", slice(1, 5))):
        data[field] = {path: frames[rows].transpose(axes), "state": state * 0} if path else frames[rows].transpose(axes)
    values = rlpipe.load(data)[:].get(("observation", *path.split("/", 1)) if path else "observation").numpy()
    assert (values.dtype, values.tolist()) == (np.float32, frames[:4].transpose(axes).tolist())
    assert caplog.text.count(f"give cameras=['{camera}']") == 1

    caplog.clear()
    rows = rlpipe.load(data, cameras=[camera])[:]
    assert set(rows["observation"].keys()) == ({"images", "state"} if path else {"images"})
    np.testing.assert_array_equal(rows["observation", "images", camera], frames[:4].transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(rows["next", "observation", "images", camera], frames[1:].transpose(0, 3, 1, 2))
    assert "cameras=" not in caplog.text
