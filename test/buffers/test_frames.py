"""The cache of decoded frames."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import h5py
import pytest

import rlpipe
from recordings import frame, numbers, write_aloha
from rlpipe.buffers import frame_cache
from rlpipe.data import fingerprints

TOP = ("observation", "images", "top")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RLPIPE_HOME", str(tmp_path / "home"))
    return lambda: sorted(file for file in (tmp_path / "home/frames").iterdir() if file.suffix != ".lock")


@pytest.fixture
def data(tmp_path):
    return write_aloha(tmp_path / "data", cameras=("top", "side"))


def test_each_frame_is_decoded_and_stored_once_wherever_the_files_move(data, cache, capsys):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(rlpipe.load, [data, data]))
    assert capsys.readouterr().err.count("Decoding top:   0%") == 1
    assert [file.stat().st_size for file in cache()] == [8 * 3 * 24 * 32] * 2
    assert numbers(rlpipe.load(shutil.move(data, data.with_name("moved")), cameras=["top"])[:][TOP]) == [*range(8)]
    assert "Decoding" not in capsys.readouterr().err


@pytest.mark.parametrize("settled", [False, True])
def test_other_content_of_the_same_size_and_date_is_noticed(data, cache, monkeypatch, settled):
    if settled:
        monkeypatch.setattr(fingerprints, "_MIN_AGE_SECONDS", -1)
    rlpipe.load(data)
    before = (file := data / "episode_1.hdf5").stat()
    with h5py.File(file, "r+") as opened:
        opened["observations/images/top"][0] = frame(77)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert numbers(rlpipe.load(data)[5][TOP]) == 77


@pytest.mark.parametrize(("image_size", "shape"), [(12, (12, 16)), ((18, 16), (18, 16)), (1000, (24, 32))])
def test_cameras_are_chosen_and_resized(data, cache, image_size, shape):
    images = rlpipe.load(data, cameras=["side"], image_size=image_size)[:]["observation", "images"]
    assert (list(images.keys()), images["side"].shape[2:]) == (["side"], shape)
    assert numbers(images["side"]) == list(range(100, 108))
    assert len(cache()) == 1
    assert rlpipe.load(data)[0][TOP].shape == (3, 24, 32)


def test_an_unknown_camera_is_named(data):
    with pytest.raises(rlpipe.DataError, match=r"no camera 'front'\. It has: side, top"):
        rlpipe.load(data, cameras=["front"])


def test_an_interrupted_build_leaves_nothing_and_a_cut_entry_is_rebuilt(data, cache, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(frame_cache, "resize", interrupt)
        with pytest.raises(KeyboardInterrupt):
            rlpipe.load(data, image_size=12)
    assert cache() == []
    rlpipe.load(data, cameras=["top"])
    os.truncate(*cache(), 100)
    assert numbers(rlpipe.load(data, cameras=["top"])[:][TOP]) == list(range(8))


def test_a_full_disk_is_found_before_decoding(data, cache, monkeypatch):
    one_camera = frame_cache._SPARE_BYTES + 8 * 3 * 24 * 32
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=one_camera))
    with pytest.raises(rlpipe.DataError, match=r"need .* GB .* free.*data\.image_size"):
        rlpipe.load(data, frames="cache")
    assert cache() == []
    assert len(rlpipe.load(data, cameras=["top"], frames="cache")) == 8


def test_changing_a_sample_leaves_the_cache_alone(data):
    buffer = rlpipe.load(data)
    buffer[3][TOP].zero_()
    assert numbers(buffer[3][TOP]) == 3
