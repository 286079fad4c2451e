"""A ResNet backbone from torchvision, keypoint pooling, and random crops and shifts."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rlpipe import hub
from rlpipe.errors import RlpipeError

IMAGENET = [(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)]
RESNET_18 = [2, 2, 2, 2]


class Backbone(nn.Module):
    """A ResNet's feature maps for frames from 0 to 1. `blocks` has one number per stage; ResNet-18 is [2, 2, 2, 2].

    With `imagenet` it is made for pretrained weights: their statistics, and frozen batch norm. Otherwise it has
    group norm, which works from a random start and with small batches.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, blocks: Sequence[int], *, imagenet: bool) -> None:
        from torchvision.models.resnet import BasicBlock, ResNet  # slow to import
        from torchvision.ops import FrozenBatchNorm2d

        super().__init__()
        self.blocks = list(blocks)
        norm = FrozenBatchNorm2d if imagenet else lambda channels: nn.GroupNorm(channels // 16, channels)
        whole = ResNet(BasicBlock, [*blocks, 1, 1, 1][:4], norm_layer=norm)
        self.resnet = nn.Sequential()
        for name, module in list(whole.named_children())[: 4 + len(blocks)]:
            self.resnet.add_module(name, module)
        self.channels = 32 * 2 ** len(blocks)
        for name, values in zip(("mean", "std"), IMAGENET if imagenet else [(0.5,) * 3] * 2, strict=True):
            self.register_buffer(name, torch.tensor(values)[:, None, None], persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        # With the channels last in memory, convolutions need no reordering, and pooling is vectorised.
        maps = ((frames - self.mean) / self.std).movedim(1, -1).contiguous().movedim(-1, 1)
        layers: list[Any] = list(self.resnet)
        convolution, norm, _, pool, *stages = layers
        maps = pool(_normed(maps, convolution, norm)).relu_()  # the two commute, and this order has less to do
        for block in (block for stage in stages for block in stage):
            inner = _normed(_normed(maps, block.conv1, block.bn1).relu_(), block.conv2, block.bn2)
            maps = (inner + (_normed(maps, *block.downsample) if block.downsample else maps)).relu_()
        return maps

    def load_pretrained(self, source: str, *, setting: str = "algo.pretrained") -> None:
        """Load ResNet-18's weights from a model on the hub, a `.safetensors` file or a `.pth` file."""
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        advice = f"Give a file of ResNet-18's weights as {setting}, or start from random ones with null"
        if self.blocks != RESNET_18[: len(self.blocks)]:
            raise RlpipeError(f"algo.pretrained needs algo.blocks={RESNET_18} or its start, not {self.blocks}")
        try:
            name = "model.safetensors"
            path = hub.fetch(source, "model", [name]) if hub.is_hub_id(source) else Path(source).expanduser()
            path = path / name if path.is_dir() else path
            weights = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
            self.resnet.load_state_dict({name: weights[name] for name in self.resnet.state_dict()})
        except (hub.Unavailable, OSError) as error:
            raise RlpipeError(f"cannot get the pretrained weights: {error}. {advice}") from error
        except (SafetensorError, pickle.UnpicklingError, RuntimeError, LookupError, EOFError, TypeError) as error:
            raise RlpipeError(f"{source} does not hold the weights of torchvision's ResNet-18. {advice}") from error


def _normed(maps: Tensor, convolution: Any, norm: Any) -> Tensor:
    """Return `norm(convolution(maps))`. A frozen batch norm is folded into the weights, which saves two passes."""
    if isinstance(norm, nn.GroupNorm):
        return norm(convolution(maps))
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    weight, bias = convolution.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale
    return nn.functional.conv2d(maps, weight, bias, convolution.stride, convolution.padding)


class KeypointEncoder(nn.Module):
    """Reduces feature maps to the expected positions of `keypoints` points, and mixes those."""

    def __init__(self, channels: int, keypoints: int) -> None:
        super().__init__()
        self.heat = nn.Conv2d(channels, keypoints, 1)
        self.mix = nn.Linear(2 * keypoints, 2 * keypoints)

    def forward(self, maps: Tensor) -> Tensor:
        return self.mix(spatial_softmax(self.heat(maps)).flatten(1)).relu()


def spatial_softmax(maps: Tensor) -> Tensor:
    """Return each map's expected (x, y), from -1 to 1."""
    attention = maps.float().flatten(2).softmax(-1).view(maps.shape)
    rows, columns = (torch.linspace(-1, 1, side, device=maps.device) for side in maps.shape[2:])
    return torch.stack([(attention.sum(2) * columns).sum(-1), (attention.sum(3) * rows).sum(-1)], dim=-1)


def crop(frames: Tensor, share: float, *, at_random: bool) -> Tensor:
    """Keep `share` of each side of (B, 3, H, W) frames: at a place of each frame's own, or in the centre."""
    for axis in (2, 3):
        side = frames.shape[axis]
        kept = max(1, round(side * share))
        if at_random:
            index = torch.randint(side - kept + 1, (len(frames), 1), device=frames.device)
            frames = _pick(frames, index + torch.arange(kept, device=frames.device), axis)
        else:
            frames = frames.narrow(axis, (side - kept) // 2, kept)
    return frames


def shift(frames: Tensor, pixels: int) -> Tensor:
    """Move each of (B, 3, H, W) frames by up to `pixels` each way. Its edges fill the gap."""
    for axis in (2, 3):
        side = frames.shape[axis]
        moves = torch.randint(-pixels, pixels + 1, (len(frames), 1), device=frames.device)
        frames = _pick(frames, (moves + torch.arange(side, device=frames.device)).clamp(0, side - 1), axis)
    return frames


def _pick(frames: Tensor, index: Tensor, axis: int) -> Tensor:
    """Take the rows or columns `index[i]` of frame i."""
    return frames.take_along_dim(index[:, None, :, None] if axis == 2 else index[:, None, None], axis)
