"""Find the shards of a TFDS folder, and choose its split."""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlpipe.errors import DataError
from rlpipe.formats.io import tfrecord
from rlpipe.formats.io.errors import listing, reading
from rlpipe.formats.io.paths import by_number, require_inside
from rlpipe.formats.io.text import parse_metadata, read_text
from rlpipe.formats.reader import ReadOptions

FEATURES, INFO = "features.json", "dataset_info.json"

_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_DEEPEST = 3  # DATA_DIR/NAME/CONFIG/VERSION


@dataclass(frozen=True)
class Shard:
    file: Path
    episodes: int | None = None
    """How many the metadata lists."""

    def records(self, options: ReadOptions) -> Iterator[tfrecord.Record]:
        count = 0
        for record in tfrecord.records(self.file):
            count += 1
            yield record
        if self.episodes not in (None, count):
            options.say(logging.WARNING, f"{self.file} has {count:,} episodes, but {INFO} lists {self.episodes:,}")


def is_shard(path: Path) -> bool:
    return bool(re.search(r"\.tfrecord(-\d+(-of-\d+)?)?$", path.name))


def root_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def folders_in(path: Path) -> list[Path]:
    """Return the nearest folders that TFDS has written: `path` itself, or those beneath it."""
    for depth in range(_DEEPEST + 1):
        if found := [file.parent for file in path.glob("[!.]*/" * depth + FEATURES) if file.with_name(INFO).exists()]:
            return sorted(found, key=by_number)
    return []


def find(path: Path, options: ReadOptions) -> tuple[Path, list[Shard], list[Shard]]:
    """Return the folder, the shards to read, and all shards of their split. Of a folder, that is `train`."""
    folder = _folder(path, options)
    with reading(folder / INFO):
        info = parse_metadata(read_text(folder / INFO), folder / INFO)
        if (kind := info.get("fileFormat", "tfrecord")) != "tfrecord":
            raise DataError(f"{folder} holds {kind} files. Build it with TFDS's file_format='tfrecord'")
        files = sorted(folder.iterdir(), key=by_number)
        splits = {split["name"]: _shards(files, info["name"], split) for split in info["splits"]}
        listed = {split["name"]: len(split.get("shardLengths", ())) for split in info["splits"]}
    if not path.is_dir():
        own = ((shard, split) for split in splits.values() for shard in split if shard.file.name == path.name)
        shard, split = next(own, (Shard(path), [Shard(path)]))
        return folder, [shard], split

    if not (present := [name for name in splits if splits[name]]):
        held = listing([file.name for file in files])
        raise DataError(f"{folder} has no shard of the splits {listing(list(splits))}. It holds {held}")
    chosen = ["train"] if "train" in present else present
    told = f"{folder}: reading the split {' and '.join(chosen)}"
    if others := [name for name in present if name not in chosen]:
        example = folder / re.sub(r"\d+(-of-\d+)?$", "*", splits[others[0]][0].file.name)
        told += f", and not {listing(others)}. For another split, name its shards, as in '{example}'"
    if absent := [name for name in splits if name not in present]:
        told += f". There are no files of {listing(absent)}"
    options.say(logging.WARNING if "train" in absent else logging.INFO, told)
    for name in chosen:
        if len(splits[name]) < listed[name]:
            counts = f"{len(splits[name]):,} of the {listed[name]:,} shards of its split {name}"
            options.say(logging.WARNING, f"{folder} is incomplete: loading {counts}")
    shards = [shard for name in chosen for shard in splits[name]]
    return folder, shards, shards


def _folder(path: Path, options: ReadOptions) -> Path:
    """Return the data set's folder. Of several versions, that is the latest, as in TFDS."""
    if not path.is_dir():
        if missing := [name for name in (FEATURES, INFO) if not path.with_name(name).exists()]:
            raise DataError(f"{path}: a shard of RLDS needs its {' and '.join(missing)} in the same folder")
        return path.parent
    if not (folders := folders_in(path)):
        raise DataError(f"{path} has no {FEATURES} beside a {INFO}")
    if len(folders) > 1:
        names = listing([each.relative_to(path) for each in folders])
        if not all(each.parent == folders[0].parent and re.fullmatch(r"[\d.]+", each.name) for each in folders):
            raise DataError(f"{path} holds several data sets: {names}. Name one, or give a list of them")
        options.say(logging.INFO, f"{path} has the versions {names}. The last is read")
    require_inside(folders[-1])
    return folders[-1]


def _shards(files: list[Path], dataset: str, split: Mapping[str, Any]) -> list[Shard]:
    """Return those files that have the name of one of a split's shards."""
    fields = {"DATASET": re.escape(dataset), "SPLIT": re.escape(split["name"]), "FILEFORMAT": "tfrecord"}
    fields |= {"SHARD_INDEX": r"(?P<index>\d+)", "NUM_SHARDS": r"(?P<count>\d+)"}
    fields["SHARD_X_OF_Y"] = "{SHARD_INDEX}-of-{NUM_SHARDS}".format_map(fields)
    pieces = re.split(r"\{(\w+)\}", split.get("filepathTemplate") or _TEMPLATE)
    pattern = re.compile("".join(fields[piece] if odd % 2 else re.escape(piece) for odd, piece in enumerate(pieces)))
    lengths = dict(enumerate(map(int, split.get("shardLengths", ()))))
    found = ((file, match) for file in files if (match := pattern.fullmatch(file.name)))
    return [Shard(file, lengths.get(int(match.groupdict().get("index", 0)))) for file, match in found]
