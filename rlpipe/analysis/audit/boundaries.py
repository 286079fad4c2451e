"""Check that the flags end episodes where the state jumps, and nowhere else."""

import numpy as np

from rlpipe.analysis.audit import findings
from rlpipe.analysis.audit.blocks import Block
from rlpipe.analysis.audit.cycles import Cycles
from rlpipe.analysis.audit.dynamics import DynamicsModel, InitialStates, neighbour_anomaly
from rlpipe.analysis.audit.findings import FaultLog, true_ranges

# Thresholds on a step's evidence: its anomaly over that of its neighbours, times its approach to an initial state.
_SMOOTH, _JUMP, _CERTAIN = 2, 8, 12
_MOST_APPROACH = 4


def check_boundaries(block: Block, faults: FaultLog) -> None:
    def mark(fault: findings.Fault, rows: np.ndarray) -> None:
        faults.add(fault, block.first + rows)

    ends, filler = np.flatnonzero(block.last), _filler(block)
    real = block.finite & ~filler
    after = np.concatenate([block.states[1:], block.states[-1:] if block.following is None else block.following])
    paired = real & np.append(real[1:], block.following is not None)
    inside, stored, terminal = paired & ~block.last, block.known & real[ends], block.terminal[ends]
    blank = stored & ~block.final_observations.any(1)
    blank &= blank.any() and _is_fractional(block.states)
    stored &= ~blank
    chained = stored & paired[ends] & (block.final_observations == after[ends]).all(1)
    # Only the last of a run of terminals is followed by a reset. The run is a finding of its own.
    in_run = terminal & np.append(block.terminal[1:], False)[ends]

    sizes = np.abs(after - block.states)
    flagged, sizes[~inside] = sizes[ends[paired[ends]]], 0
    sizes[ends[stored]] = np.abs(block.final_observations - block.states[ends])[stored]
    cycles = Cycles.of(block.states if real.all() or not real.any() else block.states[real], sizes, flagged)
    if (model := DynamicsModel.of(block.states, block.actions, np.flatnonzero(inside), cycles)) is None:
        faults.note(findings.NO_DYNAMICS)
        mark(findings.FILLER.rated("warning"), np.flatnonzero(filler))
        foreign = chained & ~in_run & _is_fractional(block.final_observations)
    else:
        detector = _JumpDetector(block, model, after, inside, real)
        steps = np.flatnonzero(inside & (detector.anomaly > _SMOOTH * detector.neighbour_anomaly))
        evidence, like_reset = detector.score(steps, after[steps])
        certain = like_reset & (evidence >= _CERTAIN)
        mark(findings.RESET, steps[certain])
        mark(findings.JUMP, steps[(evidence >= _JUMP) & ~certain])

        smooth = paired[ends] & (detector.score(ends, after[ends])[0] < _SMOOTH)
        smooth &= ~cycles.wraps(block.states[ends], after[ends]).any(1)  # beside a flag, a wrap may be the reset
        evidence = detector.score(ends, block.final_observations)[0]
        # A successor from elsewhere, where the following row would have fitted, needs less evidence.
        foreign = stored & ((evidence >= _JUMP) | ((evidence >= _SMOOTH) & (chained | (smooth & block.unflagged))))
        for flag, which in (("terminal", terminal), ("timeout", ~terminal)):
            mark(findings.NO_RESET.about(flag=flag), ends[smooth & which & ~in_run & ~block.unflagged])

        edges = np.flatnonzero(filler[:-1] != filler[1:])
        abrupt = (detector.anomaly[np.setdiff1d(edges, ends[~block.unflagged])] > _SMOOTH).any()
        mark(findings.FILLER.rated("error" if abrupt else "warning"), np.flatnonzero(filler))
    mark(findings.BLANK_SUCCESSOR, ends[blank & ~terminal])
    mark(findings.FOREIGN_SUCCESSOR, ends[foreign & ~terminal])
    mark(findings.FOREIGN_AFTER_TERMINAL, ends[foreign & terminal])
    mark(findings.BROKEN_CHAIN, ends[block.unflagged & block.known & paired[ends] & ~foreign & ~chained & ~blank])


class _JumpDetector:
    """Scores how much a step looks like a reset."""

    def __init__(
        self, block: Block, model: DynamicsModel, after: np.ndarray, inside: np.ndarray, real: np.ndarray
    ) -> None:
        starts = np.flatnonzero(np.roll(block.last, 1) & inside)
        states = block.states if real.all() else block.states[real]
        self.block, self.model = block, model
        self.starts = InitialStates.of(block.states[starts] if len(starts) else states, states)
        self.anomaly = model.anomaly(block.states, block.actions, after)
        self.neighbour_anomaly = neighbour_anomaly(self.anomaly, inside)

    def score(self, rows: np.ndarray, successors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the evidence that each successor is a jump, and whether it looks like a reset, not a sensor fault."""
        states = self.block.states[rows]
        isolated = self.model.anomaly(states, self.block.actions[rows], successors) / self.neighbour_anomaly[rows]
        successors = np.where(self.model.cycles.wraps(states, successors), states, successors)
        approach = self.starts.approach(states, successors)
        broad = (np.abs(self.model.changes(states, successors)) > 3).mean(1) > 0.5
        return isolated * (approach - 1).clip(1, _MOST_APPROACH), broad | (approach > 2)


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
