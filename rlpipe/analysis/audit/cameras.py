"""Find black, frozen and missing frames. Each frame is decoded once, and none is kept."""

from collections.abc import Iterator

import numpy as np

from rlpipe import schema
from rlpipe.analysis.audit import kinds
from rlpipe.analysis.audit.blocks import Block
from rlpipe.analysis.audit.findings import FaultLog, true_ranges
from rlpipe.analysis.audit.values import Range
from rlpipe.analysis.audit.wraps import Wraps
from rlpipe.errors import DataError
from rlpipe.progress import progress_bar
from rlpipe.schema import Episodes, Key, LazyFrames

_SIDE = 120
# Levels out of 255. Lossy video keeps neither black nor a still picture exact.
_BLACK, _SAME = 16, 6
_REPEATS = 4
_VISIBLE = 0.01
"""The least motion that a camera should show, as a share of the episode's range."""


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
        faults.add(kinds.BLACK.about(camera=key[-1]), block.first + np.flatnonzero(black))
        for rows in _frozen(block, change):
            faults.add(kinds.FROZEN.about(camera=key[-1]), block.first + rows)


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
        faults.add(kinds.MISSING.about(camera=key[-1], reason=reason), first + np.arange(row, stop))


def _frozen(block: Block, change: np.ndarray) -> Iterator[np.ndarray]:
    """Yield each run of rows whose picture repeats while the state moves. `change` is from the first of a run."""
    if not (repeated := change <= _SAME).any():
        return
    states, starts = (
        (block.states if block.states.shape[1] else block.actions).astype(np.float64),
        np.roll(block.last, 1),
    )
    wraps, before, firsts = Wraps.of(states, ~block.last), np.roll(states, 1, axis=0), np.flatnonzero(starts)
    steps = np.abs(wraps.nearest(before, states) - before).sum(1) * ~starts
    # A picture that repeats exactly needs less motion to be suspect.
    moving = steps > np.where(change, 0.5, 0.1) * (np.median(steps[steps > 0]) if steps.any() else 0)
    ranges = (np.maximum.reduceat(states, firsts) - np.minimum.reduceat(states, firsts)).max(1)
    for start, stop in zip(*true_ranges(repeated), strict=True):
        if np.count_nonzero(moving[start:stop]) >= _REPEATS:
            # The jitter of a sensor at rest makes steps too, but they lead nowhere.
            first = np.broadcast_to(before[start], states[start:stop].shape)
            distance = np.abs(wraps.nearest(first, states[start:stop]) - first).max()
            if distance > _VISIBLE * ranges[firsts.searchsorted(start, "right") - 1]:
                yield np.arange(start, stop)
