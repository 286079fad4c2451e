"""Find where each version of LeRobot's layout keeps an episode's rows and videos."""

import math
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
from safetensors.numpy import load_file

from rlpipe.errors import DataError
from rlpipe.formats.io.arrow import read_table, schema_of
from rlpipe.formats.io.errors import reading
from rlpipe.formats.io.limits import require_episodes
from rlpipe.formats.io.paths import beneath, require_inside
from rlpipe.formats.io.text import parse_metadata, read_text

_DTYPES = r"video|image|depth\w*|string|bool|(float|u?int)\d*"
# Python's own templates could also reach into attributes, and pad a number to any width.
_TEMPLATE = re.compile(r"(?:[^{}]|\{\w+(?::0?\d?\d?[ds]?)?\}){1,255}")


@dataclass(frozen=True)
class Episode:
    """An episode as the metadata describes it. Its files may be absent."""

    index: int
    length: int
    tables: tuple[Path, ...]
    videos: dict[str, tuple[Path, float]] = field(default_factory=dict)
    """By feature: the file, and the second at which the episode starts in it."""


@dataclass(frozen=True)
class Catalogue:
    info: dict[str, Any]
    cameras: list[str]
    """The features that hold frames."""
    episodes: list[Episode]
    tasks: dict[int, str]
    lacks_shards: bool = False
    """Some of the tables that all episodes share are absent."""


def read_catalogue(root: Path) -> Catalogue:
    if not (root / "meta/info.json").is_file():
        return _version_1(root)
    with reading(file := root / "meta/info.json"):
        info = parse_metadata(read_text(file), file)
        require_episodes(file, int(info.get("total_episodes", 0)))
        version = str(info["codebase_version"])
        kinds = {
            name: feature["dtype"]
            for name, feature in info["features"].items()
            if feature["dtype"] in ("video", "image") and "depth" not in name.lower()
        }
        if not isinstance(fps := info.get("fps") or 1, int | float) or not 0 < fps < math.inf:
            raise DataError(f"{file}: 'fps' must be a positive number, not {fps!r}")
        for name, feature in info["features"].items():
            if name.startswith("observation.image") and not re.fullmatch(_DTYPES, str(feature["dtype"])):
                raise DataError(f"{file}: {name!r} has the unknown dtype {feature['dtype']!r}, not 'video' or 'image'")
    if not version.startswith(("v2.", "v3.")):
        raise DataError(f"{root}: LeRobot's {version} is not supported. These are: v1, v2.0, v2.1 and v3.0")
    videos = [name for name, kind in kinds.items() if kind == "video"]
    with reading(root / "meta"):
        for name in ("data_path", "video_path")[: 1 + bool(videos)]:
            if not _TEMPLATE.fullmatch(info[name]):
                raise DataError(f"{file}: {name!r} is past the limit of 255 characters and fields such as {{name:06d}}")
        episodes, tasks = (_version_2 if version.startswith("v2.") else _version_3)(root, info, videos)
        latest = {episode.index: episode for episode in episodes}  # a resumed recording may list one again
        return Catalogue(info, list(kinds), [latest[index] for index in sorted(latest)], tasks)


def is_present(path: Path) -> bool:
    """Tell whether a file is there. A clone made without Git LFS has small pointers in their place."""
    if not path.is_file():
        return False
    require_inside(path)
    with path.open("rb") as file:
        return not file.read(32).startswith(b"version https://git-lfs")


def _version_1(root: Path) -> Catalogue:
    with reading(file := root / "meta_data/info.json"):
        info = {"codebase_version": "v1", **parse_metadata(read_text(file), file)}
    with reading(file := root / "meta_data/episode_data_index.safetensors"):
        require_inside(file)
        bounds = {name: array.reshape(-1) for name, array in load_file(file).items()}
        require_episodes(file, len(bounds["to"]))
        lengths = (bounds["to"] - bounds["from"]).tolist()
    found = sorted(root.glob("train/data-*.arrow")) or sorted(root.glob("data/train-*.parquet"))
    if not (tables := tuple(file for file in found if is_present(file))):
        raise DataError(f"{root}: its rows are missing: there is no train/data-*.arrow")
    cameras = [column.name for column in schema_of(tables[0]) if pa.types.is_struct(column.type)]
    lacks_shards = f"-of-{len(tables):05d}" not in tables[0].name
    return Catalogue(info, cameras, [Episode(*pair, tables) for pair in enumerate(lengths)], {}, lacks_shards)


def _version_2(root: Path, info: dict[str, Any], videos: list[str]) -> tuple[list[Episode], dict[int, str]]:
    episodes = []
    for index, length in _json_lines(root / "meta/episodes.jsonl", episode_index=int, length=int):
        place = {"episode_index": index, "episode_chunk": index // int(info["chunks_size"])}
        files = {name: (beneath(root, info["video_path"].format(video_key=name, **place)), 0.0) for name in videos}
        episodes.append(Episode(index, length, (beneath(root, info["data_path"].format(**place)),), files))
    tasks = root / "meta/tasks.jsonl"
    return episodes, dict(_json_lines(tasks, task_index=int, task=str) if tasks.exists() else ())


def _version_3(root: Path, info: dict[str, Any], videos: list[str]) -> tuple[list[Episode], dict[int, str]]:
    def path(template: str, row: dict[str, Any], prefix: str, **more: str) -> Path:
        place = {name: int(row[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}
        return beneath(root, info[template].format(**place, **more))

    episodes = []
    for file in sorted(root.glob("meta/episodes/[!.]*/[!.]*.parquet")):
        if not is_present(file):
            continue
        statistics = tuple(name for name in schema_of(file).names if name.startswith("stats/"))
        for row in read_table(file, without=statistics).to_pylist():
            files = {
                name: (path("video_path", row, f"videos/{name}", video_key=name), row[f"videos/{name}/from_timestamp"])
                for name in videos
            }
            episodes.append(
                Episode(int(row["episode_index"]), int(row["length"]), (path("data_path", row, "data"),), files)
            )
    if not is_present(root / "meta/tasks.parquet"):
        return episodes, {}
    tasks = read_table(root / "meta/tasks.parquet").to_pydict()
    texts = tasks["task"] if "task" in tasks else tasks["__index_level_0__"]  # pandas' name for an unnamed index
    return episodes, dict(zip(tasks["task_index"], texts, strict=True))


def _json_lines(path: Path, **kinds: type) -> Iterator[Any]:
    """Yield from each line the values of the keys in `kinds`, converted to those types."""
    for number, line in enumerate(read_text(path).removeprefix(BOM_UTF8).splitlines(), start=1):
        if line.strip():
            with reading(source := f"{path}, line {number}"):
                record = parse_metadata(line, source)
                yield [kind(record[name]) for name, kind in kinds.items()]
