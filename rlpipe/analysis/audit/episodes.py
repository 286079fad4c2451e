"""Keep one record per episode, and find the faults that show only when all episodes are compared."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlpipe import schema
from rlpipe.analysis.audit import kinds
from rlpipe.analysis.audit.blocks import Block
from rlpipe.analysis.audit.findings import FaultLog
from rlpipe.data.repairs import source_ids
from rlpipe.schema import Episodes

_FLAGS = ("terminal", "unflagged", "at_will", "meant")
_RECORD = np.dtype(
    [("end", "i8"), *((name, "?") for name in _FLAGS), ("return", "f8"), ("count", "f8"), ("digest", "V12")]
)
_COUNTED_STEPS = 100
_JITTER = 0.1
"""How far the lengths of episodes that a clock ends may differ, as a share."""


@dataclass(frozen=True)
class EpisodeTable:
    """Describes how the episodes end. Each array has one entry per episode."""

    ends: np.ndarray
    terminal: np.ndarray
    cut: np.ndarray
    returns: np.ndarray | None
    time_limit: int | None
    ids: list[Any]
    """The source's own, which are None where it has none."""

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.ends, prepend=-1)


class EpisodeChecker:
    def __init__(self, faults: FaultLog) -> None:
        self.faults = faults
        self.records = bytearray()
        self.ids: list[Any] = []
        self.has_rewards = False
        self.after_terminal = self.walks_on = False

    def add(self, episodes: Episodes, block: Block) -> None:
        records = np.zeros(len(episodes.ends), _RECORD)
        records["end"], records["terminal"] = block.first + episodes.ends, block.terminal[episodes.ends]
        records["unflagged"], records["at_will"] = block.unflagged, block.at_will
        starts = episodes.ends + 1 - episodes.lengths()
        records["meant"], records["count"] = _terminals_are_meant(episodes, block, starts), _last_counts(block)
        if (rewards := episodes.columns.get(schema.REWARD)) is not None:
            with np.errstate(invalid="ignore"):
                records["return"] = np.add.reduceat(rewards, starts, dtype=np.float64)
            self.has_rewards = True
        digests = (
            hashlib.sha256(block.states[rows].tobytes() + block.actions[rows].tobytes()) for rows in episodes.spans()
        )
        records["digest"] = np.frombuffer(b"".join(digest.digest()[:12] for digest in digests), "V12")
        self.records += records.tobytes()
        ids = [self.ids[-1] if self.ids else None, *source_ids(episodes)]
        self.ids += ids[1:]

        seconds = np.flatnonzero(block.terminal & np.append(self.after_terminal, block.terminal[:-1]))
        split = np.roll(block.last, 1)[seconds]
        # Under an id of its own, a single step is a whole episode.
        same_id = np.array([ids[at] == ids[at + 1] for at in episodes.ends.searchsorted(seconds).tolist()], bool)
        split, seconds = split[same_id | ~split], seconds[same_id | ~split]
        for fault, rows in ((kinds.TERMINAL_RUN, seconds[split]), (kinds.WALKS_ON, seconds[~split])):
            self.faults.add(fault, block.first + np.concatenate([rows - 1, rows]))
        self.after_terminal = bool(block.terminal[-1])
        self.walks_on |= bool((block.terminal & ~block.last).any())

    def close(self, given_limit: int | None, recorded_limit: int | None) -> EpisodeTable:
        """Run the checks that need all episodes. Their lengths count the unflagged resets that were found."""
        faults, records = self.faults, np.frombuffer(self.records, _RECORD)
        ends, lengths, terminal = self._with_resets(records)
        if (lengths == 1).all():  # single decisions, as in a bandit's log
            faults.pop(kinds.TERMINAL_RUN)
        plausible = recorded_limit if recorded_limit and lengths.max(initial=0) <= recorded_limit else None
        limit = given_limit or plausible or _apparent_limit(lengths, terminal)
        if limit:  # a jump just when the time is up leaves no doubt
            jumps = faults.pop(kinds.JUMP)
            on_time = (jumps - np.r_[-1, ends][ends.searchsorted(jumps)]) % limit == 0
            faults.add(kinds.RESET, jumps[on_time])
            faults.add(kinds.JUMP, jumps[~on_time])
            ends, lengths, _ = self._with_resets(records)

        own_lengths = lengths[ends.searchsorted(records["end"])]
        guessed = not (given_limit or plausible)
        cut = _cut(records, own_lengths, limit, guessed=guessed)
        faults.add(kinds.CUT, records["end"][cut])
        if limit and guessed and records["at_will"].all() and lengths.max() > limit:
            limit = None  # a frequent length, but no limit
        if limit:
            overlong = lengths > limit * (1 + _JITTER * guessed)
            for end, length in zip(ends[overlong], lengths[overlong], strict=True):
                faults.add(kinds.OVERLONG.about(limit=limit), np.arange(end - length + limit, end, limit))
        if limit and not self.walks_on:  # an agent that stays at its goal has a terminal on its last step
            self._check_terminals_at(limit, records, own_lengths, guessed=guessed)

        copies = np.diff(records["end"], prepend=-1) > 1  # single steps repeat by chance
        copies[np.unique(records["digest"], return_index=True)[1]] = False
        faults.add(kinds.DUPLICATE, records["end"][np.flatnonzero(copies) - 1] + 1)
        returns = records["return"] if self.has_rewards else None
        return EpisodeTable(records["end"], records["terminal"], cut, returns, limit, self.ids)

    def _with_resets(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each episode's last row, its length and whether it ends in a terminal."""
        ends = np.union1d(records["end"], self.faults.of(kinds.RESET))
        return ends, np.diff(ends, prepend=-1), np.isin(ends, records["end"][records["terminal"]])

    def _check_terminals_at(self, limit: int, records: np.ndarray, lengths: np.ndarray, *, guessed: bool) -> None:
        """Report terminals at the time limit, if there are clearly more of them than on the steps just before."""
        terminal, reach = records["terminal"], max(1, limit // 10)
        rows = records["end"][at_limit := terminal & (lengths == limit)]
        by_chance = np.count_nonzero(terminal & (limit - reach <= lengths) & (lengths < limit)) / reach
        if len(rows) > 2 * by_chance + 3 * by_chance**0.5:
            sure = len(rows) == np.count_nonzero(lengths == limit) > 1
            fault = kinds.TERMINAL_AT_LIMIT.rated("error" if sure else "warning")
            counts = records["count"][at_limit]
            if (guessed and records["meant"][at_limit].all()) or (len(rows) > 1 and np.allclose(counts, counts[0])):
                fault = kinds.FIXED_DURATION
            self.faults.add(fault.about(limit=limit), rows)


def _last_counts(block: Block) -> np.ndarray | float:
    """Return where the columns that count steps stand at each episode's end, or NaN if the state has none."""
    rows = np.flatnonzero(~block.last)[:_COUNTED_STEPS]
    steps = block.states[rows + 1] - block.states[rows]
    counters = ((np.abs(steps - steps[:1]) < np.abs(steps[:1]) / 100).all(0)) & (len(rows) > 1)
    return block.states[block.last][:, counters].sum(1) if counters.any() else np.nan


def _terminals_are_meant(episodes: Episodes, block: Block, starts: np.ndarray) -> np.ndarray | bool:
    """Mark the episodes whose terminal says that the recorded task is over, and stands for no simulator's flag."""
    roles = episodes.metadata.get("columns")
    if isinstance(roles, dict) and roles.get("episode") and not (roles.get("terminal") or roles.get("not_terminal")):
        return True  # a table's reader has set them
    # A demonstration has no reward, or a single one as its verdict.
    rewarded = np.add.reduceat(~block.zero_reward, starts, dtype=np.int64)
    verdict = (rewarded == 1) & ~block.zero_reward[episodes.ends]
    return schema.REWARD not in episodes.columns or block.at_will & verdict


def _cut(records: np.ndarray, lengths: np.ndarray, limit: int | None, *, guessed: bool) -> np.ndarray:
    """Mark the episodes that stop with no terminal, sooner than the limit or other episodes show to be possible."""
    stopped = ~records["terminal"]
    enough = limit or max(lengths[~stopped].max(initial=0), lengths.max(initial=0) / 2)
    timeouts = lengths[stopped & ~records["unflagged"]]
    if guessed and len(timeouts):
        shorter = np.count_nonzero(timeouts < (1 - _JITTER) * (limit or lengths.max()))
        by_clock = len(np.unique(timeouts[np.abs(timeouts / np.median(timeouts) - 1) < _JITTER])) > 2
        if records["at_will"].all() or by_clock or shorter > max(3, len(timeouts) / 2):
            enough, limit = _shortest_demonstration(lengths[~records["unflagged"]]), None
        else:
            enough = np.where(records["unflagged"], enough, (1 - _JITTER) * enough)
    return stopped & ((lengths < enough) | (records["unflagged"] & (limit is None)))


def _shortest_demonstration(lengths: np.ndarray) -> float:
    """Return the least length that is usual among episodes that a person has ended."""
    lower, median = np.quantile(lengths, [0.25, 0.5], method="higher")
    if len(lengths) > 2 and np.count_nonzero(lengths < (1 - _JITTER) * median) <= max(1, len(lengths) // 20):
        return median / 2  # nearly all have one duration
    return median * min(1 / 3, (lower / median) ** 4)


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
