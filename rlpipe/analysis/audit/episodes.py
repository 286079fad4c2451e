"""One line per episode, and the faults that show only beside all the others."""

import hashlib
from dataclasses import dataclass

import numpy as np

from rlpipe import schema
from rlpipe.analysis.audit import findings
from rlpipe.analysis.audit.findings import Marks
from rlpipe.analysis.audit.walks import Walk
from rlpipe.schema import Episodes

_LINE = np.dtype([("end", "i8"), ("terminal", "?"), ("unflagged", "?"), ("return", "f8"), ("digest", "V12")])


@dataclass(frozen=True)
class Ledger:
    """Each array has one entry per episode."""

    ends: np.ndarray
    terminal: np.ndarray
    cut: np.ndarray
    returns: np.ndarray | None
    time_limit: int | None

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.ends, prepend=-1)


class Bookkeeper:
    def __init__(self, marks: Marks) -> None:
        self.marks = marks
        self.lines = bytearray()
        self.has_rewards = False
        self.after_terminal = self.walks_on = False

    def add(self, piece: Episodes, walk: Walk) -> None:
        lines = np.zeros(len(piece.ends), _LINE)
        lines["end"], lines["terminal"] = walk.first + piece.ends, walk.terminal[piece.ends]
        lines["unflagged"] = walk.unflagged
        if (rewards := piece.columns.get(schema.REWARD)) is not None:
            with np.errstate(invalid="ignore"):
                lines["return"] = np.add.reduceat(rewards, piece.ends + 1 - piece.lengths(), dtype=np.float64)
            self.has_rewards = True
        digests = (hashlib.sha256(walk.states[rows].tobytes() + walk.actions[rows].tobytes()) for rows in piece.spans())
        lines["digest"] = np.frombuffer(b"".join(digest.digest()[:12] for digest in digests), "V12")
        self.lines += lines.tobytes()

        seconds = np.flatnonzero(walk.terminal & np.append(self.after_terminal, walk.terminal[:-1]))
        split = np.roll(walk.last, 1)[seconds]
        for fault, rows in ((findings.TERMINAL_RUN, seconds[split]), (findings.WALKS_ON, seconds[~split])):
            self.marks.add(fault, walk.first + np.concatenate([rows - 1, rows]))
        self.after_terminal = bool(walk.terminal[-1])
        self.walks_on |= bool((walk.terminal & ~walk.last).any())

    def close(self, given_limit: int | None, recorded_limit: int | None) -> Ledger:
        """Lengths are judged as they would be with the resets that were found."""
        marks, lines = self.marks, np.frombuffer(self.lines, _LINE)
        ends, lengths, terminal = self._with_resets(lines)
        plausible = recorded_limit if recorded_limit and lengths.max(initial=0) <= recorded_limit else None
        limit = given_limit or plausible or _apparent_limit(lengths, terminal)
        if limit:  # a jump just when the time is up leaves no doubt
            jumps = marks.pop(findings.JUMP)
            on_time = (jumps - np.r_[-1, ends][ends.searchsorted(jumps)]) % limit == 0
            marks.add(findings.RESET, jumps[on_time])
            marks.add(findings.JUMP, jumps[~on_time])
            ends, lengths, _ = self._with_resets(lines)

        own_lengths = lengths[ends.searchsorted(lines["end"])]
        cut = _cut(lines, own_lengths, limit, guessed=not (given_limit or plausible))
        marks.add(findings.CUT, lines["end"][cut])
        if limit:
            for end, length in zip(ends[lengths > limit], lengths[lengths > limit], strict=True):
                marks.add(findings.OVERLONG.about(limit=limit), np.arange(end - length + limit, end, limit))
        if limit and not self.walks_on:  # an agent that stays at its goal has a terminal on its last step
            self._check_terminals_at(limit, lines["end"], own_lengths, lines["terminal"])

        copies = np.diff(lines["end"], prepend=-1) > 1  # single steps repeat by chance
        copies[np.unique(lines["digest"], return_index=True)[1]] = False
        marks.add(findings.DUPLICATE, lines["end"][np.flatnonzero(copies) - 1] + 1)
        return Ledger(lines["end"], lines["terminal"], cut, lines["return"] if self.has_rewards else None, limit)

    def _with_resets(self, lines: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each episode's last row, its length and whether it ends in a terminal."""
        ends = np.union1d(lines["end"], self.marks.of(findings.RESET))
        return ends, np.diff(ends, prepend=-1), np.isin(ends, lines["end"][lines["terminal"]])

    def _check_terminals_at(self, limit: int, ends: np.ndarray, lengths: np.ndarray, terminal: np.ndarray) -> None:
        """A task may end on its last step by chance, as often as on each of the steps before."""
        rows, reach = ends[terminal & (lengths == limit)], max(1, limit // 10)
        by_chance = np.count_nonzero(terminal & (limit - reach <= lengths) & (lengths < limit)) / reach
        if len(rows) > 2 * by_chance + 3 * by_chance**0.5:
            sure = len(rows) == np.count_nonzero(lengths == limit) > 1
            self.marks.add(findings.TERMINAL_AT_LIMIT.about(limit=limit).rated("error" if sure else "warning"), rows)


def _cut(lines: np.ndarray, lengths: np.ndarray, limit: int | None, *, guessed: bool) -> np.ndarray:
    """Mark the episodes that stop with no terminal, sooner than the limit or other episodes show to be possible."""
    stopped = ~lines["terminal"]
    enough = limit or max(lengths[~stopped].max(initial=0), lengths.max(initial=0) / 2)
    timeouts = lengths[stopped & ~lines["unflagged"]]
    if guessed and np.count_nonzero(timeouts < (limit or lengths.max(initial=0))) > max(3, len(timeouts) / 2):
        enough, limit = np.median(timeouts) / 3, None  # someone stopped each at will, as in demonstrations
    return stopped & ((lengths < enough) | (lines["unflagged"] & (limit is None)))


def _apparent_limit(lengths: np.ndarray, terminal: np.ndarray) -> int | None:
    """Return a length at which episodes pile up, and which fewer outlast. People choose round limits."""
    values, counts = np.unique(lengths, return_counts=True)
    outlasting = len(lengths) - np.cumsum(counts)
    for index in np.argsort(-counts, kind="stable"):
        length, count = int(values[index]), int(counts[index])
        if length == 1 or outlasting[index] >= count:
            continue
        nearby = counts[(np.abs(values - length) <= max(1, length // 10)) & (values != length)].max(initial=0)
        piled = count > 1 and (length % 50 == 0 or 4 * count >= len(lengths) or count > 4 + 3 * nearby)
        if piled or (length % 100 == 0 and not terminal[lengths == length].all()):
            return length
    return None
