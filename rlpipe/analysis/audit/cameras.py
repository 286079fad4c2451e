"""Find black, frozen and missing frames. Each frame is decoded once, and none is kept."""

from collections.abc import Iterator

import numpy as np

from rlpipe import schema
from rlpipe.analysis.audit import findings
from rlpipe.analysis.audit.blocks import Block
from rlpipe.analysis.audit.findings import FaultLog, true_ranges
from rlpipe.analysis.audit.values import Range
from rlpipe.errors import DataError
from rlpipe.progress import progress_bar
from rlpipe.schema import Episodes, Key, LazyFrames

_SIDE = 120
# Levels out of 255. Lossy video keeps neither black nor a still picture exact.
_BLACK, _SAME = 16, 6
_REPEATS = 4


def check_cameras(episodes: Episodes, block: Block, ranges: dict[Key, Range], faults: FaultLog) -> None:
    for key, frames in episodes.observations.items():
        if not schema.within(key, schema.IMAGES):
            continue
        black, change, still = np.zeros(len(block), bool), np.full(len(block), 255), None
        found = _frames(key, frames, block.first, ranges, faults)
        for row, frame in progress_bar(f"Checking {key[-1]}", iterable=found, total=len(block), unit="frame", delay=3):
            every = max(1, min(frame.shape[:2]) // _SIDE)
            small = frame[::every, ::every].astype(np.int16)
            ranges[key].widen(frame.min(), frame.max())
            black[row] = small.max() < _BLACK
            # Against the first of the repeats, so that slow motion adds up.
            if still is not None and not black[row]:
                change[row] = np.abs(small - still).max()
            still = None if block.last[row] else still if change[row] <= _SAME else small
        faults.add(findings.BLACK.about(camera=key[-1]), block.first + np.flatnonzero(black))
        repeated = change <= _SAME
        # A picture that repeats exactly needs less motion to be suspect.
        moving = _step_sizes(block) > np.where(change, 0.5, 0.1) if repeated.any() else repeated
        for start, stop in zip(*true_ranges(repeated), strict=True):
            if np.count_nonzero(moving[start:stop]) >= _REPEATS:
                faults.add(findings.FROZEN.about(camera=key[-1]), block.first + np.arange(start, stop))


def _frames(
    key: Key, frames: np.ndarray | LazyFrames, first: int, ranges: dict[Key, Range], faults: FaultLog
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the row and the pixels of each frame that can be read, and report the others as missing."""
    stop = 0
    for part in schema.clips_apart(frames):
        row, stop, reason = stop, stop + len(part), "the recording is too short"
        try:
            for frame in schema.each_frame(part):
                shape = (3, *frame.shape[:2])
                if shape != (usual := ranges.setdefault(key, Range(shape, "uint8")).shape):
                    raise DataError(f"some have the shape {shape}, and the first has {usual}")
                yield row, frame
                row += 1
        except DataError as error:
            reason = str(error)
        faults.add(findings.MISSING.about(camera=key[-1], reason=reason), first + np.arange(row, stop))


def _step_sizes(block: Block) -> np.ndarray:
    """Return the size of the step that reaches each row, as a multiple of the usual one."""
    states = (block.states if block.states.shape[1] else block.actions).astype(np.float64)
    steps = np.abs(np.diff(states, axis=0, prepend=states[:1])).sum(1) * ~np.roll(block.last, 1)
    return steps / np.median(steps[steps > 0]) if steps.any() else steps
