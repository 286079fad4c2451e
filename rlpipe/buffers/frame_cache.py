"""Decode a camera's frames once, into a file that is mapped into memory."""

import contextlib
import hashlib
import math
import shutil
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.buffers.frame_decoder import FrameDecoder
from rlpipe.data.fingerprints import file_digest
from rlpipe.errors import DataError
from rlpipe.files import atomic, file_lock, home
from rlpipe.images import ImageSize, resize, target_size
from rlpipe.progress import progress_bar
from rlpipe.schema import Clip, LazyFrames, Size

_FORMAT = 1
_SPARE_BYTES = 2**28  # left free, so that a run can still save its checkpoints


@dataclass(frozen=True)
class Frames:
    """One camera's frames, of shape (N, 3, H, W)."""

    pixels: Tensor
    """With a `decoder`, this has a shape and no values."""
    recorded_size: Size
    digest: bytes | None = None
    """Stands for the pixels in a fingerprint, where they are too many to read."""
    file: Path | None = None
    decoder: FrameDecoder | None = None
    """Gives the N frames, followed by each episode's final one."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Let another process map the same file. Frames in memory travel as an array, as a table's columns do."""
        if self.decoder:
            return Frames.on_demand, (self.decoder, len(self.pixels), self.recorded_size, self.digest)
        if self.file is None:
            return _in_memory, (self.pixels.numpy(), self.recorded_size)
        return _mapped, (self.file, tuple(self.pixels.shape), self.recorded_size, self.digest)

    @classmethod
    def on_demand(cls, decoder: FrameDecoder, count: int, recorded_size: Size, digest: bytes) -> "Frames":
        pixels = torch.empty(count, 3, *decoder.size, dtype=torch.uint8, device="meta")
        return cls(pixels, recorded_size, digest, decoder=decoder)


def _in_memory(pixels: np.ndarray, recorded_size: Size) -> Frames:
    return Frames(torch.from_numpy(pixels), recorded_size)


def _mapped(file: Path, shape: tuple[int, ...], recorded_size: Size, digest: bytes) -> Frames:
    with warnings.catch_warnings(action="ignore"):  # PyTorch dislikes read-only arrays; only copies leave a table
        return Frames(torch.from_numpy(np.memmap(file, np.uint8, "r", shape=shape)), recorded_size, digest, file)


@dataclass(frozen=True)
class FrameFit:
    """Brings a camera's decoded frames to one size. Cached or not, every frame goes through this."""

    recorded_size: Size
    """That of the camera's first frame."""
    image_size: ImageSize

    @property
    def size(self) -> Size:
        return target_size(self.recorded_size, self.image_size)

    def require(self, shape: tuple[int, ...], clip: Clip, place: int) -> None:
        if shape[2:] != (3,) or 0 in shape or target_size((shape[0], shape[1]), self.image_size) != self.size:
            raise DataError(
                f"{clip.source}: frame {place} has shape {shape}, but the camera's first has "
                f"{(*self.recorded_size, 3)}. To resize all alike, give image_size=[HEIGHT,WIDTH] (data.image_size)"
            )

    def __call__(self, frame: np.ndarray, clip: Clip, place: int) -> np.ndarray:
        """Return a frame of shape (H, W, 3) as (3, *size)."""
        self.require(frame.shape, clip, place)
        if frame.dtype != np.uint8:
            raise DataError(f"{clip.source}: frame {place} holds {frame.dtype}, not uint8")
        if frame.shape[:2] == self.size:
            return frame.transpose(2, 0, 1)
        return resize(torch.from_numpy(np.require(frame, requirements=["C", "W"])).permute(2, 0, 1), self.size).numpy()


class CacheEntry:
    """A file in the cache: bare uint8 pixels, named by the content that they come from and their size."""

    def __init__(self, camera: str, lazy_frames: LazyFrames, image_size: ImageSize) -> None:
        self.camera = camera
        self.clips = lazy_frames.clips
        self.fit = FrameFit(lazy_frames.frame_size(), image_size)
        for clip in self.clips:
            self.fit.require((*(clip.size or self.fit.recorded_size), 3), clip, 0)
        self.shape = (len(lazy_frames), 3, *self.fit.size)
        self.bytes = math.prod(self.shape)
        self.digest = self._digest()
        self.path = folder() / f"{self.digest.hex()[:32]}.v{_FORMAT}.uint8"

    def is_whole(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size == self.bytes

    def frames(self) -> Frames:
        if not self.is_whole():
            with file_lock(self.path):
                if not self.is_whole():  # another run may have had the lock first
                    self._build()
        return _mapped(self.path, self.shape, self.fit.recorded_size, self.digest)

    def decode_all(self, title: str, keep: Callable[[int, np.ndarray], None]) -> None:
        """Hand each frame's number and pixels to `keep`, from several threads."""
        stop, counting = threading.Event(), threading.Lock()

        def decode(clip: Clip, first: int) -> None:
            done = 0
            for _, frame in zip(range(clip.count), clip.decode(), strict=False):
                keep(first + done, self.fit(frame, clip, done))
                done += 1
                with counting:
                    bar.update()
                if stop.is_set():
                    return
            if done < clip.count:
                raise DataError(f"{clip.source}: {done:,} frames for {clip.count:,} rows")

        with (
            progress_bar(f"{title} {self.camera}", total=self.shape[0], unit="frame") as bar,
            ThreadPoolExecutor(torch.get_num_threads()) as pool,
        ):
            try:
                list(pool.map(decode, self.clips, accumulate((clip.count for clip in self.clips), initial=0)))
            finally:
                stop.set()  # so that an error or Ctrl-C need not wait for the other clips

    def _digest(self) -> bytes:
        # Checkpoints store this, so its recipe is part of their format.
        files = list(dict.fromkeys(file for clip in self.clips for file in clip.files))
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            found = pool.map(file_digest, files)
            with progress_bar(f"Hashing {self.camera}", iterable=found, total=len(files), unit="file", delay=2) as bar:
                contents = dict(zip(files, bar, strict=True))
        digest = hashlib.sha256(str(self.shape).encode())
        for clip in self.clips:
            digest.update(b"".join(contents[file] for file in clip.files) + hashlib.sha256(clip.selection).digest())
        return digest.digest()

    def _build(self) -> None:
        writing = threading.Lock()

        def write(number: int, pixels: np.ndarray) -> None:
            data = np.ascontiguousarray(pixels).data
            with writing:
                file.seek(number * pixels.size)
                file.write(data)

        # Plain writes, not the map: a full disk is then an error instead of a crash.
        with atomic(self.path) as partial, partial.open("wb") as file:
            self.decode_all("Decoding", write)


def folder() -> Path:
    return home() / "frames"


def free_bytes(paths: Sequence[Path]) -> int:
    """Return the room that there is for these files of the cache."""
    folder().mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder()).free
    for path in paths:  # what a build that was killed or is under way has written is used again
        for leftover in folder().glob(f".{path.name}.*"):
            with contextlib.suppress(FileNotFoundError):
                free += leftover.stat().st_size
    return max(0, free - _SPARE_BYTES)
