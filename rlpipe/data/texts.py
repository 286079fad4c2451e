"""Keep text columns in step with their rows. A row holds only numbers, so they end up in the metadata."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from rlpipe.formats.writer import MARK
from rlpipe.schema import TEXTS, Episodes, Texts


def take_texts(episodes: Episodes) -> None:
    """Move the text columns that a reader has handed over in the metadata to `texts`."""
    found = episodes.metadata.get(TEXTS)
    if isinstance(found, dict) and all(isinstance(path, tuple) for path in found):  # no file can hold such keys
        episodes.metadata = dict(episodes.metadata)
        episodes.texts = episodes.metadata.pop(TEXTS)


def take_written_texts(episodes: Episodes) -> None:
    """Find the text columns of a whole source that rlpipe converted. Its writers store them as metadata."""
    for name, value in episodes.metadata.items() if MARK in episodes.metadata else ():
        if isinstance(value, list | np.ndarray) and len(value) == len(episodes):
            episodes.texts[(name,)] = value


def selected(texts: Texts, kept: np.ndarray) -> Texts:
    """Return the rows where `kept` is true."""
    return {
        path: column[kept] if isinstance(column, np.ndarray) else list(compress(column, kept.tolist()))
        for path, column in texts.items()
    }


def joined_texts(pieces: Sequence[Episodes]) -> Texts:
    """Lay the pieces' columns end to end. A piece that lacks a column has None in it."""
    texts: Texts = {}
    for path in dict.fromkeys(path for piece in pieces for path in piece.texts):
        parts = [piece.texts.get(path, [None] * len(piece)) for piece in pieces]
        kinds = {(part.dtype.kind, part.shape[1:]) if isinstance(part, np.ndarray) else None for part in parts}
        alike = len(kinds) == 1 and None not in kinds
        texts[path] = np.concatenate(parts) if alike else [text for part in parts for text in part]
    return texts


def with_texts(metadata: Mapping[str, Any], texts: Texts) -> dict[str, Any]:
    """Return a copy of the metadata that has each text column at its path."""
    merged = dict(metadata)
    for (*groups, name), column in texts.items():
        group = merged
        for each in groups:
            group[each] = group = dict(group[each]) if isinstance(group.get(each), dict) else {}
        group[name] = column
    return merged


def streamed(pieces: Iterable[Episodes]) -> Iterator[Episodes]:
    """Put the text columns into each piece's metadata. Lists hold all rows so far, since writers store the last."""
    so_far: dict[tuple[str, ...], list[Any]] = {}
    for piece in pieces:
        for path, column in piece.texts.items():
            if isinstance(column, list):
                so_far.setdefault(path, []).extend(column)
        yield replace(piece, metadata=with_texts(piece.metadata, piece.texts | so_far)) if piece.texts else piece


def metadata_of_rows(metadata: dict[str, Any], rows: np.ndarray) -> dict[str, Any]:
    """Return a recording's metadata with only those `rows` in its text columns."""
    if TEXTS not in metadata:
        return metadata
    return metadata | {TEXTS: {path: np.asarray(column)[rows] for path, column in metadata[TEXTS].items()}}
