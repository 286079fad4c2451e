import json

import pytest

import rlpipe
from helpers import column, where
from recordings import numbers, write_lerobot, write_video

IMAGE = ("observation", "images", "image")
every_version = pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])


@every_version
@pytest.mark.parametrize("video", [True, False], ids=["video", "png"])
def test_rows_frames_and_tasks(tmp_path, version, video):
    buffer = rlpipe.load(write_lerobot(tmp_path, version, video=video))
    rows = buffer[:]
    assert (where(rows, "timeout"), where(rows, "terminal")) == ([4, 7, 11], [])
    assert rows["observation", "state"][:, 0].tolist() == numbers(rows[IMAGE]) == list(range(12))
    assert column(rows, "next", "reward") == list(range(1, 13))
    assert rows[IMAGE][0, :, -1, 0].tolist() == pytest.approx([220, 30, 10], abs=6)
    texts = [buffer.metadata["tasks"][index] for index in column(rows, "info", "task_index")]
    assert texts == ["Öffne die Tür"] * 5 + ["Close it"] * 3 + ["Öffne die Tür"] * 4
    assert buffer.metadata["fps"] == 30


def test_every_row_gets_its_own_frame_of_a_joined_video(tmp_path):
    rows = rlpipe.load(write_lerobot(tmp_path, "v3.0", [23] * 50, per_file=50))[:]
    assert numbers(rows[IMAGE]) == [row % 256 for row in range(23 * 50)]


@pytest.mark.parametrize(("version", "kept"), [("v2.1", list(range(5, 12))), ("v3.0", list(range(8, 12)))])
@pytest.mark.parametrize("pattern", ["*.mp4", "data/*/*.parquet"])
@pytest.mark.parametrize("pointer", [False, True], ids=["absent", "lfs"])
def test_a_partial_download_loads_the_whole_episodes(tmp_path, caplog, version, kept, pattern, pointer):
    gone = min(write_lerobot(tmp_path, version).rglob(pattern))
    gone.write_text("version https://git-lfs.github.com/spec/v1\n") if pointer else gone.unlink()
    rows = rlpipe.load(tmp_path)[:]
    assert rows["observation", "state"][:, 0].tolist() == numbers(rows[IMAGE]) == kept
    assert rows["episode"][0] == 0
    assert "Missing episodes: 0" in caplog.text
    assert str(gone.relative_to(tmp_path)) in caplog.text


def test_an_unused_cameras_videos_may_be_absent(tmp_path):
    for video in write_lerobot(tmp_path, "v2.1").rglob("*.mp4"):
        video.unlink()
    assert len(rlpipe.load(tmp_path, cameras=[])) == 12
    with pytest.raises(rlpipe.DataError, match="no episode is whole"):
        rlpipe.load(tmp_path)


@every_version
def test_wrong_lengths_in_the_metadata_name_the_episode(tmp_path, version):
    with pytest.raises(rlpipe.DataError, match="episode 1 has 50 rows, but the metadata says 0"):
        rlpipe.load(write_lerobot(tmp_path, version, [50] * 3, listed_lengths=[50, 0, 50]))


def test_a_short_or_cut_video_is_named(tmp_path):
    video = min(write_lerobot(tmp_path, "v2.1").rglob("*.mp4"))
    write_video(video, range(3), 30)
    with pytest.raises(rlpipe.DataError, match=r"episode_000000\.mp4: no frame at 0\.100 s"):
        rlpipe.load(tmp_path)
    video.write_bytes(video.read_bytes()[:300])
    with pytest.raises(rlpipe.DataError, match=r"episode_000000\.mp4.*cut short"):
        rlpipe.load(tmp_path)


def test_metadata_as_a_windows_editor_saves_it(tmp_path):
    for file in write_lerobot(tmp_path, "v2.1").glob("meta/*"):
        file.write_text(file.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert len(rlpipe.load(tmp_path)) == 12


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codebase_version": "v4.0"}, "v4.0 is not supported"),
        ({"data_path": "../rows.parquet"}, "leads outside"),
        ({"fps": "n/a"}, "'fps' must be a positive number, not 'n/a'"),
        ({"features": {"observation.image": {"dtype": "Video"}}}, "unknown dtype 'Video'"),
        ({"features": {"action": {}}}, r"info\.json: .*it lacks 'dtype'"),
    ],
)
def test_bad_metadata_is_named(tmp_path, changes, message):
    info = write_lerobot(tmp_path, "v2.1") / "meta/info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | changes))
    with pytest.raises(rlpipe.DataError, match=message):
        rlpipe.load(tmp_path)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "rows", "episodes", "total_reward", "cameras"),
    [
        ("v1_video/aloha_sim_transfer_cube_scripted", 400, 1, None, 1),
        ("v1_video/pusht", 161, 1, 22.74, 1),
        ("v1_video/xarm_lift_medium", 25, 1, 9.70, 1),
        ("v1_png/xarm_lift_medium", 25, 1, 9.70, 1),
        ("v2.0_gr00t", 2096, 5, 5.0, 1),
        ("v2.1_g1", 736, 2, None, 1),
        ("v3.0_rebot", 871, 1, None, 0),
    ],
)
def test_real_sets_have_their_published_counts(real, name, rows, episodes, total_reward, cameras):
    table = rlpipe.load(real(f"lerobot/{name}"), image_size=48)[:]
    assert (len(table), len(where(table, "timeout"))) == (rows, episodes)
    assert len(table["observation"].get("images", {}).keys()) == cameras
    reward = table.get(("next", "reward"), None)
    assert (None if reward is None else round(float(reward.sum()), 2)) == total_reward


def test_a_real_episodes_video_matches_its_pngs_frame_by_frame(real):
    video, png = (rlpipe.load(real(f"lerobot/v1_{kind}/xarm_lift_medium"))[:][IMAGE] for kind in ("video", "png"))
    distances = (video[:, None].float() - png[None]).abs().mean((2, 3, 4))
    assert distances.argmin(1).tolist() == list(range(25))
    assert distances.diagonal().max() < 5
