"""Look at every frame once, and keep none."""

from collections.abc import Iterator

import numpy as np

from rlpipe import schema
from rlpipe.analysis.audit import findings
from rlpipe.analysis.audit.findings import Marks, runs
from rlpipe.analysis.audit.values import Range
from rlpipe.analysis.audit.walks import Walk
from rlpipe.errors import DataError
from rlpipe.progress import progress_bar
from rlpipe.schema import Episodes, Key, LazyFrames

_SIDE = 120
# Levels out of 255. Lossy video keeps neither black nor a still picture exact.
_BLACK, _SAME = 16, 6
_REPEATS = 4


def check_cameras(piece: Episodes, walk: Walk, ranges: dict[Key, Range], marks: Marks) -> None:
    for key, frames in piece.observations.items():
        if not schema.within(key, schema.IMAGES):
            continue
        black, change, still = np.zeros(len(walk), bool), np.full(len(walk), 255), None
        found = _frames(key, frames, walk.first, ranges, marks)
        for row, frame in progress_bar(f"Looking at {key[-1]}", iterable=found, total=len(walk), unit="frame", delay=3):
            every = max(1, min(frame.shape[:2]) // _SIDE)
            small = frame[::every, ::every].astype(np.int16)
            ranges[key].widen(frame.min(), frame.max())
            black[row] = small.max() < _BLACK
            # Against the first of the repeats, so that slow motion adds up.
            if still is not None and not black[row]:
                change[row] = np.abs(small - still).max()
            still = None if walk.last[row] else still if change[row] <= _SAME else small
        marks.add(findings.BLACK.about(camera=key[-1]), walk.first + np.flatnonzero(black))
        repeated = change <= _SAME
        # A picture that repeats exactly needs less motion to be suspect.
        moving = _pace(walk) > np.where(change, 0.5, 0.1) if repeated.any() else repeated
        for start, stop in zip(*runs(repeated), strict=True):
            if np.count_nonzero(moving[start:stop]) >= _REPEATS:
                marks.add(findings.FROZEN.about(camera=key[-1]), walk.first + np.arange(start, stop))


def _frames(
    key: Key, frames: np.ndarray | LazyFrames, first: int, ranges: dict[Key, Range], marks: Marks
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the frames that can be read, after their rows, and mark the others."""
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
        marks.add(findings.MISSING.about(camera=key[-1], reason=reason), first + np.arange(row, stop))


def _pace(walk: Walk) -> np.ndarray:
    """Return the size of the step that reaches each row, as a multiple of the usual one."""
    states = (walk.states if walk.states.shape[1] else walk.actions).astype(np.float64)
    steps = np.abs(np.diff(states, axis=0, prepend=states[:1])).sum(1) * ~np.roll(walk.last, 1)
    return steps / np.median(steps[steps > 0]) if steps.any() else steps
