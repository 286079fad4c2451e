"""Listing and decoding a video's frames, against PyAV's own decoding from the start."""

import contextlib
import os

import av
import numpy as np
import psutil
import pytest

import rlpipe
from rlpipe.formats.io.video import open_video
from rlpipe.schema import LazyFrames

CODECS = {
    "av1": ("libsvtav1", {"g": "2", "preset": "12", "svtav1-params": "lp=1"}),
    "av1 with hidden frames": ("libsvtav1", {"g": "20", "preset": "12", "svtav1-params": "lp=1"}),
    "h264": ("libx264", {"g": "12"}),
    "h264 with open groups": ("libx264", {"x264-params": "open-gop=1:keyint=8:bframes=3:b-adapt=0:scenecut=0"}),
    "h264 in full range": ("libx264", {"g": "12", "color_range": "pc", "colorspace": "bt709"}),
    "hevc": ("libx265", {"g": "8", "x265-params": "log-level=none:pools=none"}),
    "mpeg4": ("mpeg4", {"g": "6", "bf": "2", "color_range": "pc", "colorspace": "bt709"}),
    "vp9": ("libvpx-vp9", {"g": "10", "cpu-used": "8"}),
}


def leave_real_time():
    """For root, SVT-AV1 makes its threads and the caller's real-time ones, in which a later spin lock never ends."""
    for thread in psutil.Process().threads() if hasattr(os, "sched_setscheduler") else ():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setscheduler(thread.id, os.SCHED_OTHER, os.sched_param(0))


def write(path, codec="h264", times=range(30), **muxing):
    texture = np.random.default_rng(0).integers(256, size=(8, 24, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
    name, options = CODECS[codec]
    with av.open(path, "w", options=muxing) as container:
        stream = container.add_stream(name, 10, dict(options), height=64, width=80)
        container.start_encoding()
        leave_real_time()
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(texture[:, 2 * number :][:, :80].copy(), format="rgb24")
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def plainly(path):
    with av.open(path) as container:
        found = [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]
    return [time for time, _ in found], np.stack([pixels for _, pixels in found])


@pytest.mark.parametrize("codec", CODECS)
def test_any_frames_in_any_order_equal_those_from_the_start(tmp_path, codec):
    times, pixels = plainly(path := write(tmp_path / "a.mp4", codec))
    video = open_video(path)
    assert (video.seconds.tolist(), len(video), video.rate) == (pytest.approx(times), 30, 10)
    numbers = np.r_[np.arange(30), np.arange(30)[::-1], np.random.default_rng(0).integers(30, size=30), 7, 7]
    np.testing.assert_array_equal(list(video.frames(numbers)), pixels[numbers])


def test_uneven_times_and_a_trimmed_start_are_listed_as_they_play(tmp_path):
    times, pixels = plainly(path := write(tmp_path / "a.mp4", times=[-3, -2, -1, 0, 1, 4, 5, 9]))
    assert open_video(path).seconds.tolist() == pytest.approx(times) == [0, 0.1, 0.4, 0.5, 0.9]
    np.testing.assert_array_equal(list(open_video(path).frames(np.arange(5))), pixels)


def test_a_clip_and_its_parts_decode_in_order_and_at_random(tmp_path):
    _, pixels = plainly(path := write(tmp_path / "a.mp4"))
    clip = open_video(path).clip(np.array([3, 4, 4, 20, 21]), source="a")
    np.testing.assert_array_equal(list(clip.take(np.array([1, 4]))), pixels[[4, 21]])
    part = clip.where(np.array([1, 0, 1, 1, 0], bool))
    np.testing.assert_array_equal(list(part.decode()), pixels[[3, 4, 20]])
    np.testing.assert_array_equal(list(LazyFrames([clip, part])[np.array([7, 0])]), pixels[[20, 3]])
    with pytest.raises(rlpipe.DataError, match="no frame 30, since the video has 30"):
        open_video(path).clip(np.array([29, 30]), source="a")


def test_a_cut_file_lists_what_is_left(tmp_path):
    _, pixels = plainly(path := write(tmp_path / "a.mp4", "av1", movflags="faststart"))
    whole = open_video(path)
    os.truncate(path, path.stat().st_size // 2)
    video = open_video(path)
    assert 5 < len(video) < 20
    np.testing.assert_array_equal(list(video.frames(np.arange(len(video)))), pixels[: len(video)])
    with pytest.raises(rlpipe.DataError, match="has changed since it was loaded"):
        list(whole.frames(np.array([29])))
