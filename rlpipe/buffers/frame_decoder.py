"""Decode a camera's frames as they are sampled, on all cores."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import cloudpickle
import numpy as np

from rlpipe.errors import DataError
from rlpipe.schema import Clip, Size

_MOST_THREADS = 16  # more would wait for each other's Python
_FRAMES_PER_JOB = 64

Places = dict[int, list[np.ndarray]]
"""For each wanted frame's number, the arrays that it is copied into."""


class FrameDecoder:
    """Gives the frames of some clips by their numbers, counted through all of them.

    Args:
        fit: Checks a decoded frame, given its clip and its place there, and returns it with the shape (3, *size).
    """

    def __init__(self, clips: Sequence[Clip], size: Size, fit: Callable[[np.ndarray, Clip, int], np.ndarray]) -> None:
        self.clips, self.size, self.fit = clips, size, fit
        self.firsts = np.cumsum([0, *(clip.count for clip in clips)])

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(vars(self))  # clips hold closures

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    def jobs(self, places: Places) -> Iterator[Callable[[], None]]:
        """Divide the work. Frames that are close in one clip stay together, since they may share a key frame."""
        numbers = sorted(places)
        owners = self.firsts.searchsorted(numbers, side="right") - 1
        groups: dict[int, list[list[int]]] = {}
        for number, owner in zip(numbers, owners.tolist(), strict=True):
            own, reach = groups.setdefault(owner, []), self.clips[owner].key_frame_spacing or 1
            if not own or number - own[-1][-1] > reach or len(own[-1]) >= _FRAMES_PER_JOB:
                own.append([])
            own[-1].append(number)
        for owner, own in groups.items():
            yield from (partial(self._decode, owner, group, places) for group in own)

    def _decode(self, owner: int, numbers: list[int], places: Places) -> None:
        clip, first = self.clips[owner], int(self.firsts[owner])
        assert clip.take
        frames = clip.take(np.array(numbers) - first)
        for number in numbers:
            if (frame := next(frames, None)) is None:
                raise DataError(f"{clip.source}: frame {number - first:,} is missing")
            pixels = self.fit(frame, clip, number - first)
            for place in places[number]:
                pixels = place[...] = pixels


def decode_frames(requests: Sequence[tuple[FrameDecoder, np.ndarray]]) -> list[np.ndarray]:
    """Return each decoder's frames at an array of numbers. A frame that is wanted twice is decoded once."""
    results = [np.empty((*numbers.shape, 3, *decoder.size), np.uint8) for decoder, numbers in requests]
    wanted: dict[FrameDecoder, Places] = defaultdict(lambda: defaultdict(list))
    for (decoder, numbers), result in zip(requests, results, strict=True):
        for number, place in zip(numbers.ravel().tolist(), result.reshape(-1, 3, *decoder.size), strict=True):
            wanted[decoder][number].append(place)
    jobs = [job for decoder, places in wanted.items() for job in decoder.jobs(places)]
    list(_pool(os.getpid()).map(lambda job: job(), jobs))
    return results


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return the threads of one process, since a forked child inherits none. The ranks of torchrun share the cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = cores // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return ThreadPoolExecutor(min(max(1, share), _MOST_THREADS), "rlpipe-frames")
