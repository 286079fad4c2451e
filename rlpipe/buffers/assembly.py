"""Join episodes that were read apart, and lay them out as a table."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from rlpipe import schema
from rlpipe.buffers import frames
from rlpipe.buffers.episodes import ids
from rlpipe.buffers.table import Table
from rlpipe.errors import DataError
from rlpipe.images import ImageSize
from rlpipe.schema import Clip, Episodes, Footage, Key


class Layout:
    """What all episodes of one table must share."""

    def __init__(self, piece: Episodes) -> None:
        self.source = piece.source
        arrays: dict[Key, Any] = piece.observations | {
            key: piece.columns[key] for key in (schema.ACTION, schema.REWARD) if key in piece.columns
        }
        self.shapes = {key: () if schema.within(key, schema.IMAGES) else arrays[key].shape[1:] for key in arrays}

    def require(self, piece: Episodes) -> None:
        if (shapes := Layout(piece).shapes) != self.shapes:
            key = next(key for key in self.shapes | shapes if shapes.get(key) != self.shapes.get(key))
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
    has_finals = any(piece.finals for piece in pieces)
    return Episodes(
        source=source,
        observations={key: joined([piece.observations[key] for piece in pieces]) for key in keys},
        columns=columns,
        ends=np.concatenate([first + piece.ends for first, piece in zip(firsts, pieces, strict=False)]),
        finals={key: joined([_finals(piece, key) for piece in pieces]) for key in keys if has_finals},
        known=np.concatenate([piece.known for piece in pieces]),
        metadata=pieces[0].metadata,
    )


def build_table(episodes: Episodes, *, use_timeout_as_done: bool, image_size: ImageSize) -> Table:
    if not episodes.observations:
        raise DataError(f"{episodes.source} has no state, and none of its cameras is in use")
    last, known = np.zeros(len(episodes), bool), np.ones(len(episodes), bool)
    last[episodes.ends], known[episodes.ends] = True, episodes.known
    stored = dict(episodes.columns)
    terminal, timeout = stored.pop(schema.TERMINAL), stored.pop(schema.TIMEOUT)
    per_row = {
        schema.KNOWN: known,
        **{key: stored.pop(key) for key in (schema.REWARD, schema.SUCCESS) if key in stored},
        schema.TERMINAL: terminal,
        schema.TIMEOUT: timeout,
        schema.DONE: terminal | timeout if use_timeout_as_done else terminal,
        schema.TERMINATED: terminal,
        schema.TRUNCATED: timeout,
    }
    columns: dict[Key, np.ndarray] = {
        schema.ACTION: stored.pop(schema.ACTION),
        **dict(zip((schema.EPISODE, schema.STEP), ids(episodes.ends), strict=True)),
        **{key: array[:, None] for key, array in per_row.items()},
        **stored,
    }
    observations, cameras = _tensors(episodes.observations, image_size)
    finals, _ = _tensors(episodes.finals, image_size)
    for key, final in finals.items():
        if (after := tuple(final.shape[1:])) != (now := tuple(observations[key].shape[1:])):
            raise DataError(f"{episodes.source}: {key!r} has rows of shape {now}, but its successors have {after}")
    # Zeros that take no memory.
    blanks = {key: part.new_zeros(()).expand(len(episodes.ends), *part.shape[1:]) for key, part in observations.items()}
    return Table(
        TensorDict(observations | {key: _tensor(array) for key, array in columns.items()}, [len(episodes)]),
        last=_tensor(last),
        finals=blanks | finals,
        cameras=cameras,
        source=episodes.source,
        metadata=episodes.metadata,
    )


def _finals(piece: Episodes, key: Key) -> np.ndarray | Footage:
    return piece.finals[key] if piece.finals else blank(piece.observations[key], len(piece.ends))


def blank(part: np.ndarray | Footage, rows: int) -> np.ndarray:
    example = next(iter(part)).transpose(2, 0, 1) if isinstance(part, Footage) else part[0]
    return np.zeros((rows, *example.shape), example.dtype)


def joined(parts: Sequence[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, np.ndarray) for part in parts) and len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    return Footage([clip for part in parts for clip in (part.clips if isinstance(part, Footage) else [_clip(part)])])


def _clip(pixels: np.ndarray) -> Clip:
    digest = hashlib.sha256(pixels.data).digest()
    return Clip(
        source="frames", count=len(pixels), decode=lambda: schema.each_frame(pixels), files=[], selection=digest
    )


def _tensors(parts: dict[Key, Any], image_size: ImageSize) -> tuple[dict[Key, torch.Tensor], dict[str, frames.Frames]]:
    cameras = frames.prepare({key[-1]: parts[key] for key in parts if schema.within(key, schema.IMAGES)}, image_size)
    tensors = {
        key: cameras[key[-1]].pixels if schema.within(key, schema.IMAGES) else _tensor(parts[key]) for key in parts
    }
    return tensors, {name: cameras[name] for name in sorted(cameras)}


def _tensor(array: np.ndarray) -> torch.Tensor:
    array = np.asarray(array)
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
