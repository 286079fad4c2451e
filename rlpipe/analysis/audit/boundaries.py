"""Compare where the flags end episodes with where the state jumps."""

import numpy as np

from rlpipe.analysis.audit import findings
from rlpipe.analysis.audit.findings import Marks, runs
from rlpipe.analysis.audit.motion import Motion, Starts, surroundings
from rlpipe.analysis.audit.walks import Walk

# Bounds on a step's evidence: its surprise over that of its neighbours, times its approach to a start.
_SMOOTH, _JUMP, _SURE = 2, 8, 12
_MOST_APPROACH = 4


def check_boundaries(walk: Walk, marks: Marks) -> None:
    def mark(fault: findings.Fault, rows: np.ndarray) -> None:
        marks.add(fault, walk.first + rows)

    ends, filler = np.flatnonzero(walk.last), _filler(walk)
    real = walk.sound & ~filler
    after = np.concatenate([walk.states[1:], walk.states[-1:] if walk.following is None else walk.following])
    paired = real & np.append(real[1:], walk.following is not None)
    inside, stored, terminal = paired & ~walk.last, walk.known & real[ends], walk.terminal[ends]
    blank = stored & ~walk.final_observations.any(1)
    blank &= blank.any() and _is_fractional(walk.states)
    stored &= ~blank
    chained = stored & paired[ends] & (walk.final_observations == after[ends]).all(1)
    # Only the last of a run of terminals is followed by a reset. The run is a finding of its own.
    in_run = terminal & np.append(walk.terminal[1:], False)[ends]

    judge = _Judge.of(walk, after, inside, real)
    if judge is None:
        marks.note(findings.NO_MOTION)
        mark(findings.FILLER.rated("warning"), np.flatnonzero(filler))
        foreign = chained & ~in_run & _is_fractional(walk.final_observations)
    else:
        steps = np.flatnonzero(inside & (judge.surprise > _SMOOTH * judge.surroundings))
        evidence, like_reset = judge.weigh(steps, after[steps])
        sure = like_reset & (evidence >= _SURE)
        mark(findings.RESET, steps[sure])
        mark(findings.JUMP, steps[(evidence >= _JUMP) & ~sure])

        smooth = paired[ends] & (judge.weigh(ends, after[ends])[0] < _SMOOTH)
        evidence = judge.weigh(ends, walk.final_observations)[0]
        # A successor from elsewhere, where the following row would have fitted, needs less evidence.
        foreign = stored & ((evidence >= _JUMP) | ((evidence >= _SMOOTH) & (chained | (smooth & walk.unflagged))))
        for flag, which in (("terminal", terminal), ("timeout", ~terminal)):
            mark(findings.NO_RESET.about(flag=flag), ends[smooth & which & ~in_run & ~walk.unflagged])

        edges = np.flatnonzero(filler[:-1] != filler[1:])
        abrupt = (judge.surprise[np.setdiff1d(edges, ends[~walk.unflagged])] > _SMOOTH).any()
        mark(findings.FILLER.rated("error" if abrupt else "warning"), np.flatnonzero(filler))
    mark(findings.BLANK_SUCCESSOR, ends[blank & ~terminal])
    mark(findings.FOREIGN_SUCCESSOR, ends[foreign & ~terminal])
    mark(findings.FOREIGN_AFTER_TERMINAL, ends[foreign & terminal])
    mark(findings.BROKEN_CHAIN, ends[walk.unflagged & walk.known & paired[ends] & ~foreign & ~chained & ~blank])


class _Judge:
    def __init__(self, walk: Walk, after: np.ndarray, inside: np.ndarray, motion: Motion, starts: Starts) -> None:
        self.walk, self.motion, self.starts = walk, motion, starts
        self.surprise = motion.surprise(walk.states, walk.actions, after)
        self.surroundings = surroundings(self.surprise, inside)

    @classmethod
    def of(cls, walk: Walk, after: np.ndarray, inside: np.ndarray, real: np.ndarray) -> "_Judge | None":
        if (motion := Motion.of(walk.states, walk.actions, np.flatnonzero(inside))) is None:
            return None
        starts = np.flatnonzero(np.roll(walk.last, 1) & inside)
        states = walk.states if real.all() else walk.states[real]
        return cls(walk, after, inside, motion, Starts.of(walk.states[starts] if len(starts) else states, states))

    def weigh(self, rows: np.ndarray, successors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the evidence that each successor is a jump, and whether that is a reset's and not one sensor's."""
        states = self.walk.states[rows]
        isolated = self.motion.surprise(states, self.walk.actions[rows], successors) / self.surroundings[rows]
        approach = self.starts.approach(states, successors)
        broad = (np.abs(self.motion.changes(states, successors)) > 3).mean(1) > 0.5
        return isolated * (approach - 1).clip(1, _MOST_APPROACH), broad | (approach > 2)


def _filler(walk: Walk) -> np.ndarray:
    """Mark the rows of zeros. Where states are whole numbers, 0 is an ordinary one."""
    blank = ~walk.states.any(1) & walk.sound
    if not walk.states.shape[1] or not blank.any():
        return np.zeros(len(walk), bool)
    fractional = _is_fractional(walk.states)
    filler = blank & ~walk.actions.any(1) & walk.unpaid & (fractional or _is_fractional(walk.actions))
    if fractional and walk.states.shape[1] > 2:
        for start, stop in zip(*runs(blank), strict=True):
            filler[start:stop] |= stop - start > 1
    return filler


def _is_fractional(values: np.ndarray) -> bool:
    return bool((values != np.round(values)).any())
