"""The types of a policy's inputs. A new type is one class here, which `Profile.encoded_inputs` lists.

Each has a `shape`, the `names` that `Policy.act` accepts for it, `convert` for a caller's value, and `check`.
All but `Vector` also have `preprocess`, an `encoder`, and an `example` for exporting.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from rlpipe import schema
from rlpipe.errors import DataError
from rlpipe.images import resize
from rlpipe.networks.encoders import EncoderSettings
from rlpipe.networks.image_encoders import ImageEncoder
from rlpipe.networks.text import TextEncoder
from rlpipe.schema import Key, Size
from rlpipe.torch_private import is_mapped

# What ALOHA's files and LeRobot's simulators call these vectors.
_STATE_NAMES = ["state", "qpos", "agent_pos", "observation", "observations", "obs"]
_VECTOR_NAMES: dict[Key, list[str]] = {
    schema.OBSERVATION: ["observation", *_STATE_NAMES],
    schema.STATE: _STATE_NAMES,
    schema.ENVIRONMENT_STATE: ["environment_state", "env_state"],
}

_TEXT_SCALE = 8  # two instructions then lie about as far apart as two normalised states


class Vector(NamedTuple):
    """Numbers. A policy joins all of them into its state, and normalises that."""

    shape: tuple[int, ...]

    def names(self, key: Key, *, only_one: bool) -> list[str]:
        return _VECTOR_NAMES.get(key) or [".".join(key[1:])]

    def convert(self, key: Key, value: Tensor) -> Tensor:
        return torch.atleast_1d(value)

    def check(self, key: Key, value: Tensor) -> Tensor:
        _require_shape(key, value, self.shape)
        _require_finite(key, value := value.float())
        return value


class Camera(NamedTuple):
    """RGB frames, as uint8 with the shape (3, H, W)."""

    size: Size
    """The height and width that the network sees."""
    recorded_size: Size
    """The height and width before any resizing."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (3, *self.size)

    def names(self, key: Key, *, only_one: bool) -> list[str]:
        name = key[-1]
        own = [f"images.{name}", name, f"pixels.{name}", f"sensor_data.{name}.rgb", f"image.{name}.rgb"]
        return [*own, *(["pixels", "image", "rgb"] if only_one else []), *["img"] * (name == "image")]

    def convert(self, key: Key, value: Tensor) -> Tensor:
        """Also take frames as (H, W, 3), as wider integers, and as floats from 0 to 1, which LeRobot gives."""
        if value.shape[-3:] in ((*self.recorded_size, 3), (*self.size, 3)):
            value = value if value.shape[-3:] in ((3, *self.recorded_size), self.shape) else value.movedim(-1, -3)
        if value.dtype == torch.uint8:
            return value.contiguous()
        _require_finite(key, value)
        levels = (255 * value.float()).round() if value.is_floating_point() else value.long()
        if ((levels < 0) | (levels > 255)).any():
            raise DataError(f"the policy needs {key!r} as integers from 0 to 255, or as floats from 0 to 1")
        return levels.to(torch.uint8).contiguous()

    def check(self, key: Key, value: Tensor) -> Tensor:
        _require_shape(key, value, (3, *self.recorded_size), self.shape)
        if value.dtype != torch.uint8:
            _require_finite(key, value)
            raise DataError(f"the policy needs {key!r} as uint8 from 0 to 255, but got {value.dtype}")
        return resize(value, self.size)

    def preprocess(self, value: Tensor) -> Tensor:
        return value / 255 if value.shape[-3] == 3 else value.float()  # or else they are cached features

    def encoder(self, settings: EncoderSettings) -> ImageEncoder:
        return ImageEncoder(settings, self.size)

    def example(self, batch: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.randint(256, (*batch, 3, *self.recorded_size), dtype=torch.uint8, generator=generator)


class OptionalCamera(Camera):
    """A camera that some of the data lacked. Black frames stand for it where it is absent."""

    def encoder(self, settings: EncoderSettings) -> ImageEncoder:
        return ImageEncoder(settings, self.size, optional=True)


class Text(NamedTuple):
    """An instruction's embedding, of length 1."""

    shape: tuple[int, ...]

    def names(self, key: Key, *, only_one: bool) -> list[str]:
        return list(schema.INSTRUCTION_NAMES)

    def convert(self, key: Key, value: Tensor) -> Tensor:
        return value

    def check(self, key: Key, value: Tensor) -> Tensor:
        return Vector(self.shape).check(key, value)

    def preprocess(self, value: Tensor) -> Tensor:
        return value * _TEXT_SCALE

    def encoder(self, settings: EncoderSettings) -> TextEncoder:
        return TextEncoder(self.shape[0])

    def example(self, batch: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.nn.functional.normalize(torch.randn(*batch, *self.shape, generator=generator), dim=-1)


Input = Vector | Camera | Text


def can_inspect(value: Tensor) -> bool:
    """Tell whether Python may branch on a tensor's values. It may not in a trace, an export, `vmap` or a CUDA graph."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or get_proxy_mode() is not None:
        return False
    return not (is_mapped(value) or value.is_meta or (value.is_cuda and torch.cuda.is_current_stream_capturing()))


def _require_finite(key: Key, value: Tensor) -> None:
    if can_inspect(value) and not value.isfinite().all():
        place = tuple((~value.isfinite()).nonzero()[0].tolist())
        raise DataError(f"the observation must be finite, but {key!r} has {value[place].item()} at {list(place)}")


def _require_shape(key: Key, value: Tensor, *shapes: tuple[int, ...]) -> None:
    if not any(value.shape[-len(shape) :] == shape for shape in shapes):
        wanted = " or ".join(map(str, dict.fromkeys(shapes)))
        raise DataError(f"the policy needs {key!r} to end in the shape {wanted}, but got {tuple(value.shape)}")
