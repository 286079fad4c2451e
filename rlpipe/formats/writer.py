"""Helpers for writing a format: the mark of rlpipe's own files, and the columns that every target needs."""

import json
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from rlpipe import schema
from rlpipe.errors import DataError
from rlpipe.formats.io.errors import listing, reading
from rlpipe.formats.io.text import parse_metadata
from rlpipe.formats.selection import value_names
from rlpipe.schema import Episodes, Key

FORMAT = 1
MARK = "rlpipe_format"
NO_REWARDS = "rlpipe_no_rewards"
"""Marks data without rewards. The format demands them, so zeros were written."""
_LABELS = "rlpipe_labels"
"""The `names` and `tasks` as JSON text, in a format that has no place for them."""
_STATE = schema.name_of(schema.STATE)
# Every target keeps the first two. The others say how the source was read, and the reader of the target gives its own.
_NO_LOSS = ("names", "tasks", "columns", "parts")

Note = Callable[[str], None]
"""Tells the user, once, of something that the target format cannot hold."""


def is_ours(metadata: Mapping[str, Any], source: object) -> bool:
    if (version := metadata.get(MARK)) not in (None, FORMAT):
        raise DataError(f"{source} has format {version}, which needs a newer rlpipe")
    return version is not None


def _inner_path(key: Key) -> str:
    """Return the path of a part inside the observation or the infos."""
    return "/".join(schema.parts(key)[1:])


def cameras_of(piece: Episodes) -> list[Key]:
    return [key for key in piece.observations if schema.within(key, schema.IMAGES)]


def joined(parts: Mapping[Key, Any], keys: list[Key], into: str, note: Note) -> np.ndarray:
    """Return the parts under `keys` as one array."""
    if len(keys) == 1:
        return parts[keys[0]]
    note(f"an observation in parts. {into} joins them, in this order: {', '.join(map(_inner_path, keys))}")
    return np.concatenate([parts[key].reshape(len(parts[key]), -1) for key in keys], axis=1)


def infos_of(piece: Episodes) -> dict[str, np.ndarray]:
    infos = {
        _inner_path(key) or "infos": part for key, part in piece.columns.items() if schema.within(key, schema.INFO)
    }
    return infos | ({"success": piece.columns[schema.SUCCESS]} if schema.SUCCESS in piece.columns else {})


def rewards_of(piece: Episodes, note: Note) -> np.ndarray:
    if schema.REWARD in piece.columns:
        return piece.columns[schema.REWARD]
    note("the absence of rewards. Zeros are written, which rlpipe alone reads as absent")
    return np.zeros(len(piece), np.float32)


def names_of(piece: Episodes, keys: list[Key]) -> list[str] | None:
    """Return the names of the values under `keys`, in the order in which `joined` puts them."""
    names = _mapping(piece, "names")
    arrays: dict[Key, Any] = piece.observations | piece.columns
    labels = {key: _inner_path(key) or schema.name_of(key) for key in keys if key in arrays}
    known = {label: names.get(schema.name_of(key), ()) for key, label in labels.items()}
    if schema.OBSERVATION in labels and schema.OBSERVATION not in names:
        known[schema.OBSERVATION] = names.get(_STATE, ())
    return value_names({label: math.prod(arrays[key].shape[1:]) for key, label in labels.items()}, known) or None


def tasks_of(piece: Episodes) -> Mapping[int, str]:
    return _mapping(piece, "tasks")


def _mapping(piece: Episodes, name: str) -> Mapping[Any, Any]:
    return found if isinstance(found := piece.metadata.get(name), Mapping) else {}  # a user's own may be anything


def marked_metadata(piece: Episodes, note: Note, *, flat: bool = False) -> dict[str, Any]:
    """Return the source's numbers, texts, names and tasks, with this writer's marks in place of any earlier ones.

    A `flat` target joins all of the observation but the cameras, and the names follow.
    """
    kept = {name: value for name, value in piece.metadata.items() if _is_simple(value) and "rlpipe_" not in name}
    note_left_out(piece.metadata, kept, note)
    names = dict(_mapping(piece, "names"))
    if flat and schema.OBSERVATION not in piece.observations:
        state = [key for key in piece.observations if key not in cameras_of(piece)]
        both = {_STATE: names_of(piece, state), schema.ACTION: names_of(piece, [schema.ACTION])}
        names = {key: each for key, each in both.items() if each}
    if labels := {name: each for name, each in (("names", names), ("tasks", tasks_of(piece))) if each}:
        kept[_LABELS] = json.dumps(labels, default=lambda value: np.asarray(value).astype(str).tolist())
    return kept | {MARK: FORMAT} | ({} if schema.REWARD in piece.columns else {NO_REWARDS: True})


def with_labels(metadata: dict[str, Any], source: object) -> dict[str, Any]:
    """Return the metadata of data that rlpipe converted, with the names and the tasks that it had before."""
    if _LABELS not in metadata:
        return metadata
    with reading(source := f"{source}: {_LABELS!r}"):
        labels = dict(parse_metadata(metadata[_LABELS], source))
        if "tasks" in labels:
            labels["tasks"] = {int(key) if key.isdecimal() else key: text for key, text in labels["tasks"].items()}
    return {name: value for name, value in metadata.items() if name != _LABELS} | labels


def note_left_out(metadata: Mapping[str, Any], kept: Collection[str], note: Note) -> None:
    lost = [name for name in metadata if name not in kept and "rlpipe_" not in name]
    if names := [name for name in lost if not (name in _NO_LOSS and isinstance(metadata[name], Mapping))]:
        note(f"some metadata. This is left out: {listing(names, 6)}")


def _is_simple(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(isinstance(item, str) for item in value)
    return isinstance(value, str | int | float)
