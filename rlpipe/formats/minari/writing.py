"""Write Minari's HDF5 layout, with raw frames, since JPEG would change them."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rlpipe import schema
from rlpipe.files import atomic
from rlpipe.formats import writer
from rlpipe.formats.minari.catalogue import MAIN_FILE, UNKNOWN_FINAL, minari_root
from rlpipe.schema import Episodes, Key

_VERSION = "0.5.0"  # the package opens only the versions that it knows; this one has all that is written here


def export(target: Path, pieces: Iterable[Episodes], note: writer.Note) -> None:
    with atomic(target) as partial:
        (partial / "data").mkdir(parents=True)
        extremes: list[np.ndarray] = []
        with h5py.File(partial / "data" / MAIN_FILE, "w", track_order=True) as file:
            episodes = steps = 0
            for piece in pieces:
                _write_episodes(file, episodes, piece, note)
                actions = piece.columns[schema.ACTION]
                extremes = [*extremes, actions.min(0), actions.max(0)]
                extremes = [np.min(extremes, axis=0), np.max(extremes, axis=0)]
                episodes, steps = episodes + len(piece.ends), steps + len(piece)
            observation_space = _space(file["episode_0/observations"])
        metadata = writer.marked_metadata(piece, note) | {
            "dataset_id": _id(target),
            "total_episodes": episodes,
            "total_steps": steps,
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "minari_version": _VERSION,
            "observation_space": json.dumps(observation_space),
            "action_space": json.dumps(_action_space(extremes[0], extremes[1], piece.metadata)),
            "dataset_size": round((partial / "data" / MAIN_FILE).stat().st_size / 1e6, 1),
        }
        (partial / "data/metadata.json").write_text(json.dumps(metadata))


def _write_episodes(file: h5py.File, first: int, piece: Episodes, note: writer.Note) -> None:
    cameras = writer.cameras_of(piece)
    frames = {key: schema.each_frame(piece.observations[key]) for key in cameras}
    final_frames = {
        key: schema.each_frame(piece.final_observations[key]) for key in cameras if piece.final_observations
    }
    columns = {
        "actions": piece.columns[schema.ACTION],
        "rewards": writer.rewards_of(piece, note),
        "terminations": piece.columns[schema.TERMINAL],
        "truncations": piece.columns[schema.TIMEOUT],
    }
    infos = writer.infos_of(piece)
    for number, (rows, known) in enumerate(zip(piece.spans(), piece.known, strict=True)):
        group, steps = file.create_group(f"episode_{first + number}"), rows.stop - rows.start
        group.attrs.update({"id": first + number, "total_steps": steps})
        if not known:
            note("an unknown final observation. The one before is repeated, which rlpipe alone reads as unknown")
            group.attrs[UNKNOWN_FINAL] = True
        group.update({name: column[rows] for name, column in columns.items()})
        # Minari's infos begin with the reset's, for which the first step's stands in.
        group.update({f"infos/{name}": np.concatenate([info[rows][:1], info[rows]]) for name, info in infos.items()})
        for key, part in piece.observations.items():
            if key in cameras:
                final = next(final_frames[key]) if final_frames else None
                _write_frames(group, _path(key), islice(frames[key], steps), steps, final if known else None)
            elif isinstance(part, np.ndarray):
                last = np.asarray(piece.final_observations[key])[number] if known else part[rows][-1]
                group[_path(key)] = np.concatenate([part[rows], last[None]])


def _write_frames(
    group: h5py.Group, name: str, frames: Iterator[np.ndarray], steps: int, final: np.ndarray | None
) -> None:
    for step, frame in enumerate(frames):
        if step == 0:
            shape = (steps + 1, *frame.shape)
            stored = group.create_dataset(name, shape, np.uint8, chunks=(1, *frame.shape), compression=1)
        stored[step] = frame
    stored[steps] = frame if final is None else final


def _path(key: Key) -> str:
    return "/".join(["observations", *schema.parts(key)[1:]])


def _space(item: h5py.Group | h5py.Dataset) -> dict[str, Any]:
    if isinstance(item, h5py.Group):
        return {"type": "Dict", "subspaces": {name: _space(member) for name, member in item.items()}}
    low, high = (0, 255) if item.dtype == np.uint8 else (-np.inf, np.inf)
    return _box(np.full(item.shape[1:], low, item.dtype), np.full(item.shape[1:], high, item.dtype))


def _action_space(low: np.ndarray, high: np.ndarray, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the source's own action space if it still fits, and otherwise one from the data's extremes."""
    declared = json.loads(metadata["action_space"]) if {"minari_version", "action_space"} <= metadata.keys() else {}
    if not low.shape:
        start = min(0, int(low))
        found = {"type": "Discrete", "dtype": "int64", "start": start, "n": int(high) + 1 - start}
        return declared if declared.get("type") == "Discrete" else found
    return declared | {"dtype": "float32"} if declared.get("shape") == list(low.shape) else _box(low, high)


def _box(low: np.ndarray, high: np.ndarray) -> dict[str, Any]:
    return {"type": "Box", "dtype": str(low.dtype), "shape": low.shape, "low": low.tolist(), "high": high.tolist()}


def _id(target: Path) -> str:
    """Return the data set's id. Inside Minari's own folder, that is its path."""
    folder, home = target.resolve(), minari_root().resolve()
    name = folder.relative_to(home).as_posix() if home in folder.parents else folder.name
    name = re.sub(r"[^\w/-]", "_", name)
    return name if re.search(r".-v\d+$", name) else f"{name}-v0"
