"""Find where each version of LeRobot's layout keeps an episode's rows and videos."""

import math
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from safetensors.numpy import load_file

from rlpipe.errors import DataError
from rlpipe.formats.io.arrow import read_table, schema_of
from rlpipe.formats.io.errors import reading
from rlpipe.formats.io.limits import require_episodes
from rlpipe.formats.io.paths import beneath, require_inside
from rlpipe.formats.io.text import parse_metadata, read_text
from rlpipe.formats.reader import ReadOptions

_DTYPES = r"video|image|depth\w*|string|bool|(float|u?int)\d*"
# Python's own templates could also reach into attributes, and pad a number to any width.
_TEMPLATE = re.compile(r"(?:[^{}]|\{\w+(?::0?\d?\d?[ds]?)?\}){1,255}")


class Span(NamedTuple):
    """The seconds of a video that show an episode."""

    file: Path
    start: float = 0.0
    end: float = math.inf


@dataclass(frozen=True)
class Episode:
    """An episode as the metadata describes it. Its files may be absent."""

    index: int
    length: int
    tables: tuple[Path, ...]
    videos: dict[str, Span] = field(default_factory=dict)
    """By feature."""


@dataclass(frozen=True)
class Catalogue:
    info: dict[str, Any]
    cameras: list[str]
    """The features that hold frames."""
    episodes: list[Episode]
    tasks: dict[int, str]
    lacks_shards: bool = False
    """Some of the tables that all episodes share are absent."""

    @property
    def version(self) -> str:
        """The major version: `v1`, `v2` or `v3`."""
        return str(self.info["codebase_version"])[:2]


def camera_name(feature: str) -> str:
    return feature.removeprefix("observation.").removeprefix("images.")


def read_catalogue(root: Path, options: ReadOptions | None = None) -> Catalogue:
    """Read the metadata alone. `options` say whether to skip damaged parts of it."""
    if not (root / "meta/info.json").is_file():
        return _version_1(root)
    with reading(file := root / "meta/info.json"):
        info = parse_metadata(read_text(file), file)
        require_episodes(file, int(info.get("total_episodes", 0)))
        version = str(info["codebase_version"])
        kinds = {
            name: feature["dtype"]
            for name, feature in info["features"].items()
            if feature["dtype"] in ("video", "image")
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
        read = _version_2 if version.startswith("v2.") else _version_3
        episodes, tasks = read(root, info, videos, options or ReadOptions())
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


def _version_2(
    root: Path, info: dict[str, Any], videos: list[str], options: ReadOptions
) -> tuple[list[Episode], dict[int, str]]:
    episodes = []
    for index, length in _json_lines(root / "meta/episodes.jsonl", options, episode_index=int, length=int):
        place = {"episode_index": index, "episode_chunk": index // int(info["chunks_size"])}
        spans = {name: Span(beneath(root, info["video_path"].format(video_key=name, **place))) for name in videos}
        episodes.append(Episode(index, length, (beneath(root, info["data_path"].format(**place)),), spans))
    tasks = root / "meta/tasks.jsonl"
    return episodes, dict(_json_lines(tasks, options, task_index=int, task=str) if tasks.exists() else ())


def _version_3(
    root: Path, info: dict[str, Any], videos: list[str], options: ReadOptions
) -> tuple[list[Episode], dict[int, str]]:
    def path(template: str, row: dict[str, Any], prefix: str, **more: str) -> Path:
        place = {name: int(row[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}
        return beneath(root, info[template].format(**place, **more))

    def spans(row: dict[str, Any]) -> Iterator[tuple[str, Span]]:
        for name in videos:
            if row.get(f"videos/{name}/file_index") is not None:  # a recorder that crashed has not encoded it
                file = path("video_path", row, f"videos/{name}", video_key=name)
                end = row.get(f"videos/{name}/to_timestamp")
                yield name, Span(file, float(row[f"videos/{name}/from_timestamp"]), math.inf if end is None else end)

    episodes, tasks = [], {}
    for file in filter(is_present, sorted(root.glob("meta/episodes/[!.]*/[!.]*.parquet"))):
        rows = []
        with _may_be_unfinished(options):
            statistics = tuple(name for name in schema_of(file).names if name.startswith("stats/"))
            rows = read_table(file, without=statistics).to_pylist()
        episodes += [
            Episode(int(row["episode_index"]), int(row["length"]), (path("data_path", row, "data"),), dict(spans(row)))
            for row in rows
        ]
    if is_present(file := root / "meta/tasks.parquet"):
        with _may_be_unfinished(options):
            listed = read_table(file).to_pydict()
            texts = listed["task"] if "task" in listed else listed["__index_level_0__"]  # pandas' unnamed index
            tasks = dict(zip(listed["task_index"], texts, strict=True))
    return episodes, tasks


def _json_lines(path: Path, options: ReadOptions, **kinds: type) -> Iterator[Any]:
    """Yield from each line the values of the keys in `kinds`, converted to those types."""
    for number, line in enumerate(read_text(path).removeprefix(BOM_UTF8).splitlines(), start=1):
        if line.strip():
            with _may_be_unfinished(options), reading(source := f"{path}, line {number}"):
                record = parse_metadata(line, source)
                yield [kind(record[name]) for name, kind in kinds.items()]


@contextmanager
def _may_be_unfinished(options: ReadOptions) -> Iterator[None]:
    """Skip a damaged part of the metadata if the user allows it, and otherwise say how to."""
    try:
        with options.guard():
            yield
    except DataError as error:
        if "cut short" not in str(error):
            raise
        how = "skip_damaged=True (data.skip_damaged in training, --skip-damaged elsewhere)"
        raise DataError(f"{error}. If the recorder crashed, {how} reads the episodes that are whole") from error
