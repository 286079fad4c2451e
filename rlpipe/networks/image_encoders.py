"""The image encoders that `encoder.name` chooses among. Stored runs rely on their defaults."""

import inspect
import math
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field, ValidationError, validate_call
from torch import Tensor, nn

from rlpipe.errors import RlpipeError
from rlpipe.images import is_present
from rlpipe.networks.dinov2 import PATCH, WIDTH, DINOv2Backbone
from rlpipe.networks.encoders import EncoderSettings
from rlpipe.networks.mlp import start_orthogonal
from rlpipe.networks.vision import RESNET_18, Backbone
from rlpipe.schema import Size

Width = Annotated[int, Field(strict=True, gt=0, le=10**6)]

_LARGEST_CONV_MAP, _LARGEST_RESNET_MAP, _RESNET_STRIDE = 8, 4, 32


class ConvEncoder(nn.Module):
    """At least two 3x3 convolutions, which halve the frame until no side is longer than 8, and a projection."""

    @validate_call
    def __init__(self, size: Size, /, *, channels: Width = 32, features: Width = 64) -> None:
        super().__init__()
        self.features = features
        layers: list[nn.Module] = []
        while (stride := 2 if max(size) > _LARGEST_CONV_MAP else 1) > 1 or len(layers) < 4:
            layers += [nn.Conv2d(channels if layers else 3, channels, 3, stride, padding=1), nn.ReLU()]
            size = _shrunk(size, stride)
        self.layers = nn.Sequential(*layers, *_projection(channels * math.prod(size), features))
        start_orthogonal(self)

    def forward(self, frames: Tensor) -> Tensor:
        return self.layers(frames - 0.5)


class Pretrained(nn.Module):
    """An encoder whose `maps` come from a backbone that may be frozen. Its `head` is always trained.

    A frozen one also takes what `maps` gave, in place of frames.
    """

    backbone: Any
    pool: nn.Module
    head: nn.Module

    def __init__(self, features: int, pretrained: str | None, *, frozen: bool) -> None:
        super().__init__()
        if frozen and pretrained is None:
            raise RlpipeError("encoder.kwargs.frozen needs weights to keep. Give encoder.kwargs.pretrained")
        self.features, self.pretrained, self.frozen = features, pretrained, frozen

    def maps(self, frames: Tensor) -> Tensor:
        return self.pool(self.backbone(frames))

    def load_pretrained(self) -> None:
        if self.pretrained is not None:
            self.backbone.load_pretrained(self.pretrained, setting="encoder.kwargs.pretrained")

    def frozen_maps(self, frames: Tensor) -> Tensor:
        """Return the maps in the precision in which they are cached, so that acting sees what training saw."""
        return self.maps(frames).half()

    def forward(self, frames: Tensor) -> Tensor:
        if not self.frozen:
            return self.head(self.maps(frames))
        return self.head((self.frozen_maps(frames) if frames.shape[1] == 3 else frames).float())


class ResNet18(Pretrained):
    """ResNet-18's feature maps, pooled to at most 4x4 so that they keep positions, and a projection."""

    @validate_call
    def __init__(
        self, size: Size, /, *, pretrained: str | None = None, features: Width = 64, frozen: bool = False
    ) -> None:
        super().__init__(features, pretrained, frozen=frozen)
        self.backbone = Backbone(RESNET_18, imagenet=pretrained is not None).requires_grad_(not frozen)
        size = _shrunk(size, _RESNET_STRIDE)
        kernel = math.ceil(max(size) / _LARGEST_RESNET_MAP)
        inputs = self.backbone.channels * math.prod(_shrunk(size, kernel))
        self.pool = nn.MaxPool2d(kernel, ceil_mode=True)
        self.head = nn.Sequential(nn.Identity(), *_projection(inputs, features))  # checkpoints number these layers


class DINOv2(Pretrained):
    """DINOv2-small's patch tokens (Oquab et al., 2023), averaged to at most 4x4, and a projection."""

    @validate_call
    def __init__(
        self,
        size: Size,
        /,
        *,
        pretrained: str | None = "facebook/dinov2-small",
        features: Width = 64,
        frozen: bool = True,
    ) -> None:
        super().__init__(features, pretrained, frozen=frozen)
        grid = _shrunk(size, PATCH)
        self.backbone = DINOv2Backbone(grid).requires_grad_(not frozen)
        self.pool = nn.AvgPool2d(kernel := math.ceil(max(grid) / _LARGEST_RESNET_MAP), ceil_mode=True)
        self.head = nn.Sequential(*_projection(WIDTH * math.prod(_shrunk(grid, kernel)), features))


IMAGE_ENCODERS: dict[str, Any] = {
    "conv": ConvEncoder,
    "resnet18": ResNet18,
    "resnet18_imagenet": partial(ResNet18, pretrained="timm/resnet18.a1_in1k"),
    "dinov2": DINOv2,
}


class ImageEncoder(nn.Module):
    """Runs the network that `settings` names on one camera's frames, with any batch axes, and gives `size` features.

    A class of the user's is called with the settings' `kwargs` alone. It maps (B, 3, H, W) floats from 0 to 1 to one
    tensor of shape (B, ...), and may have a method `load_pretrained()`.

    Where an `optional` camera is absent, its features are zeros.
    """

    def __init__(self, settings: EncoderSettings, frame_size: Size, *, optional: bool = False) -> None:
        super().__init__()
        self.optional = optional
        if isinstance(settings.name, type):
            self.network = _custom(settings.name, dict(settings.kwargs))
            self.size = _output_size(self.network, frame_size)
        else:
            network = _built_in(settings.name or "conv", frame_size, dict(settings.kwargs))
            self.network, self.size = network, network.features

    def forward(self, frames: Tensor) -> Tensor:
        features = self.network(frames.reshape(-1, *frames.shape[-3:]))
        features = features.float().reshape(*frames.shape[:-3], self.size)
        return features.where(is_present(frames)[..., None], 0) if self.optional else features

    def load_pretrained(self) -> None:
        if load := getattr(self.network, "load_pretrained", None):
            load()


def _built_in(name: str, frame_size: Size, kwargs: dict[str, Any]) -> Any:
    if name not in IMAGE_ENCODERS:
        raise RlpipeError(f"encoder.name={name} must be {', '.join(IMAGE_ENCODERS)} or your own MODULE.CLASS")
    try:
        return IMAGE_ENCODERS[name](frame_size, **kwargs)
    except ValidationError as error:
        first, known = error.errors()[0], list(inspect.signature(IMAGE_ENCODERS[name]).parameters)[1:]
        raise RlpipeError(
            f"encoder.kwargs.{first['loc'][0]}: {first['msg']}. The encoder {name} takes: {', '.join(known)}"
        ) from error


def _custom(kind: type, kwargs: dict[str, Any]) -> nn.Module:
    if not issubclass(kind, nn.Module):
        raise RlpipeError(f"encoder.name: {kind.__name__} is not a subclass of torch.nn.Module")
    try:
        return kind(**kwargs)
    except TypeError as error:
        raise RlpipeError(f"cannot build {kind.__name__} from encoder.kwargs={kwargs}: {error}") from error


@torch.no_grad()
def _output_size(network: nn.Module, frame_size: Size) -> int:
    """Find the size by a trial call, which also gives lazy layers their weights."""
    shape, modes = (2, 3, *frame_size), [(module, module.training) for module in network.modules()]
    wanted = f"the encoder {type(network).__name__} must map frames of shape {shape} to one tensor with 2 rows"
    try:
        features = network.eval()(torch.zeros(shape))
    except (RuntimeError, TypeError, ValueError) as error:
        raise RlpipeError(f"{wanted}, but it raised: {error}") from error
    for module, training in modes:
        module.training = training
    if not isinstance(features, Tensor) or features.shape[:1] != (2,):
        found = tuple(features.shape) if isinstance(features, Tensor) else f"a {type(features).__name__}"
        raise RlpipeError(f"{wanted}, but it gave {found}")
    return features[0].numel()


def _shrunk(size: Size, factor: int) -> Size:
    return math.ceil(size[0] / factor), math.ceil(size[1] / factor)


def _projection(inputs: int, features: int) -> list[nn.Module]:
    """Return DrQ's last layers, which keep features on the scale of a normalised state."""
    return [nn.Flatten(), nn.Linear(inputs, features), nn.LayerNorm(features), nn.Tanh()]
