import av
import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlpipe
from lerobot_edits import CAMERA, IMAGE, edit_episodes, edit_info, edit_rows, spans, videos
from recordings import frame, numbers, write_lerobot, write_video
from rlpipe.analysis.audit.scan import audit
from rlpipe.data.sources import LoadOptions, Source

ALL = list(range(12))
both_layouts = pytest.mark.parametrize("version", ["v2.1", "v3.0"])


def shown(root, **options):
    return numbers(rlpipe.load(root, **options)[:][IMAGE])


def timed(root, seconds):
    return edit_rows(root, lambda columns, _: {"timestamp": seconds(np.array(columns["frame_index"]))})


def one_video(root, frames, *bounds):
    write_video(videos(write_lerobot(root, "v3.0", per_file=3))[0], frames, 30)
    return edit_episodes(root, spans(*(bound / 30 for bound in bounds)))


def cameras(root, **options):
    return sorted(rlpipe.load(root, **options)[0]["observation", "images"].keys())


@settings(max_examples=6)
@given(st.sampled_from(["v2.1", "v3.0"]), st.floats(0.3, 3), st.sampled_from([0, 1 / 30, 1.7e9]), st.integers(0, 99))
def test_with_one_frame_per_row_the_clock_does_not_matter(tmp_path_factory, version, speed, start, seed):
    clock = start + np.cumsum(np.random.default_rng(seed).uniform(0, 2 * speed / 30, 5))
    assert shown(timed(write_lerobot(tmp_path_factory.mktemp("set"), version), clock.take)) == ALL


def test_spans_that_count_by_another_rate_shift_no_frame(tmp_path):
    assert shown(one_video(tmp_path, ALL, 0, 10, 16, 24)) == ALL


def test_a_video_with_other_frames_than_rows_is_read_by_time(tmp_path, caplog):
    first, second, third = videos(write_lerobot(tmp_path, "v2.1"))
    write_video(first, range(100, 110), 60)
    write_video(second, range(5, 9), 30)
    assert shown(tmp_path) == [100, 102, 104, 106, 108, *range(5, 12)]
    assert "WARNING" not in caplog.text
    write_video(third, [20, 21], 12)
    assert shown(tmp_path)[8:] == [20, 20, 21, 21]
    assert "episode 2 has 4 rows and 2 frames" in caplog.text


@pytest.mark.parametrize("has_ends", [True, False])
def test_a_short_span_takes_no_frame_of_the_next_episode(tmp_path, has_ends):
    root = one_video(tmp_path, [0, 1, 2, *range(5, 12)], 0, 3, 6, 10)
    edit_episodes(root, {} if has_ends else {f"videos/{CAMERA}/to_timestamp": [None] * 3})
    with pytest.raises(rlpipe.DataError, match="episode 0 has 5 rows and 3 frames"):
        rlpipe.load(root)
    assert shown(root, skip_damaged=True) == ALL[5:]


def test_frames_to_spare_in_one_span_do_not_make_up_for_another(tmp_path):
    assert shown(one_video(tmp_path, [0, 1, 2, 5, 6, 7, 99, 99, *ALL[8:]], 0, 3, 8, 12), skip_damaged=True) == ALL[5:]


def test_spans_that_overlap_are_refused(tmp_path):
    root = edit_episodes(
        one_video(tmp_path, ALL, 0, 5, 8, 12), {f"videos/{CAMERA}/from_timestamp": [0, 2 / 30, 8 / 30]}
    )
    with pytest.raises(rlpipe.DataError, match="gives episodes 0 and 1 the same frames"):
        rlpipe.load(root)
    assert shown(root, skip_damaged=True) == ALL[8:]


@pytest.mark.parametrize(
    ("seconds", "warning"),
    [
        (lambda steps: steps / 15, "a rate of 15 rows per second, but its metadata says 30"),
        (lambda steps: steps * 1.07 / 30, "a rate of 28 rows"),
        (lambda steps: steps / 30 + 2 * (steps > 20), "in episode 0, the timestamp jumps by 2.03 s at step 21"),
        (lambda steps: (steps + np.where((steps > 9) & (steps < 30), (29 - steps) / 9.5, 0)) / 30, None),
        (lambda steps: (steps / 30).round(2), None),
    ],
    ids=["half", "slow", "gap", "stall", "rounded"],
)
def test_a_clock_that_disagrees_with_the_rate_is_reported(tmp_path, caplog, seconds, warning):
    rlpipe.load(timed(write_lerobot(tmp_path, "v2.1", [40], video=False), seconds), cameras=[])
    assert warning in caplog.text if warning else "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("name", "declared", "is_kept"),
    [
        ("depth_cam_rgb", {"shape": [24, 32, 3], "info": {"video.is_depth_map": False}}, True),
        ("depth_cam_rgb", {"shape": [3, 24, 32]}, True),
        ("range", {"shape": [24, 32, 1], "info": {"is_depth_map": True}}, False),
        ("range", {"shape": [24, 32, 3], "video_info": {"video.is_depth_map": True}}, False),
        ("top_depth", {"shape": [24, 32, 1]}, False),
        ("infrared", {"shape": [24, 32, 1]}, True),
        ("thermal", {"shape": [24, 32, 1], "info": {"video.pix_fmt": "gray12le"}}, False),
    ],
)
def test_depth_is_told_by_the_metadata(tmp_path, caplog, name, declared, is_kept):
    feature = f"observation.images.{name}"
    edit_info(write_lerobot(tmp_path, "v2.1", [2]), {feature: {"dtype": "video"} | declared})
    write_video(tmp_path / f"videos/chunk-000/{feature}/episode_000000.mp4", [0, 1], 30)
    assert cameras(tmp_path) == sorted(["image", *[name] * is_kept])
    assert (f"{feature!r} is left out" in caplog.text) != is_kept
    assert cameras(tmp_path, cameras=[name]) == [name]
    (old,) = Source(tmp_path, LoadOptions(reader_version=1)).episodes()
    assert (("observation", "images", name) in old.observations) == ("depth" not in name)


@pytest.mark.parametrize("shape", [(24, 32), (24, 32, 3)])
def test_a_16_bit_camera_is_left_out_or_scaled(tmp_path, caplog, shape):
    png = {"bytes": cv2.imencode(".png", np.full(shape, 4000, np.uint16))[1].tobytes()}
    edit_rows(write_lerobot(tmp_path, "v2.1", video=False), lambda _, rows: {"thermal": [png] * len(rows)})
    assert cameras(edit_info(tmp_path, {"thermal": {"dtype": "image"}})) == ["image"]
    assert "'thermal' is left out, because it has more than 8 bits" in caplog.text
    assert rlpipe.load(tmp_path, cameras=["thermal"])[:]["observation", "images", "thermal"].unique() == 4000 // 256


@pytest.mark.parametrize("kind", ["video", "image"])
@both_layouts
def test_a_listed_camera_without_frames_is_left_out(tmp_path, caplog, version, kind):
    root = edit_info(write_lerobot(tmp_path, version), {"observation.images.gone": {"dtype": kind}})
    assert (cameras(root), shown(root)) == (["image"], ALL)
    assert "'observation.images.gone' is left out, because none of its frames is there" in caplog.text
    with pytest.raises(rlpipe.DataError, match="gone"):
        rlpipe.load(root, cameras=["gone"])


def test_the_audit_finds_a_wrong_rate_and_no_fault_in_depth(tmp_path):
    root = edit_info(write_lerobot(tmp_path, "v2.1"), {"range": {"dtype": "video", "info": {"is_depth_map": True}}})
    found = audit(timed(root, lambda steps: steps / 15)).findings
    (warning,) = [finding.fault.what for finding in found if finding.fault.kind == "reader_warning"]
    assert "a rate of 15 rows per second" in warning


def test_openpis_cameras_keep_their_names(tmp_path):
    png = {"bytes": cv2.imencode(".png", frame(3)[..., ::-1])[1].tobytes()}
    edit_rows(write_lerobot(tmp_path, "v2.1"), lambda _, rows: {"wrist_image": [png] * len(rows)})
    buffer = rlpipe.load(edit_info(tmp_path, {"wrist_image": {"dtype": "image"}}))
    assert numbers(buffer[:]["observation", "images", "wrist_image"]) == [3] * 12
    assert buffer.metadata["columns"]["cameras"] == [CAMERA, "wrist_image"]


def test_deep_frames_that_the_metadata_does_not_mark_are_left_out(tmp_path, caplog):
    tiff = {"bytes": cv2.imencode(".tiff", np.ones((24, 32), np.float32))[1].tobytes()}
    edit_rows(write_lerobot(tmp_path, "v2.1", [1]), lambda *_: {"z": [tiff]})
    (folder := tmp_path / "videos/chunk-000/ir").mkdir()
    with av.open(folder / "episode_000000.mp4", "w") as container:
        stream = container.add_stream("png", 30, width=32, height=24, pix_fmt="gray16be")
        picture = av.VideoFrame.from_ndarray(np.full((24, 32), 900, np.uint16), format="gray16le")
        container.mux([*stream.encode(picture), *stream.encode()])
    assert cameras(edit_info(tmp_path, {"z": {"dtype": "image"}, "ir": {"dtype": "video"}})) == ["image"]
    assert "'z' is left out, because its frames are TIFF" in caplog.text
    assert "'ir' is left out, because it has more than 8 bits" in caplog.text


def test_empty_videos_and_videos_that_are_not_listed_are_named(tmp_path, caplog):
    for name in ("empty", "side"):
        (folder := tmp_path / "videos/chunk-000" / name).mkdir(parents=True)
        (folder / "episode_000000.mp4").touch()
    assert cameras(edit_info(write_lerobot(tmp_path, "v2.1", [2]), {"empty": {"dtype": "video"}})) == ["image"]
    assert "'empty' is left out, because none of its frames is there" in caplog.text
    assert "'side' is left out, because meta/info.json does not list it" in caplog.text
