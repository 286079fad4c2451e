"""Read RLDS, the format of Open X-Embodiment: a folder of TFRecord shards, with one episode in each record."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rlpipe.formats.reader import ReadOptions
from rlpipe.formats.rlds import files
from rlpipe.formats.rlds.episodes import EpisodeReader
from rlpipe.formats.roles import ColumnRoles
from rlpipe.schema import Recording

TITLE = "RLDS (a TFDS folder or one of its shards)"
OPTIONS = ("columns",)

root_of = files.root_of


def matches(path: Path) -> bool:
    return bool(files.folders_in(path)) if path.is_dir() else files.is_shard(path)


def parts(
    path: Path, options: ReadOptions, *, columns: ColumnRoles | None = None, final_action: bool | None = None
) -> list[tuple[EpisodeReader, files.Shard]]:
    """List the shards. They share a reader, so that the meaning of the last step is decided once."""
    folder, shards, split = files.find(path, options)
    reader = EpisodeReader(folder, split, columns, options, final_action)
    return [(reader, shard) for shard in shards]


def read(
    path: Path, options: ReadOptions, *, columns: ColumnRoles | None = None, final_action: bool | None = None
) -> Iterator[Recording]:
    """`final_action` says whether an episode's last step has a real action. By default, the data decides."""
    for reader, shard in options.parts or parts(path, options, columns=columns, final_action=final_action):
        with options.guard():
            yield from filter(None, options.each(shard.records(options), partial(reader.recording, options=options)))
