"""Read a source once more, and keep only the rows and frames that a page shows."""

import contextlib
import io
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from rlpipe import schema
from rlpipe.analysis.audit.survey import readers_warnings
from rlpipe.analysis.audit.walks import flat_states
from rlpipe.data.sources import Source
from rlpipe.errors import DataError
from rlpipe.schema import Episodes, LazyFrames

_THUMBNAIL = (320, 320)


@dataclass(frozen=True)
class Row:
    state: np.ndarray
    action: np.ndarray
    reward: float | None
    terminal: bool
    timeout: bool
    successor: np.ndarray | None
    """Only at an episode's end, where it is stored."""


@dataclass
class Excerpts:
    rows: dict[int, Row] = field(default_factory=dict)
    frames: dict[str, dict[int, bytes]] = field(default_factory=lambda: defaultdict(dict))
    """JPEG pictures, by camera and row."""

    @classmethod
    def of(cls, origin: Source | None, rows: np.ndarray, frame_rows: np.ndarray) -> "Excerpts":
        excerpts, first, last = cls(), 0, np.r_[rows, frame_rows, -1].max()
        with contextlib.suppress(DataError), readers_warnings():  # both are among the findings
            for piece in origin.stream() if origin and last >= 0 else ():
                numbers = first + np.arange(len(piece))
                excerpts._keep_rows(piece, first, np.flatnonzero(np.isin(numbers, rows)))
                excerpts._keep_frames(piece, first, np.isin(numbers, frame_rows))
                if (first := first + len(piece)) > last:
                    break
        return excerpts

    def _keep_rows(self, piece: Episodes, first: int, rows: np.ndarray) -> None:
        if not len(rows):
            return
        states, final_observations = (
            flat_states(piece.observations, len(piece)),
            flat_states(piece.final_observations, len(piece.ends)),
        )
        rewards = piece.columns.get(schema.REWARD)
        for row, episode in zip(rows.tolist(), piece.ends.searchsorted(rows), strict=True):
            self.rows[first + row] = Row(
                state=states[row].copy(),
                action=piece.columns[schema.ACTION][row].flatten(),
                reward=None if rewards is None else rewards[row],
                terminal=piece.columns[schema.TERMINAL][row],
                timeout=piece.columns[schema.TIMEOUT][row],
                successor=final_observations[episode].copy()
                if row == piece.ends[episode] and piece.known[episode]
                else None,
            )

    def _keep_frames(self, piece: Episodes, first: int, wanted: np.ndarray) -> None:
        for key, frames in piece.observations.items():
            if schema.within(key, schema.IMAGES):
                for row, frame in _chosen(frames, wanted):
                    picture = Image.fromarray(frame)
                    picture.thumbnail(_THUMBNAIL)
                    picture.save(jpeg := io.BytesIO(), "jpeg", quality=85)
                    self.frames[key[-1]][first + row] = jpeg.getvalue()


def _chosen(frames: np.ndarray | LazyFrames, wanted: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the wanted frames that can be read, after their rows."""
    stop = 0
    for part in schema.clips_apart(frames):
        start, stop = stop, stop + len(part)
        if (mask := wanted[start:stop]).any():
            with contextlib.suppress(DataError):
                found = schema.each_frame(part.where(mask) if isinstance(part, LazyFrames) else part[mask])
                yield from zip((start + np.flatnonzero(mask)).tolist(), found, strict=False)
