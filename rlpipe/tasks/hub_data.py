"""Find a data set by its hub id, in the folders that rlpipe shares with LeRobot, and fetch what is missing."""

import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path

from rlpipe import hub
from rlpipe.errors import DataError
from rlpipe.formats.io.errors import listing
from rlpipe.formats.lerobot.versions import Catalogue, camera_name, is_present, read_catalogue

log = logging.getLogger(__name__)

# LeRobot asks for the tag of its layout's version, so its cache does not know `main`.
_DEFAULT_REVISIONS = ("main", "v3.0", "v2.1", "v2.0")
_NO_ROWS = ("meta", "meta_data", "README.md")

Cameras = Sequence[str] | None


def locate_on_hub(hub_id: str, cameras: Cameras = None, pinned: str | None = None) -> Path:
    """Return the folder of `owner/name` or `owner/name@revision`, with the videos of `cameras`.

    `pinned` is what an earlier run has read: a commit, or `hub.LOCAL`.
    """
    name, revision = hub.split_revision(hub_id)
    revision = revision if pinned in (None, hub.LOCAL) else pinned
    wanted = f"{name}@{revision}" if revision else name
    copies = [] if revision else [home / name for home in _lerobot_homes()]
    copies = [copy for copy in copies if _lists_its_files(copy) and _has_rows(copy)]
    for copy in copies:
        if pinned == hub.LOCAL or not _missing(copy, cameras):
            return copy
    if revision and re.fullmatch(hub.COMMIT, revision):  # it cannot change, so there is nothing to ask the hub
        for snapshot in _snapshots(name, revision):
            if _lists_its_files(snapshot) and not _missing(snapshot, cameras):
                return snapshot

    try:
        files = hub.list_files(wanted)
    except hub.Unavailable as error:
        if not (found := [*copies, *_snapshots(name, revision)]):
            raise
        folder = min(found, key=lambda each: len(_missing(each, cameras)))
        level = logging.WARNING if hub.is_allowed() else logging.INFO
        log.log(level, "Reading the copy of %s in %s, because %s", wanted, folder, error.cause)
        return folder
    for copy in copies:
        if not (lacking := _lacking_of(files, copy, cameras)):
            return copy  # the hub lacks the same files, such as the videos of a camera that was never uploaded
        message = "%s lacks %s, so the hub's %s is read. To read that folder, give its path"
        log.warning(message, copy, listing(lacking, 3), name)
    folder = _download(wanted, cameras, _cache_for(name, is_lerobot="meta/info.json" in files))
    log.info("Reading %s@%s", name, folder.name)
    return folder


def _download(hub_id: str, cameras: Cameras, cache: Path) -> Path:
    if cameras is None:
        return hub.fetch(hub_id, "dataset", cache_dir=cache)
    # Only the metadata tells whose camera a video is.
    folder = hub.fetch(hub_id, "dataset", cache_dir=cache, ignore_patterns=["*.mp4"])
    if (patterns := _video_patterns(folder, cameras)) == []:
        return folder
    return hub.fetch(hub_id, "dataset", patterns, cache_dir=cache, revision=folder.name)


def _cache_for(name: str, *, is_lerobot: bool) -> Path:
    """Choose the cache that has most of the data set. A new one goes where its own tool would look for it."""

    def size(cache: Path) -> int:
        files = cache.glob(f"datasets--{name.replace('/', '--')}/snapshots/**/*")
        return sum(file.stat().st_size for file in files if file.is_file())

    uses_lerobot = any(_lerobot_homes()[0].glob("*"))
    return max(_caches()[:: -1 if is_lerobot and uses_lerobot else 1], key=size)


def _snapshots(name: str, revision: str | None) -> Iterator[Path]:
    for each in [revision] if revision else _DEFAULT_REVISIONS:
        for cache in _caches():
            if (snapshot := hub.cached(f"{name}@{each}", cache)) and _has_rows(snapshot):
                yield snapshot


def _caches() -> list[Path]:
    return [hub.default_cache(), _lerobot_homes()[0] / "hub"]


def _lerobot_homes() -> list[Path]:
    """Return LeRobot's home, and then the place that it has when no variable is set."""
    if given := os.environ.get("HF_LEROBOT_HOME"):
        return [Path(given).expanduser()]
    # As in huggingface_hub, which need not be imported to read a folder.
    hf_home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    homes = (os.path.expandvars(hf_home), "~/.cache/huggingface")
    return list(dict.fromkeys(Path(home, "lerobot").expanduser() for home in homes))


def _lists_its_files(folder: Path) -> bool:
    """Tell whether a folder is in LeRobot's layout from v2 on, the only one whose completeness shows."""
    return (folder / "meta/info.json").is_file()


def _has_rows(folder: Path) -> bool:
    entries = (entry for entry in folder.glob("[!.]*") if entry.name not in _NO_ROWS)
    return any(file.is_file() for entry in entries for file in chain([entry], entry.rglob("*")))


def _missing(folder: Path, cameras: Cameras) -> list[str]:
    """Return what a copy lacks of the files that its metadata lists."""
    if not _lists_its_files(folder):
        return []
    try:
        catalogue = read_catalogue(folder)
        features = _features(catalogue, cameras)
        files: dict[Path, None] = {}
        for episode in catalogue.episodes:
            videos = [span.file for feature, span in episode.videos.items() if feature in features]
            files |= dict.fromkeys([*episode.tables, *videos])
        missing = [file.relative_to(folder).as_posix() for file in files if not is_present(file)]
    except DataError:  # the reader reports a damaged list, or skips the damage
        return [] if any(folder.glob("meta/episodes*")) else ["the list of its episodes"]
    unlisted = range(len(catalogue.episodes), int(catalogue.info.get("total_episodes", 0)))
    return missing + ["part of the list of its episodes"] * bool(unlisted)


def _lacking_of(files: list[str], folder: Path, cameras: Cameras) -> list[str]:
    """Return those of the hub's `files` that reading needs, and a copy lacks."""
    videos = _video_patterns(folder, cameras)
    needed = ["*.parquet", "meta/episodes*", *(["*.mp4"] if videos is None else videos)]
    return [file for file in files if any(fnmatchcase(file, each) for each in needed) and not is_present(folder / file)]


def _video_patterns(folder: Path, cameras: Cameras) -> list[str] | None:
    """Return patterns that match the videos of `cameras`, or None if the layout does not tell."""
    try:
        catalogue = read_catalogue(folder)
    except DataError:
        return None
    template = catalogue.info.get("video_path") or "videos/{video_key}_episode_{index}.mp4"  # as in v1
    pattern = re.sub(r"\{(?!video_key\})[^}]*\}", "*", template)
    videos = [name for name in _features(catalogue, cameras) if _is_video(catalogue, name)]
    return [pattern.replace("{video_key}", glob.escape(name)) for name in videos]


def _features(catalogue: Catalogue, cameras: Cameras) -> list[str]:
    return [feature for feature in catalogue.cameras if cameras is None or camera_name(feature) in cameras]


def _is_video(catalogue: Catalogue, feature: str) -> bool:
    return bool(catalogue.info.get("video")) or any(feature in episode.videos for episode in catalogue.episodes)
