"""Find where each version of LeRobot's layout keeps an episode's rows and videos."""

import math
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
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

SKIP_DAMAGED = "skip_damaged=True (data.skip_damaged in training, --skip-damaged elsewhere)"
_USUAL_CHUNK = 1000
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
    task: str | None = None
    """The first of its instructions."""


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
        return _layout(self.info)


def _layout(info: dict[str, Any]) -> str:
    """The paths tell v2 from v3, since people change the stated version to get past LeRobot's check of it."""
    stated = "v" + str(info["codebase_version"]).removeprefix("v").partition(".")[0]
    paths = str(info.get("data_path"))
    if stated not in ("v2", "v3"):
        return stated
    return "v3" if "{file_index" in paths else "v2" if "{episode_index" in paths else stated


def video_folders(root: Path) -> set[str]:
    """Return the features that have a folder of videos in LeRobot's usual places."""
    folders = [folder for pattern in ("videos/[!.]*", "videos/chunk-*/[!.]*") for folder in root.glob(pattern)]
    return {each.name for each in folders if not each.name.startswith("chunk-") and any(each.rglob("[!.]*.mp4"))}


def camera_name(feature: str) -> str:
    return feature.removeprefix("observation.").removeprefix("images.")


def read_catalogue(root: Path, options: ReadOptions | None = None) -> Catalogue:
    """Read the metadata alone. `options` say whether to skip damaged parts of it."""
    if not (root / "meta/info.json").is_file():
        return _version_1(root)
    with reading(file := root / "meta/info.json"):
        info = parse_metadata(read_text(file), file)
        info["total_episodes"] = int(info.get("total_episodes") or 0)
        require_episodes(file, info["total_episodes"])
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
    if (layout := _layout(info)) not in ("v2", "v3"):
        raise DataError(f"{root}: LeRobot's {version} is not supported. These are: v1, v2.0, v2.1 and v3.0")
    filmed = video_folders(root) if info.get("video_path") and "image" in kinds.values() else ()
    videos = [name for name, kind in kinds.items() if kind == "video" or name in filmed]
    with reading(root / "meta"):
        for name in ("data_path", "video_path")[: 1 + bool(videos)]:
            if not _TEMPLATE.fullmatch(info[name]):
                raise DataError(f"{file}: {name!r} is past the limit of 255 characters and fields such as {{name:06d}}")
        read = _version_2 if layout == "v2" else _version_3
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
    def episode(line: dict[str, Any]) -> Episode:
        listed = episode_of_version_2(root, info, videos, int(line["episode_index"]), int(line["length"]))
        return replace(listed, task=_first_task(line))

    return list(_json_lines(root / "meta/episodes.jsonl", options, episode)), _tasks_in_lines(root, options)


def episode_of_version_2(root: Path, info: dict[str, Any], videos: Iterable[str], index: int, length: int) -> Episode:
    place = {"episode_index": index, "episode_chunk": index // int(info.get("chunks_size") or _USUAL_CHUNK)}
    spans = {name: Span(beneath(root, info["video_path"].format(video_key=name, **place))) for name in videos}
    return Episode(index, length, (beneath(root, info["data_path"].format(**place)),), spans)


def _first_task(listed: dict[str, Any]) -> str | None:
    task = tasks[0] if isinstance(tasks := listed.get("tasks"), list) and tasks else tasks
    return task if isinstance(task, str) else None


def _tasks_in_lines(root: Path, options: ReadOptions) -> dict[int, str]:
    return dict(
        _json_lines(root / "meta/tasks.jsonl", options, lambda line: (int(line["task_index"]), str(line["task"])))
    )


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
        for row in rows:
            index, table = int(row["episode_index"]), path("data_path", row, "data")
            episodes.append(Episode(index, int(row["length"]), (table,), dict(spans(row)), _first_task(row)))
    if is_present(file := root / "meta/tasks.parquet"):
        with _may_be_unfinished(options):
            listed = read_table(file).to_pydict()
            texts = listed["task"] if "task" in listed else listed["__index_level_0__"]  # pandas' unnamed index
            tasks = dict(zip(listed["task_index"], texts, strict=True))
    return episodes, tasks or _tasks_in_lines(root, options)


def _json_lines(path: Path, options: ReadOptions, convert: Callable[[Any], Any]) -> Iterator[Any]:
    """Yield what `convert` makes of each line, if the file is there."""
    lines = read_text(path).removeprefix(BOM_UTF8).splitlines() if path.exists() else []
    for number, line in enumerate(lines, start=1):
        if line.strip():
            with _may_be_unfinished(options), reading(source := f"{path}, line {number}"):
                yield convert(parse_metadata(line, source))


@contextmanager
def _may_be_unfinished(options: ReadOptions) -> Iterator[None]:
    """Skip a damaged part of the metadata if the user allows it, and otherwise say how to."""
    try:
        with options.guard():
            yield
    except DataError as error:
        if "cut short" not in str(error):
            raise
        raise DataError(
            f"{error}. If the recorder crashed, {SKIP_DAMAGED} reads the episodes that are whole"
        ) from error
