"""The options of `rlpipe.load` that decide which rows are read, and their validation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from rlpipe import formats
from rlpipe.coding import Coding
from rlpipe.data.repairs import LARGEST, Repairs, shown
from rlpipe.errors import DataError
from rlpipe.formats.io.limits import MOST_PIXELS
from rlpipe.formats.reader import READER_VERSION
from rlpipe.formats.roles import ColumnRoles, Names
from rlpipe.images import ImageSize

_FORMAT_OPTIONS = ("policy", "columns")
"""The options that only some formats take. A reader lists its own in `OPTIONS`."""
FRAME_MODES = ("auto", "cache", "video", "compact")


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Repairs):
    """How to read a source. `rlpipe.load` describes each option."""

    use_timeout_as_done: bool = True
    time_limit: int | None = None
    cameras: Sequence[str] | None = None
    image_size: ImageSize = None
    fps: float | None = None
    policy: str | None = None
    format: str | None = None
    columns: ColumnRoles | Mapping[str, Names | None] | None = None
    coding: Coding | None = None
    """A policy's, to read a table with. By default one is fitted to the table."""
    weights: Sequence[float] | None = None
    follow_links: bool = False
    frames: str = "auto"
    reader_version: int = READER_VERSION
    revisions: Sequence[tuple[str, str]] | None = None
    """Pairs of a source's name and the revision that a run has read of it."""
    skip_damaged: bool = False
    non_finite: bool = False
    """Let NaN and infinite values through, for the audit."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "columns", ColumnRoles.of(self.columns))
        if self.frames not in FRAME_MODES:
            raise DataError(f"frames must be one of {', '.join(FRAME_MODES)}, not {shown(self.frames)}")
        if self.weights is not None:
            object.__setattr__(self, "weights", _weights(self.weights))
        if isinstance(self.cameras, str):
            raise DataError(f"cameras must be a list of names, such as [{self.cameras!r}]")
        if (size := self.image_size) is not None:
            sides = size if isinstance(size, Sequence) else (size, size)
            if len(sides) != 2 or not all(isinstance(side, int) and 0 < side < LARGEST for side in sides):
                raise DataError(f"image_size must be a positive whole number or two, not {shown(size)}")
            if sides is size and sides[0] * sides[1] > MOST_PIXELS:
                raise DataError(f"image_size must have at most {MOST_PIXELS:,} pixels, not {shown(size)}")
        if self.fps is not None and not (isinstance(self.fps, Real) and 0 < self.fps < 2**31):
            raise DataError(f"fps must be positive and below 2**31, not {shown(self.fps)}")
        limit = self.time_limit
        if limit is not None and not (isinstance(limit, Real) and (1 <= limit < LARGEST or limit == math.inf)):
            raise DataError(f"time_limit must be at least 1 and below 2**62, not {shown(limit)}")
        if self.format is not None and self.format not in formats.names():
            raise DataError(f"unknown format {shown(self.format)}. These are known: {', '.join(formats.names())}")

    @property
    def format_options(self) -> dict[str, Any]:
        """Return the options that were given and that only some formats take."""
        return {name: value for name in _FORMAT_OPTIONS if (value := getattr(self, name)) is not None}


def _weights(given: Any) -> list[float]:
    weights = given.tolist() if hasattr(given, "tolist") else given
    numbers = isinstance(weights, list | tuple) and all(isinstance(each, Real) for each in weights)
    if not (numbers and all(0 <= each < LARGEST for each in weights) and any(weights)):
        raise DataError(f"weights must be a list of numbers from 0, of which one is positive, not {shown(given)}")
    return list(map(float, weights))
