"""Choosing cameras and resizing frames. The cache and the policies share this, so both see the same pixels."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from rlpipe.errors import DataError
from rlpipe.schema import Size

ImageSize = int | Sequence[int] | None


def choose_cameras(available: Collection[str], wanted: Sequence[str] | None, source: object) -> list[str]:
    """Return the wanted cameras, or all, in the order of their names."""
    if missing := [camera for camera in wanted or () if camera not in available]:
        raise DataError(f"{source} has no camera {missing[0]!r}. It has: {', '.join(sorted(available)) or 'none'}")
    return sorted(camera for camera in available if wanted is None or camera in wanted)


def target_size(recorded: Size, wanted: ImageSize) -> Size:
    """A pair is the height and width. One number limits the shorter side, and keeps the proportions."""
    if wanted is None:
        return recorded
    if isinstance(wanted, int):
        factor = min(1, wanted / min(recorded))
        return round(recorded[0] * factor), round(recorded[1] * factor)
    return wanted[0], wanted[1]


def resize(frames: Tensor, size: Size) -> Tensor:
    """Resize uint8 frames of shape (..., 3, H, W). Always on the CPU, where uint8 is supported."""
    if frames.shape[-2:] == size:
        return frames
    flat = frames.reshape(-1, *frames.shape[-3:]).cpu()
    resized = torch.nn.functional.interpolate(flat, size, mode="bilinear", antialias=True)
    return resized.reshape(*frames.shape[:-2], *size).to(frames.device)
