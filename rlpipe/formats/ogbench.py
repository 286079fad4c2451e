"""Read and write OGBench's `.npz` files. A row under `terminals` holds an episode's final observation, and no step."""

import logging
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from rlpipe.errors import DataError
from rlpipe.files import atomic
from rlpipe.formats.io.errors import missing_keys
from rlpipe.formats.npz import arrays_in
from rlpipe.formats.reader import NoSteps, ReadOptions
from rlpipe.schema import Recording

TITLE = "OGBench .npz"

_NEEDED = ("observations", "actions", "terminals")
_SIMULATOR = ("qpos", "qvel", "button_states")


def matches(path: Path) -> bool:
    """Other archives may lack rewards too, so it must also have the simulator's state or one of OGBench's names."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        names = {name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy") and "/" not in name}
    is_marked = "qpos" in names or re.search(r"-v0(-val)?\.npz$", path.name)
    return bool(is_marked) and set(_NEEDED) <= names <= {*_NEEDED, *_SIMULATOR}


def read(path: Path, options: ReadOptions) -> Iterator[Recording]:
    arrays = arrays_in(path)
    if missing := [name for name in _NEEDED if name not in arrays]:
        raise missing_keys(path, missing, arrays)
    final = arrays.pop("terminals")
    if final.ndim != 1 or not np.isin(final, (0, 1)).all():
        raise DataError(f"{path}: 'terminals' must hold one flag for each row")
    for name, array in arrays.items():
        if array.shape[:1] != final.shape:
            raise DataError(f"{path}: {name!r} has the shape {array.shape}, and 'terminals' has {len(final):,} rows")
    final = final.astype(bool)
    if len(final) and not final[-1]:
        options.say(logging.WARNING, f"{path} ends inside an episode, so its last row is taken for a final observation")
        final[-1] = True
    if not len(steps := np.flatnonzero(~final)):
        raise NoSteps(path)
    observations, actions = arrays.pop("observations"), arrays.pop("actions")
    now, following = observations[steps], observations[steps + 1]
    is_frames = observations.ndim == 4 and observations.dtype == np.uint8 and observations.shape[-1] == 3
    yield Recording(
        source=str(path),
        observations={"images/image": now} if is_frames else now,
        next_observations={"images/image": following} if is_frames else following,
        actions=actions[steps],
        terminals=np.zeros(len(steps), bool),
        timeouts=final[steps + 1],
        infos={name: array[steps] for name, array in arrays.items()},
    )


def write(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    with atomic(path) as partial, partial.open("wb") as file:
        np.savez_compressed(file, **arrays)  # type: ignore[arg-type]
