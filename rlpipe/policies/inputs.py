"""The types of a policy's inputs. Each type knows its shape and how to check a value."""

from typing import NamedTuple

import torch
from torch import Tensor

from rlpipe.errors import DataError
from rlpipe.images import resize
from rlpipe.schema import Key, Size


class Vector(NamedTuple):
    """Numbers. A policy joins all of them into its state, and normalises that."""

    shape: tuple[int, ...]

    def check(self, key: Key, value: Tensor) -> Tensor:
        _require_shape(key, value, self.shape)
        return value.float()


class Camera(NamedTuple):
    """RGB frames, as uint8 with the shape (3, H, W)."""

    size: Size
    """The height and width that the network sees."""
    recorded_size: Size
    """The height and width before any resizing."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (3, *self.size)

    def check(self, key: Key, value: Tensor) -> Tensor:
        _require_shape(key, value, (3, *self.recorded_size), self.shape)
        if value.dtype != torch.uint8:
            raise DataError(f"the policy needs {key!r} as uint8 from 0 to 255, but got {value.dtype}")
        return resize(value, self.size)


def _require_shape(key: Key, value: Tensor, *shapes: tuple[int, ...]) -> None:
    if not any(value.shape[-len(shape) :] == shape for shape in shapes):
        wanted = " or ".join(map(str, dict.fromkeys(shapes)))
        raise DataError(f"the policy needs {key!r} to end in the shape {wanted}, but got {tuple(value.shape)}")
