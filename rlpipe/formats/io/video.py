"""List a video's frames without decoding them, and decode any of them by its number."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats.io.errors import reading
from rlpipe.formats.io.limits import MOST_PIXELS, require_frame
from rlpipe.schema import Clip

_LIMIT = {"max_pixels": str(MOST_PIXELS)}
_CODEC_SETTINGS = ("extradata", "width", "height", "color_range", "colorspace", "color_primaries", "color_trc")
_DECODERS_PER_THREAD = 8
_idle = threading.local()


@dataclass(frozen=True, eq=False)
class Video:
    """The index of an MP4 file. Its frames are numbered from 0, in the order in which they are shown.

    It says where each frame's bytes lie, so decoding needs no open container. Opening one costs more than a frame.
    """

    path: Path
    seconds: np.ndarray
    """The time of each frame."""
    rate: float
    """The frames per second that the file declares."""
    codec: str
    pixel_format: str
    settings: dict[str, Any]
    packets: np.ndarray
    """The position and the size of each packet, in the order of decoding."""
    spans: np.ndarray
    """For each frame, the packet of the key frame that it depends on, and its own."""

    def __len__(self) -> int:
        return len(self.seconds)

    def clip(self, numbers: np.ndarray, *, source: str, selection: bytes | None = None) -> Clip:
        """Return these frames, not decoded yet. The numbers may repeat or skip."""
        numbers = np.asarray(numbers, np.int64)
        if len(absent := numbers[(numbers < 0) | (numbers >= len(self))]):
            raise DataError(f"{source}: no frame {absent[0]:,}, since the video has {len(self):,}")
        keys, own = self.spans[numbers].T
        return Clip(
            source=source,
            count=len(numbers),
            decode=partial(self.frames, numbers),
            take=lambda rows: self.frames(numbers[rows]),
            files=[self.path],
            selection=b"frames " + numbers.tobytes() if selection is None else selection,
            size=(self.settings["height"], self.settings["width"]),
            key_frame_spacing=2 * float((own - keys).sum()) / max(1, len(numbers)) + 1,
        )

    def frames(self, numbers: np.ndarray) -> Iterator[np.ndarray]:
        """Yield these frames as RGB, with shape (H, W, 3). Rising numbers that share a key frame share the work."""
        starts = np.flatnonzero((np.diff(self.spans[numbers, 0]) != 0) | (np.diff(numbers) < 0)) + 1
        with reading(self.path), self.path.open("rb", buffering=0) as file, self._decoder() as decoder:
            for run in np.split(numbers, starts) if len(numbers) else ():
                keys, wanted = self.spans[run].T
                decoded, frame = self._decoded(file, decoder, range(keys[0], wanted.max() + 1)), None
                for number, packet in zip(run.tolist(), wanted.tolist(), strict=True):
                    while frame is None or frame.pts != packet:
                        if (frame := next(decoded, None)) is None:
                            raise DataError(f"{self.path}: the frame at {self.seconds[number]:.3f} s is damaged")
                    yield _to_rgb(frame)

    def _decoded(self, file: Any, decoder: Any, packets: range) -> Iterator[Any]:
        """Decode from a key frame on. A frame's `pts` is the number of its packet."""
        import av

        decoder.flush_buffers()
        for number in packets:
            position, size = self.packets[number].tolist()
            packet = av.Packet(size)
            file.seek(position)
            if file.readinto(packet) != size:
                raise DataError(f"{self.path} has changed since it was loaded")
            packet.pts = number
            yield from decoder.decode(packet)
        yield from decoder.decode(None)

    @contextmanager
    def _decoder(self) -> Iterator[Any]:
        """Lend a decoder. Each thread keeps those that it used last."""
        import av

        idle = vars(_idle).setdefault("decoders", {})
        if (decoder := idle.pop(self, None)) is None:
            decoder = av.CodecContext.create(self.codec, "r")
            decoder.options, decoder.thread_count = dict(_LIMIT), 1
            for name, value in self.settings.items():
                setattr(decoder, name, value)
        try:
            yield decoder
        finally:
            idle[self] = decoder
            for oldest in list(idle)[:-_DECODERS_PER_THREAD]:
                idle.pop(oldest, None)


def _to_rgb(frame: Any) -> np.ndarray:
    """Convert with this thread's converter for the frame's colour space. Older ones keep the last space they saw."""
    converters, colours = vars(_idle).setdefault("converters", {}), (frame.colorspace, frame.color_range)
    if colours not in converters:
        import av

        # From PyAV 17 on, it would start threads of its own.
        options: dict[str, Any] = {"threads": 1} if int(av.__version__.partition(".")[0]) >= 17 else {}
        converters[colours] = partial(av.video.reformatter.VideoReformatter().reformat, format="rgb24", **options)
    return converters[colours](frame).to_ndarray()


def open_video(path: Path) -> Video:
    """Return a video's index. Of a file that is cut short, it lists the frames that are there."""
    with reading(path):
        stat = path.stat()
        # A relative path with a colon would pass for an address.
        return _indexed(path.absolute(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@lru_cache(16)  # many episodes share a file
def _indexed(path: Path, *identity: int) -> Video:
    import av

    # Naming the container keeps a playlist in disguise from opening other files or addresses.
    with av.open(path, format="mp4", options=_LIMIT, metadata_errors="replace") as container:
        stream = container.streams.video[0]
        require_frame(path, stream.height, stream.width)
        found = [
            (packet.pos, packet.size, packet.pts, packet.is_keyframe, packet.is_discard)
            for packet in container.demux(stream)
            if packet.size and not packet.is_corrupt
        ]
        table = np.array(found, np.int64).reshape(-1, 5)
        times, is_key, is_hidden = table[:, 2:].T
        order = np.argsort(times, kind="stable")
        keys = np.maximum.accumulate(np.where(is_key[order], order, 0))
        shown = is_hidden[order] == 0  # a video that was trimmed without encoding keeps frames before its start
        tick = stream.time_base
        assert tick is not None
        return Video(
            path=path,
            seconds=times[order[shown]].astype(np.float64) * tick.numerator / tick.denominator,
            rate=float(stream.guessed_rate or stream.average_rate or 1),
            codec=stream.codec_context.name,
            pixel_format=stream.codec_context.pix_fmt or "",
            settings={name: getattr(stream.codec_context, name) for name in _CODEC_SETTINGS},
            packets=table[:, :2].copy(),
            spans=np.stack([keys, order], axis=1)[shown].astype(np.int32),
        )
