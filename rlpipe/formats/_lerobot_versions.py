"""Where each version of LeRobot's layout keeps an episode's rows and videos."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from safetensors import SafetensorError
from safetensors.numpy import load_file

from rlpipe.errors import DataError
from rlpipe.formats._arrow import DAMAGE
from rlpipe.formats._shared import reading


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
    with reading(root / "meta/info.json", *DAMAGE):
        info = json.loads((root / "meta/info.json").read_bytes())
        version = str(info["codebase_version"])
        kinds = {
            name: feature["dtype"]
            for name, feature in info["features"].items()
            if feature["dtype"] in ("video", "image") and "depth" not in name.lower()
        }
    if not version.startswith(("v2.", "v3.")):
        raise DataError(f"{root}: LeRobot's {version} is not supported. These are: v1, v2.0, v2.1 and v3.0")
    videos = [name for name, kind in kinds.items() if kind == "video"]
    with reading(root / "meta", *DAMAGE):
        episodes, tasks = (_version_2 if version.startswith("v2.") else _version_3)(root, info, videos)
    return Catalogue(info, list(kinds), sorted(episodes, key=lambda episode: episode.index), tasks)


def read_table(path: Path, *, only: str | None = None, without: tuple[str, ...] = ()) -> pa.Table:
    with reading(path, *DAMAGE):
        names = schema_of(path).names
        columns = [name for name in names if name not in without and only in (None, name)]
        if path.suffix == ".arrow":
            return pa.ipc.open_stream(pa.memory_map(str(path))).read_all().select(columns)
        return pq.ParquetFile(path).read(columns).select(columns)


def schema_of(path: Path) -> pa.Schema:
    with reading(path, *DAMAGE):
        return pa.ipc.open_stream(pa.memory_map(str(path))).schema if path.suffix == ".arrow" else pq.read_schema(path)


def is_present(path: Path) -> bool:
    """A clone made without Git LFS has small pointers in place of the files."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return not file.read(32).startswith(b"version https://git-lfs")


def inside(root: Path, relative: str) -> Path:
    if PurePosixPath(relative).is_absolute() or ".." in PurePosixPath(relative).parts:
        raise DataError(f"{root}: the path {relative!r} leads outside the data set")
    return root / relative


def _version_1(root: Path) -> Catalogue:
    with reading(root / "meta_data", SafetensorError, *DAMAGE):
        info = {"codebase_version": "v1", **json.loads((root / "meta_data/info.json").read_bytes())}
        bounds = load_file(root / "meta_data/episode_data_index.safetensors")
        lengths = (bounds["to"] - bounds["from"]).tolist()
    found = sorted(root.glob("train/data-*.arrow")) or sorted(root.glob("data/train-*.parquet"))
    if not (tables := tuple(filter(is_present, found))):
        raise DataError(f"{root}: its rows are missing: there is no train/data-*.arrow")
    cameras = [column.name for column in schema_of(tables[0]) if pa.types.is_struct(column.type)]
    lacks_shards = f"-of-{len(tables):05d}" not in tables[0].name
    return Catalogue(info, cameras, [Episode(*pair, tables) for pair in enumerate(lengths)], {}, lacks_shards)


def _version_2(root: Path, info: dict[str, Any], videos: list[str]) -> tuple[list[Episode], dict[int, str]]:
    episodes = []
    for line in _json_lines(root / "meta/episodes.jsonl"):
        index = int(line["episode_index"])
        place = {"episode_index": index, "episode_chunk": index // info["chunks_size"]}
        files = {name: (inside(root, info["video_path"].format(video_key=name, **place)), 0.0) for name in videos}
        episodes.append(Episode(index, line["length"], (inside(root, info["data_path"].format(**place)),), files))
    tasks = root / "meta/tasks.jsonl"
    return episodes, {line["task_index"]: line["task"] for line in (_json_lines(tasks) if tasks.exists() else ())}


def _version_3(root: Path, info: dict[str, Any], videos: list[str]) -> tuple[list[Episode], dict[int, str]]:
    def path(template: str, row: dict[str, Any], prefix: str, **more: str) -> Path:
        place = {name: int(row[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}
        return inside(root, info[template].format(**place, **more))

    episodes = []
    for file in filter(is_present, sorted(root.glob("meta/episodes/*/[!.]*.parquet"))):
        statistics = tuple(name for name in schema_of(file).names if name.startswith("stats/"))
        for row in read_table(file, without=statistics).to_pylist():
            files = {
                name: (path("video_path", row, f"videos/{name}", video_key=name), row[f"videos/{name}/from_timestamp"])
                for name in videos
            }
            episodes.append(Episode(row["episode_index"], row["length"], (path("data_path", row, "data"),), files))
    if not is_present(root / "meta/tasks.parquet"):
        return episodes, {}
    tasks = read_table(root / "meta/tasks.parquet").to_pydict()
    texts = tasks["task"] if "task" in tasks else tasks["__index_level_0__"]  # pandas' name for an unnamed index
    return episodes, dict(zip(tasks["task_index"], texts, strict=True))


def _json_lines(path: Path) -> Iterator[Any]:
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        if line.strip():
            with reading(f"{path}, line {number}", ValueError):
                yield json.loads(line)
