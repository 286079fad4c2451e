"""Decode a camera's frames once, into a file that is mapped into memory."""

import contextlib
import hashlib
import math
import shutil
import threading
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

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
    recorded_size: Size
    digest: bytes | None = None
    """Stands for the pixels in a fingerprint, where they are too many to read."""
    file: Path | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Let another process map the same file. Frames in memory travel as an array, as a table's columns do."""
        if self.file is None:
            return _in_memory, (self.pixels.numpy(), self.recorded_size)
        return _mapped, (self.file, tuple(self.pixels.shape), self.recorded_size, self.digest)


def _in_memory(pixels: np.ndarray, recorded_size: Size) -> Frames:
    return Frames(torch.from_numpy(pixels), recorded_size)


def _mapped(file: Path, shape: tuple[int, ...], recorded_size: Size, digest: bytes) -> Frames:
    with warnings.catch_warnings(action="ignore"):  # PyTorch dislikes read-only arrays; only copies leave a table
        return Frames(torch.from_numpy(np.memmap(file, np.uint8, "r", shape=shape)), recorded_size, digest, file)


def prepare(cameras: Mapping[str, LazyFrames | np.ndarray], image_size: ImageSize) -> dict[str, Frames]:
    """Resize every camera's frames. Arrays stay in memory, and lazy frames go through the cache."""
    entries = {name: _Entry(name, part, image_size) for name, part in cameras.items() if isinstance(part, LazyFrames)}
    try:
        _require_room([entry for entry in entries.values() if not entry.is_whole()])
        frames = {name: entry.frames() for name, entry in entries.items()}
    except OSError as error:
        raise DataError(f"cannot cache frames in {_folder()} ({error}). Set RLPIPE_HOME to another folder") from error
    for name, part in cameras.items():
        if name not in frames:
            pixels = torch.from_numpy(np.require(part, requirements=["W"]))
            recorded = pixels.shape[2], pixels.shape[3]
            frames[name] = Frames(resize(pixels, target_size(recorded, image_size)).contiguous(), recorded)
    return frames


class _Entry:
    """A file in the cache: bare uint8 pixels, named by the content that they come from and their size."""

    def __init__(self, camera: str, lazy_frames: LazyFrames, image_size: ImageSize) -> None:
        self.camera = camera
        self.clips = lazy_frames.clips
        if (first := next(self.clips[0].decode(), None)) is None or not first.size:
            raise DataError(f"{self.clips[0].source}: its first frame is missing or empty")
        height, width, _ = first.shape
        self.recorded_size = height, width
        self.size = target_size(self.recorded_size, image_size)
        self.shape = (len(lazy_frames), 3, *self.size)
        self.bytes = math.prod(self.shape)
        self.digest = self._digest()
        self.path = _folder() / f"{self.digest.hex()[:32]}.v{_FORMAT}.uint8"

    def is_whole(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size == self.bytes

    def frames(self) -> Frames:
        if not self.is_whole():
            with file_lock(self.path):
                if not self.is_whole():  # another run may have had the lock first
                    self._build()
        return _mapped(self.path, self.shape, self.recorded_size, self.digest)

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
        firsts = accumulate((clip.count for clip in self.clips), initial=0)
        stop, counting = threading.Event(), threading.Lock()

        def wrote_one() -> bool:
            with counting:
                bar.update()
            return not stop.is_set()

        with (
            atomic(self.path) as partial,
            progress_bar(f"Decoding {self.camera}", total=self.shape[0], unit="frame") as bar,
            ThreadPoolExecutor(torch.get_num_threads()) as pool,
        ):
            partial.write_bytes(b"")
            try:
                list(pool.map(lambda clip, first: self._write(clip, partial, first, wrote_one), self.clips, firsts))
            finally:
                stop.set()  # so that an error or Ctrl-C need not wait for the other clips

    def _write(self, clip: Clip, path: Path, first: int, go_on: Callable[[], bool]) -> None:
        written = 0
        # Plain writes, not the map: a full disk is then an error instead of a crash.
        with path.open("r+b") as file:
            file.seek(first * math.prod(self.shape[1:]))
            for _, frame in zip(range(clip.count), clip.decode(), strict=False):
                if frame.shape != (*self.recorded_size, 3):
                    raise DataError(
                        f"{clip.source}: frame {written} has shape {frame.shape}, "
                        f"but the camera's first has {(*self.recorded_size, 3)}"
                    )
                if frame.dtype != np.uint8:
                    raise DataError(f"{clip.source}: frame {written} holds {frame.dtype}, not uint8")
                pixels = frame.transpose(2, 0, 1)
                if self.size != self.recorded_size:
                    pixels = resize(torch.from_numpy(frame.copy()).permute(2, 0, 1), self.size).numpy()
                file.write(np.ascontiguousarray(pixels).data)
                written += 1
                if not go_on():
                    return
        if written < clip.count:
            raise DataError(f"{clip.source}: {written:,} frames for {clip.count:,} rows")


def _folder() -> Path:
    return home() / "frames"


def _require_room(entries: list[_Entry]) -> None:
    if not entries:
        return
    _folder().mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(_folder()).free
    for entry in entries:  # what a build that was killed or is under way has written is used again
        for leftover in _folder().glob(f".{entry.path.name}.*"):
            with contextlib.suppress(FileNotFoundError):
                free += leftover.stat().st_size
    if (needed := sum(entry.bytes for entry in entries) + _SPARE_BYTES) > free:
        raise DataError(
            f"the decoded frames need {needed / 1e9:.1f} GB in {_folder()}, which has {free / 1e9:.1f} GB free. "
            "Choose fewer cameras (data.cameras) or smaller frames (data.image_size), or move RLPIPE_HOME"
        )
