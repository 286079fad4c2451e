"""Pick frames out of a video by their times."""

from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats.io.errors import reading
from rlpipe.formats.io.limits import MOST_PIXELS, require_frame


def frames_at(path: Path, seconds: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the frame within half a period of each of the rising times, so that rounding cannot shift a row."""
    # Naming the container keeps a playlist in disguise from opening other files or addresses.
    # A relative path with a colon would pass for an address, too.
    limit = {"max_pixels": str(MOST_PIXELS)}
    with reading(path), av.open(path.absolute(), format="mp4", options=limit, metadata_errors="replace") as container:
        stream = container.streams.video[0]
        if stream.height and stream.width:
            require_frame(path, stream.height, stream.width)
        stream.codec_context.options = limit
        half = 0.5 / float(stream.guessed_rate or stream.average_rate or 1)
        container.seek(int(max(seconds[0] - half, 0) / (stream.time_base or 1)), stream=stream)
        decoded = container.decode(stream)
        frame = next(decoded, None)
        for second in seconds.tolist():
            while frame is not None and frame.time < second - half:
                frame = next(decoded, None)
            if frame is None or not frame.time <= second + half:
                raise DataError(f"{path}: no frame at {second:.3f} s; the video may be cut short")
            yield frame.to_ndarray(format="rgb24")
