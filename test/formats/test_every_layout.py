"""The same episodes give the same rows, whatever the format and however ordinarily it was saved."""

import json
import os
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from formats.layouts import AFTER, LAYOUTS, NOW, Layout, flat, pusht, random_episodes, xarm

import rlpipe
from helpers import column
from recordings import numbers
from rlpipe.data.sources import LoadOptions, Source

every_layout = pytest.mark.parametrize("name", LAYOUTS)
STRAYS = (".DS_Store", "README", "README.md", "Thumbs.db", "desktop.ini", "notes.txt")


def some(seed=0, **types):
    return random_episodes(np.random.default_rng(seed), [3, 1, 5], **types)


def assert_rows(layout, source, episodes):
    rows, lengths = rlpipe.load(source, **layout.options)[:], list(map(len, episodes))
    last = flat(episodes, "dones").reshape(-1) != 0
    terminal = (flat(episodes, "terminals").reshape(-1) != 0) & ("terminals" in layout.holds)
    known = ~last | ("final_observations" in layout.holds)
    now, after = (
        each["state"] if hasattr(each, "keys") else each for each in (rows["observation"], rows["next", "observation"])
    )
    assert now.tolist() == flat(episodes, "seen", NOW).tolist()
    assert after[known].tolist() == flat(episodes, "seen", AFTER)[known].tolist()
    assert rows["action"].tolist() == flat(episodes, "actions").tolist()
    assert column(rows, "episode") == np.repeat(range(len(lengths)), lengths).tolist()
    assert column(rows, "next", "terminal") == terminal.tolist()
    assert column(rows, "next", "timeout") == (last & ~terminal).tolist()
    assert column(rows, "next", "known") == known.tolist()
    if "rewards" in layout.holds:
        assert column(rows, "next", "reward") == flat(episodes, "rewards").reshape(-1).tolist()
    if "frames" in layout.holds:
        shown = np.array([episode.first + step for episode in episodes for step in range(len(episode))])
        assert numbers(rows["observation", "images", "image"]) == shown.tolist()
        assert numbers(rows["next", "observation", "images", "image"][known]) == (shown + 1)[known].tolist()


@pytest.mark.heavy
@every_layout
def test_random_episodes_load_and_stream_to_their_rows(tmp_path, name):
    for seed in range(2):
        rng = np.random.default_rng([seed, *name.encode()])
        episodes = random_episodes(rng, [*rng.integers(1, 8, rng.integers(12)).tolist(), 2])
        assert_rows(LAYOUTS[name], source := LAYOUTS[name](tmp_path / str(seed), episodes), episodes)
        streamed = [length for piece in Source(source, LoadOptions()).stream() for length in piece.lengths()]
        assert streamed == list(map(len, episodes))


@pytest.mark.heavy
@every_layout
@pytest.mark.parametrize(
    ("numbers", "flags", "trailing"),
    [("f2", "u1", False), ("f8", "i8", True), (">f4", ">f8", True)],
)
def test_other_types_and_trailing_axes(tmp_path, name, numbers, flags, trailing):
    episodes = some(numbers=numbers, flags=flags, trailing=trailing)
    assert_rows(LAYOUTS[name], LAYOUTS[name](tmp_path, episodes), episodes)


@pytest.mark.parametrize(
    "write",
    [
        *(lambda *given, codec=codec: pusht(*given, codec) for codec in ("zstd", "zlib", "gzip", "lz4", "bz2", "lzma")),
        *(lambda *given, protocol=protocol: xarm(*given, protocol) for protocol in (2, 3, 5)),
    ],
)
def test_other_codecs_and_protocols(tmp_path, write):
    source = write(tmp_path, some())
    assert_rows(Layout(write, LAYOUTS["xarm" if (source / "buffer.pkl").exists() else "pusht"].holds), source, some())


@every_layout
def test_stray_files_odd_names_and_windows_text_in_a_read_only_folder(tmp_path, monkeypatch, name):
    source = LAYOUTS[name](made := tmp_path / "made", some())
    for path in [made, *made.rglob("*")]:
        if path.is_dir():
            for stray in STRAYS:
                (path / stray).write_bytes(b"\0\0\0\1Bud1")
            continue
        if path.suffix in (".json", ".jsonl") or path.name == ".zarray":
            path.write_text("\n" + path.read_text().replace("\n", "\n \n"), encoding="utf-8-sig", newline="\r\n")
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7")
        for backup in ("{}~", "{}.bak", ".{}.swp", "#{}#", ".ipynb_checkpoints/{}"):
            (copy := path.parent / backup.format(path.name)).parent.mkdir(exist_ok=True)
            shutil.copy(path, copy)
    odd = made.rename(tmp_path / "data:día 1 [a-z]*?{0}%20#é")
    for path in [odd, *odd.rglob("*")]:
        path.chmod(0o555 if path.is_dir() else 0o444)

    def snapshot():
        return {path: path.stat().st_mtime_ns for path in [odd, *odd.rglob("*")]}

    before = snapshot()
    monkeypatch.chdir(tmp_path)
    assert_rows(LAYOUTS[name], Path(odd.name) / source.relative_to(made), some())
    assert snapshot() == before  # the superuser could write in spite of the modes


@every_layout
def test_no_link_leads_outside_but_the_source_may_be_one(tmp_path, name):
    source = LAYOUTS[name](tmp_path / "set", some())
    (link := tmp_path / "link").symlink_to(source)
    assert_rows(LAYOUTS[name], link, some())
    unread = ".zgroup"
    for path in [each for each in source.rglob("*") if each.name != unread] if source.is_dir() else ():
        path.symlink_to(moved := path.rename(tmp_path / "elsewhere"))
        with pytest.raises(rlpipe.DataError, match=r"leads outside the data set, to .*elsewhere.*--follow-links"):
            rlpipe.load(link)
        path.unlink()
        moved.rename(path)


@pytest.mark.heavy
@every_layout
@pytest.mark.parametrize("linked", ["files", pytest.param("folders", marks=pytest.mark.slow)])
def test_a_set_of_links_loads_with_follow_links(tmp_path, name, linked):
    """As in DVC's cache, what the links lead to has no suffix."""
    source = LAYOUTS[name](made := tmp_path / "set", some())
    (tmp_path / "cache").mkdir()
    paths = [path for path in made.rglob("*") if path.is_file()] if linked == "files" else list(made.iterdir())
    for number, path in enumerate(paths):
        path.symlink_to(path.rename(tmp_path / f"cache/{number}"))
    assert_rows(replace(LAYOUTS[name], options=LAYOUTS[name].options | {"follow_links": True}), source, some())


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "store"),
    [
        *((name, "datasets--me--set/blobs") for name in LAYOUTS),
        ("lerobot-v2.1", "blobs/ab"),
        ("minari-hdf5", "datasets--me--set/snapshots/0a1b/.kept"),
    ],
)
def test_links_of_the_hubs_cache_and_within_a_set_are_followed(tmp_path, name, store):
    source = LAYOUTS[name](snapshot := tmp_path / "datasets--me--set/snapshots/0a1b", some())
    files = [path for path in snapshot.rglob("*") if path.is_file()]
    (tmp_path / store).mkdir(parents=True)
    for number, path in enumerate(files):
        path.symlink_to(os.path.relpath(path.rename(tmp_path / store / str(number)), path.parent))
    assert_rows(LAYOUTS[name], source, some())


def test_a_snapshot_may_link_to_nothing_else_in_the_cache(tmp_path):
    source = LAYOUTS["xarm"](tmp_path / "datasets--me--set/snapshots/0a1b", some())
    (source / "buffer.pkl").symlink_to((source / "buffer.pkl").rename(tmp_path / "token"))
    with pytest.raises(rlpipe.DataError, match="leads outside"):
        rlpipe.load(source)


def test_a_stray_file_of_another_format_does_not_hide_a_set(tmp_path):
    source = LAYOUTS["lerobot-png"](tmp_path / "set", some())
    (source / "weights.h5").write_bytes(LAYOUTS["d4rl"](tmp_path, some()).read_bytes()[:200])
    assert_rows(LAYOUTS["lerobot-png"], source, some())


def test_an_npz_that_a_file_manager_packed(tmp_path):
    with zipfile.ZipFile(source := LAYOUTS["npz"](tmp_path, some()), "a") as archive:
        archive.writestr("__MACOSX/._actions.npy", b"\0\5\x16\7")
        archive.writestr(".DS_Store", b"")
    assert_rows(LAYOUTS["npz"], source, some())


def test_an_episode_that_is_listed_twice_is_read_once(tmp_path):
    source = LAYOUTS["lerobot-v2.1"](tmp_path, some())
    with (source / "meta/episodes.jsonl").open("a") as file:
        file.write(json.dumps({"episode_index": 2, "length": 5}))
    assert_rows(LAYOUTS["lerobot-v2.1"], source, some())
