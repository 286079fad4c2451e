import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rlpipe
from lerobot_edits import CAMERA, IMAGE, edit_episodes, edit_info, edit_rows, videos
from recordings import numbers, write_lerobot, write_video

ALL = list(range(12))


def loaded(root, **options):
    rows = rlpipe.load(root, **options)[:]
    assert rows["observation", "state"][:, 0].tolist() == numbers(rows[IMAGE])
    return numbers(rows[IMAGE])


def halve(file, target=None):
    (target or file).write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@pytest.mark.parametrize("stale", [["data"], [f"videos/{CAMERA}"], ["data", f"videos/{CAMERA}"]])
def test_an_episode_listed_under_the_file_before_is_found(tmp_path, stale):
    root = write_lerobot(tmp_path, "v3.0")
    assert loaded(edit_episodes(root, {f"{prefix}/file_index": [0, 0, 0] for prefix in stale})) == ALL


def test_an_episode_may_go_on_in_the_next_table(tmp_path):
    files = sorted(write_lerobot(tmp_path, "v3.0", video=False).glob("data/*/*"))
    whole = pa.concat_tables(map(pq.read_table, files))
    pq.write_table(whole[:6], files[0]), pq.write_table(whole[6:], files[1])
    assert loaded(tmp_path) == ALL


def test_files_are_found_in_another_chunk(tmp_path):
    assert loaded(edit_info(write_lerobot(tmp_path, "v2.1"), chunks_size=1)) == ALL


def test_a_second_recording_that_crashed(tmp_path, caplog):
    root = write_lerobot(tmp_path, "v3.0", per_file=3)
    for folder in ("data", "meta/episodes"):
        halve(root / folder / "chunk-000/file-000.parquet", root / folder / "chunk-000/file-001.parquet")
    with pytest.raises(rlpipe.DataError, match=r"file-001\.parquet.*If the recorder crashed, skip_damaged=True"):
        rlpipe.load(root)
    assert loaded(root, skip_damaged=True) == ALL
    assert "left out: data/chunk-000/file-001.parquet" in caplog.text


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("pattern", ["*.mp4", "data/*/*.parquet"])
def test_a_last_file_that_was_never_finished(tmp_path, caplog, version, pattern):
    halve(last := max(write_lerobot(tmp_path, version).rglob(pattern)))
    with pytest.raises(rlpipe.DataError, match=last.name):
        rlpipe.load(tmp_path)
    assert loaded(tmp_path, skip_damaged=True) == ALL[:8]
    assert "Missing episodes: 2" in caplog.text


def test_a_last_line_that_was_never_finished(tmp_path, caplog):
    listed = write_lerobot(tmp_path, "v2.1") / "meta/episodes.jsonl"
    listed.write_text(listed.read_text()[:-9])
    assert loaded(tmp_path, skip_damaged=True) == ALL[:8]
    assert "does not list these, so they are left out: data/chunk-001/episode_000002.parquet" in caplog.text


def test_rows_that_were_never_listed_are_named(tmp_path, caplog):
    listed = edit_info(write_lerobot(tmp_path, "v3.0"), total_episodes=1) / "meta/episodes/chunk-000/file-000.parquet"
    pq.write_table(pq.read_table(listed)[:1], listed)
    assert loaded(tmp_path) == ALL[:5]
    assert "left out: episode 1, episode 2" in caplog.text


def test_an_episode_whose_video_was_never_encoded(tmp_path, caplog):
    videos(write_lerobot(tmp_path, "v3.0"))[1].unlink()
    assert loaded(edit_episodes(tmp_path, {f"videos/{CAMERA}/file_index": [0, 0, None]})) == ALL[:8]
    assert "Missing episodes: 2" in caplog.text


@pytest.mark.parametrize(
    ("version", "changes"),
    [
        ("v2.1", {"codebase_version": "v3.0"}),
        ("v3.0", {"codebase_version": "v2.1"}),
        ("v2.1", {"codebase_version": "2.1", "total_episodes": None, "chunks_size": None}),
    ],
)
def test_an_info_file_that_was_edited_by_hand(tmp_path, version, changes):
    assert loaded(edit_info(write_lerobot(tmp_path, version), **changes)) == ALL


@pytest.mark.parametrize("video", [True, False])
def test_frames_are_read_where_they_are_whatever_their_dtype_says(tmp_path, video):
    root = write_lerobot(tmp_path, "v2.1", video=video)
    assert loaded(edit_info(root, {CAMERA: {"dtype": "image" if video else "video"}})) == ALL


def test_renamed_files_keep_their_old_numbers_inside(tmp_path, caplog):
    root = edit_rows(write_lerobot(tmp_path, "v2.1"), lambda _, rows: {"episode_index": [7] * len(rows)})
    assert loaded(root) == ALL
    assert rlpipe.load(root, cameras=[])[:]["info", "episode_index"].unique().tolist() == [0, 1, 2]
    assert "the rows in episode_000000.parquet say episode 7" in caplog.text


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_without_a_list_the_episodes_come_from_the_tables(tmp_path, caplog, version):
    next(file for file in write_lerobot(tmp_path, version).rglob("*.*") if "meta/episodes" in str(file)).unlink()
    assert loaded(tmp_path) == ALL
    assert "lists no episodes, so they are taken from its tables" in caplog.text


@pytest.mark.parametrize("frames", [7, 9])
def test_without_a_list_a_joined_video_must_fit_the_rows_exactly(tmp_path, frames):
    shutil.rmtree(write_lerobot(tmp_path, "v3.0") / "meta/episodes")
    write_video(videos(tmp_path)[0], range(frames), 30)
    with pytest.raises(rlpipe.DataError, match=r"no episode is whole.*give cameras=\[\]"):
        rlpipe.load(tmp_path)


def test_a_hand_picked_subset_of_links(tmp_path, caplog):
    store = write_lerobot(tmp_path / "store", "v2.1")
    for file in (file for file in store.rglob("*.*") if file.is_file() and "000001" not in file.name):
        (link := tmp_path / "chosen" / file.relative_to(store)).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)
    with pytest.raises(rlpipe.DataError, match="follow_links=True"):
        rlpipe.load(tmp_path / "chosen")
    assert loaded(tmp_path / "chosen", follow_links=True) == ALL[:5] + ALL[8:]
    assert "Missing episodes: 1" in caplog.text
