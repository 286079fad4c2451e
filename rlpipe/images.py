"""Choosing cameras and resizing frames. The cache and the policies share this, so both see the same pixels."""

import math
from collections.abc import Collection, Sequence

import numpy as np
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


def resize_in_integers(frames: Tensor, size: Size) -> Tensor:
    """Give the very pixels of `resize`, from operations that any runtime has and none rounds differently."""
    if frames.shape[-2:] == size:
        return frames
    return _resize_rows(_resize_rows(frames.mT, size[1]).mT, size[0])


def _resize_rows(frames: Tensor, count: int) -> Tensor:
    """PyTorch filters with a triangle, whose weights it scales by the largest power of 2 that fits an int16."""
    recorded = frames.shape[-2]
    if recorded == count:
        return frames
    scale = recorded / count
    reach, centres = max(scale, 1), scale * (np.arange(count)[:, None] + 0.5)
    rows = (centres - reach + 0.5).astype(np.int64).clip(0) + np.arange(math.ceil(2 * reach))
    weights = (1 - abs(rows - centres + 0.5) / reach).clip(0) * (rows < recorded)
    weights /= weights.sum(1, keepdims=True)
    one = max(2**bits for bits in range(23) if weights.max() * 2**bits + 0.5 < 2**15)
    taps = frames.index_select(-2, torch.from_numpy(rows.clip(max=recorded - 1).ravel())).unflatten(-2, rows.shape)
    products = taps.int() * torch.from_numpy((weights * one + 0.5).astype(np.int32))[..., None]
    total = products.sum(-2, dtype=torch.int32) + one // 2
    return total.div(one, rounding_mode="trunc").clamp(max=255).to(torch.uint8)
