"""Read a Minari data set's metadata: where its episodes are, and what spaces they have."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py

from rlpipe.errors import DataError
from rlpipe.formats import writer
from rlpipe.formats.columns import plain
from rlpipe.formats.io.errors import reading
from rlpipe.formats.io.hdf5 import open_hdf5
from rlpipe.formats.io.limits import require_episodes, require_frame
from rlpipe.formats.io.paths import require_inside
from rlpipe.formats.io.text import parse_metadata, read_text

MAIN_FILE = "main_data.hdf5"
UNKNOWN_FINAL = "rlpipe_unknown_final"
"""On an episode: its last observation was not recorded, and only repeats the one before."""

_VALUES_AT_ONCE = 2**18


def minari_root() -> Path:
    """Return the folder where the minari package keeps its data sets."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()


def data_folder(path: Path) -> Path:
    return path / "data" if (path / "data").is_dir() else path


def is_whole(path: Path) -> bool:
    """Tell whether a folder has a data set's files. A download that was interrupted leaves only some of them."""
    folder = data_folder(path)
    if not (described := folder / "metadata.json").is_file():
        return (folder / MAIN_FILE).is_file() and _describes_itself(folder / MAIN_FILE)
    with reading(described):
        metadata = parse_metadata(read_text(described), described)
        if (layout := metadata.get("data_format", "hdf5")) == "hdf5":
            return (folder / MAIN_FILE).is_file()
        tables = (file for file in folder.glob("[0-9]*/[!.]*") if file.suffix == f".{layout}")
        return sum(1 for _ in tables) >= int(metadata.get("total_episodes", 0))


def _describes_itself(file: Path) -> bool:
    """Tell whether the metadata is in the file, as early releases kept it."""
    with open_hdf5(file) as opened:
        return opened.has_attribute("total_episodes")


@dataclass(frozen=True)
class Catalogue:
    path: Path
    folder: Path
    main_file: Path | None
    metadata: dict[str, Any]
    spaces: dict[str, dict[str, Any]]
    """The innermost spaces, by their paths in an episode."""
    cameras: set[str]
    episodes_at_once: int

    @classmethod
    def of(cls, path: Path) -> "Catalogue":
        folder = data_folder(path) if path.is_dir() else path.parent
        file, described = folder / MAIN_FILE if path.is_dir() else path, folder / "metadata.json"
        with reading(described):
            if file.name == MAIN_FILE and described.is_file():
                metadata = dict(parse_metadata(read_text(described), described))
            else:
                with open_hdf5(file) as opened:  # as early releases kept it
                    metadata = {name: plain(value) for name, value in opened.attrs.items()}
            spaces: dict[str, dict[str, Any]] = {}
            for kind in ("observation", "action"):
                if f"{kind}_space" in metadata:
                    spaces |= _leaves(parse_metadata(metadata[f"{kind}_space"], described), f"{kind}s")
            cameras = {name for name, space in spaces.items() if _is_camera(name, space)}
            for name in cameras:
                require_frame(f"{described}: {name!r}", *map(int, spaces[name]["shape"][:2]))
            episodes = require_episodes(path, metadata.get("total_episodes", 1))
            length = metadata.get("total_steps", _VALUES_AT_ONCE) / max(1, episodes)
            values = max(1, length * sum(math.prod(map(int, space.get("shape", ()))) for space in spaces.values()))
        if (in_hdf5 := metadata.get("data_format", "hdf5") == "hdf5") and not h5py.is_hdf5(file):
            raise DataError(f"{file} is {'not an HDF5 file' if file.exists() else 'missing'}")
        require_inside(file if in_hdf5 else folder)
        writer.is_ours(metadata, path)
        episodes_at_once = int(min(max(_VALUES_AT_ONCE // values, 1), 128))
        return cls(path, folder, file if in_hdf5 else None, metadata, spaces, cameras, episodes_at_once)


def _leaves(space: dict[str, Any], path: str) -> dict[str, dict[str, Any]]:
    if (members := space.get("subspaces")) is None:
        return {path: space}
    named = members.items() if isinstance(members, dict) else enumerate(members)
    return {inner: leaf for name, member in named for inner, leaf in _leaves(member, f"{path}/{name}").items()}


def _is_camera(name: str, space: dict[str, Any]) -> bool:
    """Tell frames from smaller arrays of bytes, such as a grid world's cells, which Minari also keeps as numbers."""
    shape = space.get("shape", ())
    pixels = space.get("dtype") == "uint8" and len(shape) >= 2 and shape[2:] in ([], [3])
    return (
        pixels and name.startswith("observations") and (min(shape[:2]) >= 32 or name.startswith("observations/images/"))
    )
