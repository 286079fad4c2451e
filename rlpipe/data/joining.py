"""Join episodes that were read apart."""

import hashlib
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from rlpipe import schema
from rlpipe.data.texts import joined_texts
from rlpipe.errors import DataError
from rlpipe.schema import Clip, Episodes, Key, LazyFrames


class Layout:
    """The keys and shapes that all episodes of one table must share."""

    def __init__(self, piece: Episodes) -> None:
        self.source = piece.source
        arrays: dict[Key, Any] = piece.observations | {
            key: piece.columns[key] for key in (schema.ACTION, schema.REWARD) if key in piece.columns
        }
        self.shapes = {key: () if schema.within(key, schema.IMAGES) else arrays[key].shape[1:] for key in arrays}

    def require(self, piece: Episodes) -> None:
        if (shapes := Layout(piece).shapes) != self.shapes:
            key = next(key for key in self.shapes | shapes if shapes.get(key) != self.shapes.get(key))
            if key == schema.ACTION and {shapes[key], self.shapes[key]} == {(), (1,)}:
                kinds = "whole numbers, which are discrete", "floats, which are continuous"
                here, there = kinds if self.shapes[key] else kinds[::-1]
                raise DataError(f"{piece.source}: its actions are {here}, but those in {self.source} are {there}")
            here, there = (
                f"has rows of shape {of[key]}" if key in of else "is missing" for of in (shapes, self.shapes)
            )
            raise DataError(f"{piece.source}: {key!r} {here}, but {there} in {self.source}")


def join(pieces: Sequence[Episodes], source: str, warn: Callable[[str], None]) -> Episodes:
    """Lay pieces of one layout end to end. The first one's metadata stands for all."""
    columns = {}
    for key in dict.fromkeys(key for piece in pieces for key in piece.columns):
        found = [piece.columns[key] for piece in pieces if key in piece.columns]
        if len(found) == len(pieces) and len({column.shape[1:] for column in found}) == 1:
            columns[key] = joined(found)
        else:
            warn(f"{source}: {key!r} is left out, because not all episodes have it in one shape")
    keys, firsts = list(pieces[0].observations), np.cumsum([0, *map(len, pieces)])
    any_known = any(piece.final_observations for piece in pieces)
    return Episodes(
        source=source,
        observations={key: joined([piece.observations[key] for piece in pieces]) for key in keys},
        columns=columns,
        ends=np.concatenate([first + piece.ends for first, piece in zip(firsts, pieces, strict=False)]),
        final_observations={
            key: joined([_final_observations(piece, key) for piece in pieces]) for key in keys if any_known
        },
        known=np.concatenate([piece.known for piece in pieces]),
        metadata=pieces[0].metadata,
        texts=joined_texts(pieces),
    )


def _final_observations(piece: Episodes, key: Key) -> np.ndarray | LazyFrames:
    return (
        piece.final_observations[key] if piece.final_observations else blank(piece.observations[key], len(piece.ends))
    )


def blank(part: np.ndarray | LazyFrames, rows: int) -> np.ndarray | LazyFrames:
    """Return `rows` rows of zeros, shaped like those of `part`."""
    if isinstance(part, np.ndarray):
        return np.zeros((rows, *part.shape[1:]), part.dtype)
    black = np.zeros((*(size := part.frame_size()), 3), np.uint8)
    clip = Clip(
        source="black frames",
        count=rows,
        decode=lambda: repeat(black, rows),
        take=lambda places: repeat(black, len(places)),
        files=[],
        selection=f"black {rows}".encode(),
        size=size,
    )
    return LazyFrames([clip])


def joined(parts: Sequence[Any]) -> Any:
    """Lay arrays end to end. If some are lazy frames, or frames differ in size, the result is lazy."""
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, np.ndarray) for part in parts) and len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    return LazyFrames([clip for part in parts for clip in as_lazy(part).clips])


def as_lazy(frames: np.ndarray | LazyFrames) -> LazyFrames:
    if isinstance(frames, LazyFrames):
        return frames
    clip = Clip(
        source="frames",
        count=len(frames),
        decode=lambda: schema.each_frame(frames),
        take=lambda places: schema.each_frame(frames[places]),
        files=[],
        selection=hashlib.sha256(frames.data).digest(),
        size=(frames.shape[2], frames.shape[3]),
    )
    return LazyFrames([clip])
