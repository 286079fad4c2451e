"""Read a source again, and keep only the rows and frames that the audit's web page shows."""

import contextlib
import io
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from rlpipe import schema
from rlpipe.analysis.audit.blocks import flat_states
from rlpipe.analysis.audit.scan import captured_warnings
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
class PageData:
    rows: dict[int, Row] = field(default_factory=dict)
    frames: dict[str, dict[int, bytes]] = field(default_factory=lambda: defaultdict(dict))
    """JPEG pictures, by camera and row."""

    @classmethod
    def of(cls, source: Source | None, rows: np.ndarray, frame_rows: np.ndarray) -> "PageData":
        data, first, last = cls(), 0, np.r_[rows, frame_rows, -1].max()
        with contextlib.suppress(DataError), captured_warnings():  # both are among the findings
            for episodes in source.stream() if source and last >= 0 else ():
                numbers = first + np.arange(len(episodes))
                data._keep_rows(episodes, first, np.flatnonzero(np.isin(numbers, rows)))
                data._keep_frames(episodes, first, np.isin(numbers, frame_rows))
                if (first := first + len(episodes)) > last:
                    break
        return data

    def _keep_rows(self, episodes: Episodes, first: int, rows: np.ndarray) -> None:
        if not len(rows):
            return
        states = flat_states(episodes.observations, len(episodes))
        successors = flat_states(episodes.final_observations, len(episodes.ends))
        rewards = episodes.columns.get(schema.REWARD)
        for row, episode in zip(rows.tolist(), episodes.ends.searchsorted(rows), strict=True):
            self.rows[first + row] = Row(
                state=states[row].copy(),
                action=episodes.columns[schema.ACTION][row].flatten(),
                reward=None if rewards is None else rewards[row],
                terminal=episodes.columns[schema.TERMINAL][row],
                timeout=episodes.columns[schema.TIMEOUT][row],
                successor=successors[episode].copy()
                if row == episodes.ends[episode] and episodes.known[episode]
                else None,
            )

    def _keep_frames(self, episodes: Episodes, first: int, wanted: np.ndarray) -> None:
        for key, frames in episodes.observations.items():
            if schema.within(key, schema.IMAGES):
                for row, frame in _chosen(frames, wanted):
                    picture = Image.fromarray(frame)
                    picture.thumbnail(_THUMBNAIL)
                    picture.save(jpeg := io.BytesIO(), "jpeg", quality=85)
                    self.frames[key[-1]][first + row] = jpeg.getvalue()


def _chosen(frames: np.ndarray | LazyFrames, wanted: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the row and the pixels of each wanted frame that can be read."""
    stop = 0
    for part in schema.clips_apart(frames):
        start, stop = stop, stop + len(part)
        if (mask := wanted[start:stop]).any():
            with contextlib.suppress(DataError):
                found = schema.each_frame(part.where(mask) if isinstance(part, LazyFrames) else part[mask])
                yield from zip((start + np.flatnonzero(mask)).tolist(), found, strict=False)
