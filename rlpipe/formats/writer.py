"""Helpers for writing a format: the mark of rlpipe's own files, and the columns that every target needs."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from rlpipe import schema
from rlpipe.errors import DataError
from rlpipe.formats.io.errors import listing
from rlpipe.schema import Episodes, Key

FORMAT = 1
MARK = "rlpipe_format"
NO_REWARDS = "rlpipe_no_rewards"
"""Marks data without rewards. The format demands them, so zeros were written."""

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


def marked_metadata(piece: Episodes, note: Note) -> dict[str, Any]:
    """Return the source's numbers, texts and lists of texts, with this writer's marks in place of any earlier ones."""
    kept = {name: value for name, value in piece.metadata.items() if _is_simple(value) and "rlpipe_" not in name}
    note_left_out(piece.metadata, kept, note)
    return kept | {MARK: FORMAT} | ({} if schema.REWARD in piece.columns else {NO_REWARDS: True})


def note_left_out(metadata: Mapping[str, Any], kept: Collection[str], note: Note) -> None:
    if names := [name for name in metadata if name not in kept and "rlpipe_" not in name]:
        note(f"some metadata. This is left out: {listing(names, 6)}")


def _is_simple(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(isinstance(item, str) for item in value)
    return isinstance(value, str | int | float)
