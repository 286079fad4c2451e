"""The repairs that a user may ask for. They change the rows in memory, and never the source."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from numbers import Integral
from typing import Any

import numpy as np

from rlpipe import schema
from rlpipe.data.joining import blank, joined
from rlpipe.data.texts import selected
from rlpipe.data.validation import require_finite
from rlpipe.errors import DataError
from rlpipe.formats import episode_ids
from rlpipe.formats.io.errors import listing
from rlpipe.schema import Episodes, LazyFrames

log = logging.getLogger(__name__)

LARGEST = 2**62
"""Counts of rows and steps stay below this, so that int64 holds them."""
_NAMED = 20


def shown(value: object) -> str:
    """Return an option's value for a message, even a number that Python refuses to print."""
    try:
        text = repr(value)
    except ValueError:
        return "a number of thousands of digits"
    return text if len(text) <= 80 else f"{text[:80]}..."


def source_ids(piece: Episodes) -> list[Any]:
    """Return the source's own id of each episode, or None where it has none."""
    firsts = piece.ends + 1 - piece.lengths()
    for path in (tuple(name.split("/")) for name in episode_ids.NAMES):
        column = piece.columns.get((schema.INFO, *path), piece.texts.get(path))
        if column is not None and len(column) == len(piece) and np.size(column[0]) == 1:
            own = column[firsts].ravel().tolist() if isinstance(column, np.ndarray) else [column[at] for at in firsts]
            return list(map(_plain_id, own))
    return [None] * len(firsts)


def _plain_id(value: Any) -> int | str | None:
    if isinstance(value, float):
        return int(value) if value.is_integer() else str(value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, int | None) else str(value)


@dataclass(frozen=True, kw_only=True)
class Repairs:
    """The repairs of `rlpipe.load`. Rows and episodes are numbered as before any repair, as in the audit."""

    timeout_at: int | None = None
    cut_at: Sequence[int] | None = None
    exclude_episodes: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.timeout_at is not None and not (
            isinstance(self.timeout_at, Integral) and 0 < self.timeout_at < LARGEST
        ):
            raise DataError(f"timeout_at must be a positive whole number below 2**62, not {shown(self.timeout_at)}")
        _numbers("cut_at", self.cut_at), _numbers("exclude_episodes", self.exclude_episodes)

    @property
    def by_number(self) -> bool:
        """Tell whether a repair counts rows or episodes, and so needs the whole source in order."""
        return any(numbers is not None and len(numbers) for numbers in (self.cut_at, self.exclude_episodes))

    @property
    def wants_repair(self) -> bool:
        return self.by_number or self.timeout_at is not None

    def repaired(self, pieces: Iterable[Episodes], source: str, *, whole: bool = True) -> Iterator[Episodes]:
        """Repair the pieces of a `whole` source, or of a shard, and then refuse any non-finite values that remain."""
        if not self.wants_repair:
            yield from pieces
            return
        cuts, excluded = _numbers("cut_at", self.cut_at), _numbers("exclude_episodes", self.exclude_episodes)
        rows = episodes = timeouts = 0
        ids: list[Any] = []
        for piece in pieces:
            ids += source_ids(piece) if len(excluded) else ()
            kept = np.isin(np.arange(len(piece.ends)) + episodes, excluded, invert=True)
            own_cuts = cuts[(rows <= cuts) & (cuts < rows + len(piece))] - rows
            kept_rows = np.repeat(kept, piece.lengths())
            if kept.any():
                rest = _without(_cut(piece, own_cuts), kept_rows)
                if self.by_number:  # otherwise reading has checked them
                    require_finite(rest, rows + np.flatnonzero(kept_rows), source)
                timeouts += int((rest.lengths() == self.timeout_at).sum())
                yield self._with_timeouts(rest)
            rows, episodes = rows + len(piece), episodes + len(piece.ends)
        for name, numbers, count, unit in (
            ("cut_at", cuts, rows, "row"),
            ("exclude_episodes", excluded, episodes, "episode"),
        ):
            if count and len(numbers) and numbers[-1] >= count:
                hint = _positions_of(excluded, ids) if numbers is excluded else ""
                raise DataError(f"{source}: {name} names {unit} {numbers[-1]}, but the last is {count - 1}{hint}")
        if episodes and len(excluded) == episodes:
            raise DataError(f"{source}: exclude_episodes leaves none of its {episodes:,} episodes")
        if episodes and len(excluded):
            named = [f"{at}" if ids[at] is None else f"{at} (id {ids[at]!r})" for at in excluded.tolist()]
            hint = _positions_of(excluded, ids)
            level = logging.WARNING if hint else logging.INFO
            log.log(
                level, "%s: leaving out the episodes at these positions: %s%s", source, listing(named, _NAMED), hint
            )
        if self.timeout_at is not None and episodes and not timeouts and whole:
            log.warning("timeout_at=%d changes nothing: %s has no episode of that length", self.timeout_at, source)

    def _with_timeouts(self, piece: Episodes) -> Episodes:
        rows = piece.ends[piece.lengths() == self.timeout_at]
        terminal, timeout = (piece.columns[flag].copy() for flag in (schema.TERMINAL, schema.TIMEOUT))
        terminal[rows], timeout[rows] = False, True
        return replace(piece, columns=piece.columns | {schema.TERMINAL: terminal, schema.TIMEOUT: timeout})


def _positions_of(numbers: np.ndarray, ids: list[Any]) -> str:
    """Say which positions to give, if the numbers could have been meant as the source's ids of other episodes."""
    typed = set(map(str, numbers.tolist()))
    meant = {at: own for at, own in enumerate(ids) if str(own) in typed}
    if set(meant) <= set(numbers.tolist()):
        return ""
    places = listing([f"id {own!r} is at position {at}" for at, own in meant.items()], _NAMED)
    return f". exclude_episodes counts by position, and not by the source's ids: {places}"


def _numbers(name: str, given: Sequence[int] | None) -> np.ndarray:
    numbers = np.asarray(() if given is None else given)
    in_range = numbers.dtype.kind in "iu" and ((numbers >= 0) & (numbers < LARGEST)).all()
    if numbers.ndim != 1 or (numbers.size and not in_range):
        raise DataError(f"{name} must be a list of whole numbers from 0 and below 2**62, not {shown(given)}")
    return np.unique(numbers).astype(np.int64)


def _cut(piece: Episodes, cuts: np.ndarray) -> Episodes:
    """End an episode at each row. What follows it, stored as its successor or not, belongs to another."""
    if not len(cuts):
        return piece
    ends = np.union1d(piece.ends, cuts)
    former, intact = piece.ends.searchsorted(ends), np.isin(ends, cuts, invert=True)
    timeout = piece.columns[schema.TIMEOUT].copy()
    timeout[cuts] |= ~piece.columns[schema.TERMINAL][cuts]
    return replace(
        piece,
        columns=piece.columns | {schema.TIMEOUT: timeout},
        ends=ends,
        final_observations={key: _spread(part, former, intact) for key, part in piece.final_observations.items()},
        known=piece.known[former] & intact,
    )


def _spread(
    final_observations: np.ndarray | LazyFrames, former: np.ndarray, intact: np.ndarray
) -> np.ndarray | LazyFrames:
    """Return `final_observations[former]`, with zeros where an episode's end is not `intact`."""
    if isinstance(final_observations, np.ndarray):
        spread = final_observations[former]
        spread[~intact] = 0
        return spread
    runs = [list(run) for _, run in groupby(range(len(former)), intact.__getitem__)]
    every = np.arange(len(final_observations))
    return joined(
        [
            final_observations.where(np.isin(every, former[run]))
            if intact[run[0]]
            else blank(final_observations, len(run))
            for run in runs
        ]
    )


def _without(piece: Episodes, kept_rows: np.ndarray) -> Episodes:
    if kept_rows.all():
        return piece
    kept = kept_rows[piece.ends]

    def chosen(parts: dict[schema.Key, Any], mask: np.ndarray) -> dict[schema.Key, Any]:
        return {key: part.where(mask) if isinstance(part, LazyFrames) else part[mask] for key, part in parts.items()}

    return replace(
        piece,
        observations=chosen(piece.observations, kept_rows),
        columns=chosen(piece.columns, kept_rows),
        ends=np.cumsum(piece.lengths()[kept]) - 1,
        final_observations=chosen(piece.final_observations, kept),
        known=piece.known[kept],
        texts=selected(piece.texts, kept_rows),
    )
