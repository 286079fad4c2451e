"""Keep one record per episode, and find the faults that show only when all episodes are compared."""

import hashlib
from dataclasses import dataclass

import numpy as np

from rlpipe import schema
from rlpipe.analysis.audit import findings
from rlpipe.analysis.audit.blocks import Block
from rlpipe.analysis.audit.findings import FaultLog
from rlpipe.schema import Episodes

_RECORD = np.dtype([("end", "i8"), ("terminal", "?"), ("unflagged", "?"), ("return", "f8"), ("digest", "V12")])


@dataclass(frozen=True)
class EpisodeTable:
    """Describes how the episodes end. Each array has one entry per episode."""

    ends: np.ndarray
    terminal: np.ndarray
    cut: np.ndarray
    returns: np.ndarray | None
    time_limit: int | None

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.ends, prepend=-1)


class EpisodeChecker:
    def __init__(self, faults: FaultLog) -> None:
        self.faults = faults
        self.records = bytearray()
        self.has_rewards = False
        self.after_terminal = self.walks_on = False

    def add(self, episodes: Episodes, block: Block) -> None:
        records = np.zeros(len(episodes.ends), _RECORD)
        records["end"], records["terminal"] = block.first + episodes.ends, block.terminal[episodes.ends]
        records["unflagged"] = block.unflagged
        if (rewards := episodes.columns.get(schema.REWARD)) is not None:
            with np.errstate(invalid="ignore"):
                records["return"] = np.add.reduceat(rewards, episodes.ends + 1 - episodes.lengths(), dtype=np.float64)
            self.has_rewards = True
        digests = (
            hashlib.sha256(block.states[rows].tobytes() + block.actions[rows].tobytes()) for rows in episodes.spans()
        )
        records["digest"] = np.frombuffer(b"".join(digest.digest()[:12] for digest in digests), "V12")
        self.records += records.tobytes()

        seconds = np.flatnonzero(block.terminal & np.append(self.after_terminal, block.terminal[:-1]))
        split = np.roll(block.last, 1)[seconds]
        for fault, rows in ((findings.TERMINAL_RUN, seconds[split]), (findings.WALKS_ON, seconds[~split])):
            self.faults.add(fault, block.first + np.concatenate([rows - 1, rows]))
        self.after_terminal = bool(block.terminal[-1])
        self.walks_on |= bool((block.terminal & ~block.last).any())

    def close(self, given_limit: int | None, recorded_limit: int | None) -> EpisodeTable:
        """Run the checks that need all episodes. Their lengths count the unflagged resets that were found."""
        faults, records = self.faults, np.frombuffer(self.records, _RECORD)
        ends, lengths, terminal = self._with_resets(records)
        plausible = recorded_limit if recorded_limit and lengths.max(initial=0) <= recorded_limit else None
        limit = given_limit or plausible or _apparent_limit(lengths, terminal)
        if limit:  # a jump just when the time is up leaves no doubt
            jumps = faults.pop(findings.JUMP)
            on_time = (jumps - np.r_[-1, ends][ends.searchsorted(jumps)]) % limit == 0
            faults.add(findings.RESET, jumps[on_time])
            faults.add(findings.JUMP, jumps[~on_time])
            ends, lengths, _ = self._with_resets(records)

        own_lengths = lengths[ends.searchsorted(records["end"])]
        cut = _cut(records, own_lengths, limit, guessed=not (given_limit or plausible))
        faults.add(findings.CUT, records["end"][cut])
        if limit:
            for end, length in zip(ends[lengths > limit], lengths[lengths > limit], strict=True):
                faults.add(findings.OVERLONG.about(limit=limit), np.arange(end - length + limit, end, limit))
        if limit and not self.walks_on:  # an agent that stays at its goal has a terminal on its last step
            self._check_terminals_at(limit, records["end"], own_lengths, records["terminal"])

        copies = np.diff(records["end"], prepend=-1) > 1  # single steps repeat by chance
        copies[np.unique(records["digest"], return_index=True)[1]] = False
        faults.add(findings.DUPLICATE, records["end"][np.flatnonzero(copies) - 1] + 1)
        return EpisodeTable(
            records["end"], records["terminal"], cut, records["return"] if self.has_rewards else None, limit
        )

    def _with_resets(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each episode's last row, its length and whether it ends in a terminal."""
        ends = np.union1d(records["end"], self.faults.of(findings.RESET))
        return ends, np.diff(ends, prepend=-1), np.isin(ends, records["end"][records["terminal"]])

    def _check_terminals_at(self, limit: int, ends: np.ndarray, lengths: np.ndarray, terminal: np.ndarray) -> None:
        """Report terminals at the time limit, if there are clearly more of them than on the steps just before."""
        rows, reach = ends[terminal & (lengths == limit)], max(1, limit // 10)
        by_chance = np.count_nonzero(terminal & (limit - reach <= lengths) & (lengths < limit)) / reach
        if len(rows) > 2 * by_chance + 3 * by_chance**0.5:
            sure = len(rows) == np.count_nonzero(lengths == limit) > 1
            self.faults.add(findings.TERMINAL_AT_LIMIT.about(limit=limit).rated("error" if sure else "warning"), rows)


def _cut(records: np.ndarray, lengths: np.ndarray, limit: int | None, *, guessed: bool) -> np.ndarray:
    """Mark the episodes that stop with no terminal, sooner than the limit or other episodes show to be possible."""
    stopped = ~records["terminal"]
    enough = limit or max(lengths[~stopped].max(initial=0), lengths.max(initial=0) / 2)
    timeouts = lengths[stopped & ~records["unflagged"]]
    if guessed and np.count_nonzero(timeouts < (limit or lengths.max(initial=0))) > max(3, len(timeouts) / 2):
        enough, limit = np.median(timeouts) / 3, None  # someone stopped each at will, as in demonstrations
    return stopped & ((lengths < enough) | (records["unflagged"] & (limit is None)))


def _apparent_limit(lengths: np.ndarray, terminal: np.ndarray) -> int | None:
    """Guess the time limit: a frequent length that few episodes exceed. Round numbers need less evidence."""
    values, counts = np.unique(lengths, return_counts=True)
    longer = len(lengths) - np.cumsum(counts)
    for index in np.argsort(-counts, kind="stable"):
        length, count = int(values[index]), int(counts[index])
        if length == 1 or longer[index] >= count:
            continue
        nearby = counts[(np.abs(values - length) <= max(1, length // 10)) & (values != length)].max(initial=0)
        is_peak = count > 1 and (length % 50 == 0 or 4 * count >= len(lengths) or count > 4 + 3 * nearby)
        if is_peak or (length % 100 == 0 and not terminal[lengths == length].all()):
            return length
    return None
