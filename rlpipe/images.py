"""Choose cameras and resize frames. The frame cache and the policies share this code, so both see the same pixels."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from rlpipe.errors import DataError
from rlpipe.schema import Size

if TYPE_CHECKING:
    from torch import Tensor

ImageSize = int | Sequence[int] | None


class AnyOf(tuple[str, ...]):
    """The cameras that are wanted from several sources, each of which may lack some."""


def choose_cameras(available: Collection[str], wanted: Sequence[str] | None, source: object) -> list[str]:
    """Return the wanted cameras, or all, in the order of their names."""
    missing = [camera for camera in wanted or () if camera not in available]
    if missing and not isinstance(wanted, AnyOf):
        raise DataError(f"{source} has no camera {missing[0]!r}. It has: {', '.join(sorted(available)) or 'none'}")
    return sorted(camera for camera in available if wanted is None or camera in wanted)


def is_present(frames: Tensor) -> Tensor:
    """Tell which frames of shape (..., 3, H, W) are not all black. A black one stands for a camera that is absent."""
    return frames.flatten(-3).amax(-1) > 0


def target_size(recorded: Size, wanted: ImageSize) -> Size:
    """Return the size to resize to. `wanted` is a height and a width, or an upper limit on the shorter side."""
    if wanted is None:
        return recorded
    if isinstance(wanted, int):
        factor = min(1, wanted / min(recorded))
        return round(recorded[0] * factor), round(recorded[1] * factor)
    return wanted[0], wanted[1]


def resize(frames: Tensor, size: Size) -> Tensor:
    """Resize uint8 frames of shape (..., 3, H, W). Always on the CPU, where uint8 is supported."""
    import torch

    if frames.shape[-2:] == size:
        return frames
    flat = frames.reshape(-1, *frames.shape[-3:]).cpu()
    resized = torch.nn.functional.interpolate(flat, size, mode="bilinear", antialias=True)
    return resized.reshape(*frames.shape[:-2], *size).to(frames.device)


def resize_in_integers(frames: Tensor, size: Size) -> Tensor:
    """Resize exactly as `resize` does, with integer operations that give the same pixels in every runtime."""
    if frames.shape[-2:] == size:
        return frames
    return _resize_rows(_resize_rows(frames.mT, size[1]).mT, size[0])


def _resize_rows(frames: Tensor, count: int) -> Tensor:
    """Resize the height with PyTorch's triangle filter, scaled by the largest power of 2 that fits an int16."""
    import torch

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
