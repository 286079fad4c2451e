"""Check that the flags end episodes where the state jumps, and nowhere else."""

import numpy as np

from rlpipe.analysis.audit import kinds
from rlpipe.analysis.audit.blocks import Block
from rlpipe.analysis.audit.cycles import Cycles
from rlpipe.analysis.audit.dynamics import DynamicsModel, InitialStates, neighbour_anomaly
from rlpipe.analysis.audit.findings import FaultLog, describe_numbers, true_ranges
from rlpipe.analysis.audit.motion import Motion
from rlpipe.analysis.audit.wraps import Wraps

# Thresholds on a step's evidence: its anomaly over that of its neighbours, times its approach to an initial state.
_SMOOTH, _JUMP, _CERTAIN = 2, 8, 12
_MOST_APPROACH = 4
_OTHER_STARTS = 100


def check_boundaries(block: Block, faults: FaultLog) -> None:
    def mark(fault: kinds.Fault, rows: np.ndarray) -> None:
        faults.add(fault, block.first + rows)

    ends, filler = np.flatnonzero(block.last), _filler(block)
    real = block.finite & ~filler
    following = np.concatenate([block.states[1:], block.states[-1:] if block.following is None else block.following])
    paired = real & np.append(real[1:], block.following is not None)
    inside, stored, terminal = paired & ~block.last, block.known & real[ends], block.terminal[ends]
    blank = stored & ~block.final_observations.any(1)
    blank &= blank.any() and _is_fractional(block.states)
    stored &= ~blank
    chained = stored & paired[ends] & (block.final_observations == following[ends]).all(1)
    # Only the last of a run of terminals is followed by a reset. The run is a finding of its own.
    in_run = terminal & np.append(block.terminal[1:], False)[ends]

    wraps = Wraps.of(block.states, inside)
    after, finals = wraps.nearest(block.states, following), wraps.nearest(block.states[ends], block.final_observations)
    sizes = np.abs(after - block.states)
    flagged, sizes[~inside] = sizes[ends[paired[ends]]], 0
    sizes[ends[stored]] = np.abs(finals - block.states[ends])[stored]
    cycles = Cycles.of(block.states if real.all() or not real.any() else block.states[real], sizes, flagged)
    if (model := DynamicsModel.of(block.states, block.actions, after, np.flatnonzero(inside), cycles)) is None:
        faults.note(kinds.NO_DYNAMICS)
        mark(kinds.FILLER.rated("warning"), np.flatnonzero(filler))
        foreign = chained & ~in_run & _is_fractional(block.final_observations)
    else:
        detector, motion = _JumpDetector(block, model, after, inside, real), Motion(block, after, inside)
        steps = np.flatnonzero(inside & (detector.anomaly > _SMOOTH * detector.neighbour_anomaly))
        steps = steps[~motion.is_no_reset(steps)]
        steps = steps[detector.score(steps, after[steps])[0] >= _JUMP]
        ignored = motion.own_jumps(steps)
        evidence, like_reset = detector.score(steps, after[steps], ignored)
        if len(columns := np.flatnonzero((ignored[evidence < _JUMP] & motion.habits).any(0) if len(steps) else ())):
            faults.note(kinds.JUMPING_COLUMNS.about(columns=describe_numbers(columns, "column")))
        certain = like_reset & (evidence >= _CERTAIN)
        mark(kinds.RESET, steps[certain])
        mark(kinds.JUMP, steps[(evidence >= _JUMP) & ~certain])

        smooth = paired[ends] & (detector.score(ends, after[ends])[0] < _SMOOTH)
        # Beside a flag, a wrap may be the reset.
        smooth &= ~(cycles.wraps(block.states[ends], after[ends]) | (after[ends] != following[ends])).any(1)
        evidence = detector.score(ends, finals)[0] * motion.may_jump(ends, finals)
        # A successor from elsewhere, where the following row would have fitted, needs less evidence.
        foreign = stored & ((evidence >= _JUMP) | ((evidence >= _SMOOTH) & (chained | (smooth & block.unflagged))))
        flagged_ends = paired[ends] & ~in_run & ~block.unflagged
        split = smooth & flagged_ends
        split[split] = ~detector.fits_other_starts(ends[split])
        # A robot may begin where it has stopped. Two signs of that are enough.
        signs = ~motion.runs_on(ends[split]), motion.reaches_start(ends[split]), block.at_will[split]
        split[split] = np.sum(signs, axis=0) < 2
        mark(kinds.NO_RESET.about(flag="terminal"), ends[split & terminal])
        by_design = _is_one_recording(np.diff(ends, prepend=-1), smooth, flagged_ends & ~terminal)
        mark(kinds.ONE_RECORDING if by_design else kinds.NO_RESET.about(flag="timeout"), ends[split & ~terminal])

        edges = np.setdiff1d(np.flatnonzero(filler[:-1] != filler[1:]), ends[~block.unflagged])
        abrupt = ((detector.anomaly[edges] > _SMOOTH) & motion.may_jump(edges, after[edges])).any()
        whole_episodes = np.logical_and.reduceat(filler, motion.starts).any()
        fault = kinds.FILLER.rated("warning") if whole_episodes else kinds.REST_AT_ZERO
        mark(kinds.FILLER if abrupt else fault, np.flatnonzero(filler))
    mark(kinds.BLANK_SUCCESSOR, ends[blank & ~terminal])
    mark(kinds.FOREIGN_SUCCESSOR, ends[foreign & ~terminal])
    mark(kinds.FOREIGN_AFTER_TERMINAL, ends[foreign & terminal])
    mark(kinds.BROKEN_CHAIN, ends[block.unflagged & block.known & paired[ends] & ~foreign & ~chained & ~blank])


def _is_one_recording(lengths: np.ndarray, smooth: np.ndarray, timeouts: np.ndarray) -> bool:
    """Tell whether the timeouts only divide a process that goes on, into pieces of a fixed duration."""
    if np.count_nonzero(smooth & timeouts) < 3:
        return False
    regular = np.abs(lengths / np.median(lengths[timeouts]) - 1) < 0.1
    return bool((smooth & regular)[timeouts].mean() >= 0.8)


class _JumpDetector:
    """Scores how much a step looks like a reset."""

    def __init__(
        self, block: Block, model: DynamicsModel, after: np.ndarray, inside: np.ndarray, real: np.ndarray
    ) -> None:
        starts = np.flatnonzero(np.roll(block.last, 1) & inside)
        states = block.states if real.all() else block.states[real]
        self.block, self.model, self.first_rows = block, model, starts
        self.starts = InitialStates.of(block.states[starts] if len(starts) else states, states)
        self.anomaly = model.anomaly(block.states, block.actions, after)
        self.neighbour_anomaly = neighbour_anomaly(self.anomaly, inside)

    def score(
        self, rows: np.ndarray, successors: np.ndarray, ignored: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the evidence that each successor is a jump, and whether it looks like a reset, not a sensor fault."""
        states = self.block.states[rows]
        anomaly = self.model.anomaly(states, self.block.actions[rows], successors, ignored)
        isolated, wraps = anomaly / self.neighbour_anomaly[rows], self.model.cycles.wraps(states, successors)
        successors = np.where(wraps if ignored is None else wraps | ignored, states, successors)
        approach = self.starts.approach(states, successors)
        broad = (np.abs(self.model.changes(states, successors)) > 3).mean(1) > 0.5
        return isolated * (approach - 1).clip(1, _MOST_APPROACH), broad | (approach > 2)

    def fits_other_starts(self, ends: np.ndarray) -> np.ndarray:
        """Mark the ends after which another episode's start would look smooth too, so that their own proves nothing."""
        fits = np.zeros(len(ends), bool)
        for start in self.first_rows[:: len(self.first_rows) // _OTHER_STARTS + 1]:
            if len(rows := np.flatnonzero(~fits & (ends + 1 != start))):
                fits[rows] = self.score(ends[rows], self.block.states[np.full(len(rows), start)])[0] < _SMOOTH
        return fits


def _filler(block: Block) -> np.ndarray:
    """Mark the rows of zeros. Where states are whole numbers, 0 is an ordinary one."""
    blank = ~block.states.any(1) & block.finite
    if not block.states.shape[1] or not blank.any():
        return np.zeros(len(block), bool)
    fractional = _is_fractional(block.states)
    filler = blank & ~block.actions.any(1) & block.zero_reward & (fractional or _is_fractional(block.actions))
    if fractional and block.states.shape[1] > 2:
        for start, stop in zip(*true_ranges(blank), strict=True):
            filler[start:stop] |= stop - start > 1
    return filler


def _is_fractional(values: np.ndarray) -> bool:
    return bool((values != np.round(values)).any())
