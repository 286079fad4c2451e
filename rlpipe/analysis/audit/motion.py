"""Judge steps by how the state moves around them: at rest, on its way, or in a jump."""

from functools import cached_property

import numpy as np

from rlpipe.analysis.audit.blocks import Block, sample

_REACH = 3
"""The steps on each side that give the velocity."""
_SLIGHT, _NOISY = 0.1, 0.15
"""A step that is too small for a reset, and the usual step of a noisy column, as shares of an episode's range."""
_AT_REST = 0.25
"""A share of the mean speed."""
_MOST_SKIPPED = 15
_MOST_STARTS = 200


class Motion:
    """The steps of a block. `after` has each row's successor, and `inside` marks the steps within episodes."""

    def __init__(self, block: Block, after: np.ndarray, inside: np.ndarray) -> None:
        self.block, self.after, self.inside = block, after, inside
        self.starts = np.flatnonzero(np.roll(block.last, 1))
        self.rows = sample(np.flatnonzero(inside))
        ranges = np.maximum.reduceat(block.states, self.starts) - np.minimum.reduceat(block.states, self.starts)
        self.range = np.average(ranges, axis=0, weights=np.diff(self.starts, append=len(block)))
        sizes = np.abs(self._steps(self.rows))
        self.usual = usual = np.quantile(sizes, 0.9, axis=0)
        smooth = (self.range > 0) & (usual <= _NOISY * self.range)
        self.is_smooth = 2 * smooth.sum() >= np.count_nonzero(self.range)
        self.weights = np.divide(1, self.range, out=np.zeros_like(self.range), where=smooth)
        # A joint that mostly stands still has its usual step in the few that it makes.
        moves = [np.median(own[own > 0]) if np.count_nonzero(own) >= 5 else 0 for own in sizes.T]
        self.least_jump = np.maximum(_SLIGHT * self.range, 3 * np.maximum(usual, moves))

    def jumps(self, rows: np.ndarray) -> np.ndarray:
        """Mark the columns that jump in each step."""
        return np.abs(self._steps(rows)) > self.least_jump

    def may_jump(self, rows: np.ndarray, successors: np.ndarray) -> np.ndarray:
        """Mark the successors that are far enough from their rows to be of another episode."""
        states = self.block.states[rows].astype(np.float64)
        jumps = np.abs(successors - states) > self.least_jump
        possible = jumps.any(1) | (not self.is_smooth)
        if not possible.any() or 4 * len(self._integrals[0]) < np.count_nonzero(self.range):
            return possible
        # In an impact the velocities jump, and the positions still follow them.
        positions, velocities, durations = self._integrals
        moves = np.sort([states[:, velocities] * durations, successors[:, velocities] * durations], axis=0)
        steps, slack = (successors - states)[:, positions], self.usual[positions] / 2
        follow = ((moves[0] - slack <= steps) & (steps <= moves[1] + slack)).all(1)
        others = np.delete(jumps, velocities, axis=1).any(1)  # they may be velocities of what is not observed
        return possible & ~(follow & (~others | jumps[:, velocities].any(1)))

    def is_no_reset(self, rows: np.ndarray) -> np.ndarray:
        """Mark the steps that are slight, or that go on along the path, as when the recorder stalls for a moment."""
        steps, velocity = self._steps(rows) * self.weights, np.add(*self._velocities(rows)) / 2
        along = _cosine(steps, velocity) > 0.9
        skips = along & (np.linalg.norm(steps, axis=1) < _MOST_SKIPPED * np.linalg.norm(velocity, axis=1))
        return ~self.may_jump(rows, self.after[rows]) | (skips & self.is_smooth & self._has_momentum)

    def runs_on(self, rows: np.ndarray) -> np.ndarray:
        """Mark the steps across which a motion continues. A robot that rests on either side shows nothing."""
        if not self.is_smooth:
            return np.ones(len(rows), bool)
        before, after = self._velocities(rows)
        slowest = _AT_REST * np.linalg.norm(self._sampled[0], axis=1).mean()
        moving = np.minimum(np.linalg.norm(before, axis=1), np.linalg.norm(after, axis=1)) > slowest
        if self._has_momentum:
            across = self._steps(rows) * self.weights
            moving &= (_cosine(before, after) > 0) & (np.linalg.norm(across, axis=1) > slowest / 2)
        return moving

    def reaches_start(self, rows: np.ndarray) -> np.ndarray:
        """Mark the steps that lead to where a quarter of the episodes begin, such as a robot's home pose."""
        found, successors = np.zeros(len(rows)), self.after[rows]
        starts = self.starts[:: len(self.starts) // _MOST_STARTS + 1]
        for start in starts if len(rows) else ():
            far = np.abs(successors - self.block.states[start]) * self.weights > _SLIGHT
            found += (rows + 1 != start) & (3 * far.sum(1) <= np.count_nonzero(self.weights))
        return 4 * found >= max(1, len(starts) - 1)

    def own_jumps(self, rows: np.ndarray) -> np.ndarray:
        """Mark the columns that have a reason of their own to jump in each step."""
        jumps = self.jumps(rows)
        if not jumps.any():
            return jumps
        # A clock starts again from its lowest value. Written as HHMM, it also skips a little each hour.
        lowest, slight = self.block.states.min(0), np.ptp(self.block.states, axis=0) / 20
        clocks = self._clocks & ((self.after[rows] - lowest < slight) | (np.abs(self._steps(rows)) < slight))
        others = jumps & ~clocks
        explained = self._are_few(others) & (~others | self.habits | self._commanded(rows)).all(1)
        return jumps & (clocks | explained[:, None])

    def _commanded(self, rows: np.ndarray) -> np.ndarray:
        """Mark the columns that move towards the position that the action asks for."""
        found, steps = np.zeros((len(rows), len(self.range)), bool), self._steps(rows)
        for action, column in followers(self.block).items():
            asked = self.block.actions[rows, action] - self.block.states[rows, column]
            found[:, column] = np.abs(asked - steps[:, column]) <= np.abs(asked) - np.abs(steps[:, column]) / 2
        return found

    def _are_few(self, jumps: np.ndarray) -> np.ndarray:
        """Mark the steps in which most columns do not jump."""
        varied = np.count_nonzero(self.range)
        return jumps.sum(1) <= max(varied // 3, min(1, varied - 1))

    @cached_property
    def _clocks(self) -> np.ndarray:
        """Mark the columns that only rise until they start again. A step counter differs: episodes begin at its 0."""
        steps, states = self._steps(self.rows), self.block.states
        falls = (steps < 0) & (steps >= -self.least_jump)
        late = states[self.starts].max(0) - states.min(0) > np.ptp(states, axis=0) / 20
        return late & ~falls.any(0) & ((steps > 0).sum(0) > 10 * (steps < 0).sum(0))

    @cached_property
    def habits(self) -> np.ndarray:
        """Mark the columns that jump by themselves in most episodes, as a gripper does."""
        rows = np.flatnonzero(self.inside & (np.abs(self.after - self.block.states) > self.least_jump).any(1))
        jumps = self.jumps(rows)
        jumps &= self._are_few(jumps)[:, None]
        episodes = [len(np.unique(self.starts.searchsorted(rows[own], "right"))) for own in jumps.T]
        return (jumps.sum(0) >= 3) & (2 * np.array(episodes) >= len(self.starts))

    @cached_property
    def _integrals(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the columns that are positions, the column of each one's velocity, and the duration of a step."""
        steps = self._steps(self.rows)
        middles = self.block.states[self.rows] + steps / 2
        products, squares = steps.T @ middles, np.einsum("ij,ij->j", middles, middles)
        scales = np.sqrt(np.outer(np.einsum("ij,ij->j", steps, steps), squares))
        fits = np.abs(products) / np.where(scales > 0, scales, 1) * (np.ptp(middles, axis=0) > 0)
        positions = np.flatnonzero(fits.max(1) > 0.9)
        velocities = fits.argmax(1)[positions]
        return positions, velocities, products[positions, velocities] / squares[velocities]

    @cached_property
    def _sampled(self) -> tuple[np.ndarray, np.ndarray]:
        return self._velocities(self.rows)

    @cached_property
    def _has_momentum(self) -> bool:
        before, after = self._sampled
        speeds = np.linalg.norm(before, axis=1) + np.linalg.norm(after, axis=1)
        return bool(speeds @ _cosine(before, after) > 0.5 * speeds.sum())

    def _steps(self, rows: np.ndarray) -> np.ndarray:
        return self.after[rows].astype(np.float64) - self.block.states[rows]

    def _velocities(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean step before each of the steps and after it, in episodes' ranges."""

        def mean_step(direction: int) -> np.ndarray:
            near = (rows[:, None] + direction * np.arange(1, _REACH + 1)).clip(0, len(self.block) - 1)
            counted = self.inside[near] & (near != rows[:, None])
            return (self._steps(near) * counted[..., None]).sum(1) / counted.sum(1).clip(1)[:, None] * self.weights

        return mean_step(-1), mean_step(1)


def followers(block: Block) -> dict[int, int]:
    """Return the columns of the action that are target positions, each with the column of the state that follows."""
    rows = sample(np.flatnonzero(block.finite))
    if not (len(rows) and block.states.shape[1]):
        return {}
    states, found = block.states[rows].astype(np.float64), {}
    for action, targets in enumerate(block.actions[rows].astype(np.float64).T[: states.shape[1] * 2]):
        errors = np.abs(states - targets[:, None]).mean(0)
        if errors.min() < np.abs(targets - np.median(targets)).mean() / 2:
            found[action] = int(errors.argmin())
    return found


def _cosine(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return np.einsum("ij,ij->i", first, second) / np.where(lengths > 0, lengths, 1)
