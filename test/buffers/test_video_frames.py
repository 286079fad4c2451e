"""Frames that are decoded as they are sampled, and the choice between that and a cache."""

import logging
import os
import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torchrl.envs import RewardScaling

import recordings
import rlpipe
from helpers import fit
from recordings import frame, numbers, write_lerobot
from rlpipe.buffers import frame_modes
from rlpipe.config import resolve
from rlpipe.formats.io.frames import lazy_frames
from rlpipe.formats.io.video import Video
from rlpipe.schema import Clip, LazyFrames, Recording
from rlpipe.training.trainer import Trainer

IMAGE = ("observation", "images", "image")
NEXT_IMAGE = ("next", *IMAGE)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RLPIPE_HOME", str(tmp_path / "home"))
    return lambda: sorted(file for file in (tmp_path / "home/frames").glob("*") if file.suffix != ".lock")


@pytest.fixture
def data(tmp_path):
    return write_lerobot(tmp_path / "data", "v3.0", (9, 3, 12, 7))


@pytest.fixture
def decoded(monkeypatch):
    """Count the frames that come out of videos."""
    frames, count = Video.frames, []
    monkeypatch.setattr(Video, "frames", lambda *args: (count.append(1) or each for each in frames(*args)))
    return count


def with_successors(tmp_path, *, at_random=True):
    """Episodes of 3 and 2 rows, whose frames are 0, 1, 2 and 10, 11, and whose final ones are 3 and 12."""
    (file := tmp_path / "frames").write_text("content")

    def lazy(shown):
        def decode(rows):
            return (frame(shown[row]) for row in rows)

        if at_random:
            return lazy_frames(decode, range(5), file=file, name=str(shown))
        return LazyFrames(
            [Clip(source="a", count=5, decode=lambda: decode(range(5)), files=[], selection=bytes(shown))]
        )

    return Recording(
        source="made",
        observations={"images/image": lazy([0, 1, 2, 10, 11])},
        next_observations={"images/image": lazy([1, 2, 3, 11, 12])},
        actions=np.zeros((5, 1), np.float32),
        episode_lengths=[3, 2],
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"image_size": 16},
        {"image_size": (30, 8), "windows": {"observation": [-7, 0, 0, 2], ("next", "observation"): [0, 1]}},
        {"exclude_episodes": [1], "cut_at": [4, 15]},
    ],
)
def test_video_gives_the_rows_and_the_fingerprint_of_the_cache_without_one(data, cache, options):
    video = rlpipe.load(data, frames="video", **options)
    order = torch.randperm(len(video), generator=torch.Generator().manual_seed(0)).repeat(2)
    rows, copied = video[order], pickle.loads(pickle.dumps(video))[order]
    assert cache() == []
    cached = rlpipe.load(data, frames="cache", **options)
    assert (rows == cached[order]).all()
    assert (copied == rows).all()
    assert video._table.fingerprint() == cached._table.fingerprint()


def test_loading_decodes_nothing_and_a_batch_only_its_own_frames(data, decoded):
    buffer = rlpipe.load(data, batch_size=4, frames="video")
    assert decoded == []
    rows = buffer[[20, 20, 21, 8]]
    assert (numbers(rows[IMAGE]), numbers(rows[NEXT_IMAGE])) == ([20, 20, 21, 8], [21, 21, 22, 0])
    assert len(decoded) == 4
    batch = buffer.sample()
    assert numbers(batch[IMAGE]) == batch["index"].tolist()


@pytest.mark.parametrize("frames", ["video", "compact"])
def test_final_frames_are_decoded_too(tmp_path, frames):
    rows = rlpipe.load(with_successors(tmp_path), frames=frames, cut_at=[0])[:]
    assert numbers(rows[NEXT_IMAGE]) == [0, 2, 3, 11, 12]
    assert not rows[NEXT_IMAGE][0].any()


def test_frames_that_only_decode_in_order_are_cached_with_a_warning(tmp_path, cache, caplog):
    rows = rlpipe.load(with_successors(tmp_path, at_random=False), frames="video")[:]
    assert numbers(rows[NEXT_IMAGE]) == [1, 2, 3, 11, 12]
    assert "can only be decoded in order" in caplog.text
    assert cache()


@pytest.mark.parametrize(
    ("quick", "dense", "free", "choice"),
    [
        (10**9, 16, 10**12, "frames=cache, because the frames are few"),
        (0, 16, 10**12, "frames=video, because a key frame every"),
        (0, 2, 10**12, "frames=cache, because the videos have a key frame only every"),
        (10**9, 2, 0, "frames=video, because a cache would take"),
    ],
)
def test_auto_chooses_and_says_why(data, cache, monkeypatch, caplog, quick, dense, free, choice):
    monkeypatch.setattr(frame_modes, "_QUICK_BYTES", quick)
    monkeypatch.setattr(frame_modes, "_DENSE_SPACING", dense)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    with caplog.at_level(logging.INFO, "rlpipe"):
        assert numbers(rlpipe.load(data)[:][IMAGE]) == list(range(31))
    assert choice in caplog.text
    assert ("frames=compact" in caplog.text) == (dense == 2)
    assert [file.suffix for file in cache()] == [".uint8"] * ("=cache" in choice)


def test_auto_uses_a_cache_that_is_there(data, monkeypatch, decoded):
    rlpipe.load(data, frames="cache")
    monkeypatch.setattr(frame_modes, "_QUICK_BYTES", 0)
    assert numbers(rlpipe.load(data)[5][IMAGE]) == 5
    assert len(decoded) == 31


def test_the_compact_cache_is_close_to_the_source_and_built_once(data, cache, decoded):
    compact, exact = (rlpipe.load(data, frames=frames, image_size=(24, 16)) for frames in ("compact", "video"))
    assert 0 < (compact[:][IMAGE].float() - exact[:][IMAGE]).abs().mean() < 4
    assert numbers(compact[:][IMAGE]) == list(range(31))
    assert compact._table.fingerprint() != exact._table.fingerprint()
    assert all(file.name.endswith(".v1.jpegs") for file in cache())
    decoded.clear()
    assert (rlpipe.load(data, frames="compact", image_size=(24, 16))[:] == compact[:]).all()
    assert decoded == []
    rows = compact[:]
    os.truncate(largest := max(cache(), key=os.path.getsize), largest.stat().st_size - 16)
    assert (rlpipe.load(data, frames="compact", image_size=(24, 16))[:] == rows).all()


def test_videos_of_two_sizes_need_an_image_size(data, tmp_path, monkeypatch):
    monkeypatch.setattr(recordings, "SIZE", (48, 48))
    both = [data, write_lerobot(tmp_path / "large", "v2.1", (4,))]
    with pytest.raises(rlpipe.DataError, match=r"has shape \(48, 48, 3\).*image_size"):
        rlpipe.load(both, frames="video")
    for frames in ("video", "cache"):
        assert numbers(rlpipe.load(both, frames=frames, image_size=(24, 32))[29:][IMAGE]) == [29, 30, 0, 1, 2, 3]


def test_a_video_that_is_damaged_later_is_named(data):
    buffer = rlpipe.load(data, frames="video")
    os.truncate(next(data.rglob("file-001.mp4")), 100)
    with pytest.raises(rlpipe.DataError, match=r"file-001\.mp4"):
        buffer[30]


@pytest.mark.heavy
@pytest.mark.parametrize(("batch_size", "compiles"), [(1, True), (2, False)])
def test_a_cpu_does_not_wait_to_compile_a_small_run_with_large_frames(
    data, tmp_path, monkeypatch, batch_size, compiles
):
    monkeypatch.setattr(resolve, "WORTH_COMPILING", 1)
    monkeypatch.setattr(resolve, "_MANY_PIXELS", 2 * 16 * 24)
    monkeypatch.setattr(resolve, "has_compiler", lambda: True)
    monkeypatch.setattr(Trainer, "_compile", lambda _: True)
    options = ("algo=bc", f"data.path={data}", "data.cameras=[image]", "data.image_size=[16,24]", "data.holdout=0")
    sizes = ("train.steps=1", f"train.batch_size={batch_size}")
    assert fit(*options, *sizes, "compile=auto", f"out={tmp_path / 'run'}")["compiled"] is compiles


def weights_of(folder):
    return rlpipe.load_policy(folder, "last").state_dict()


@pytest.mark.heavy
def test_a_run_may_change_its_frames_when_it_resumes_and_learns_the_same(data, tmp_path, decoded):
    options = ("algo=iql", f"data.path={data}", "data.cameras=[image]", "data.holdout=0.25", "train.batch_size=2")
    fit(*options, "train.steps=4", "checkpoint.every=2", "data.frames=video", f"out={tmp_path / 'run'}")
    expected = weights_of(tmp_path / "run")
    for name in ("checkpoints/step-000000004.pt", "summary.json"):
        (tmp_path / "run" / name).unlink()
    with pytest.raises(rlpipe.RlpipeError, match="compact"):
        rlpipe.fit(f"resume={tmp_path / 'run'}", "data.frames=compact")
    rlpipe.fit(f"resume={tmp_path / 'run'}", "data.frames=cache")
    torch.testing.assert_close(weights_of(tmp_path / "run"), expected, rtol=0, atol=0)


@pytest.mark.heavy
@pytest.mark.parametrize("way", ["path", "shards", "buffer", "transform"])
def test_a_run_starts_without_decoding_all_frames(tmp_path, cache, decoded, way):
    data = write_lerobot(tmp_path / "data", "v2.1", (100,) * 6)
    transform = RewardScaling(0, 2, in_keys=[("next", "reward")]) if way == "transform" else None
    given = {"data": rlpipe.load(data, frames="video", transform=transform)} if way in ("buffer", "transform") else {}
    options = [] if given else [f"data.path={data}", "data.frames=video", *["data.window=3"] * (way == "shards")]
    options += ["algo=bc", "data.cameras=[image]", "data.holdout=0", "train.steps=1", "train.batch_size=2"]
    fit(*options, f"out={tmp_path / 'run'}", **given)
    assert 0 < len(decoded) < 300
    assert cache() == []
