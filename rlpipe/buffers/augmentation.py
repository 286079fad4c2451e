"""Batch transforms that change frames and instructions at random. They run on the device, and only in training."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rlpipe import schema
from rlpipe.buffers.storage import Batch
from rlpipe.schema import Key

_LUMA = np.array([0.299, 0.587, 0.114])
_YIQ = np.array([_LUMA, [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_COMPARED_INSTRUCTIONS = 1000


class RandomShift:
    """Moves each row's frames by up to `pixels` in each direction, and repeats the edge (Kostrikov et al., 2020).

    Each camera and its successor move on their own. The frames of one window move together.
    """

    def __init__(self, pixels: int) -> None:
        self.pixels = pixels

    def __call__(self, batch: Batch, rng: np.random.Generator) -> Batch:
        return batch | {key: self._shifted(batch[key], rng) for key in _frame_keys(batch)}

    def _shifted(self, frames: Tensor, rng: np.random.Generator) -> Tensor:
        count, (height, width) = len(frames), frames.shape[-2:]
        padded = torch.nn.functional.pad(frames.flatten(1, -3), (self.pixels,) * 4, mode="replicate")
        top, left = torch.from_numpy(rng.integers(2 * self.pixels + 1, size=(2, count))).to(frames.device)
        crops = padded.unfold(2, height, 1).unfold(3, width, 1)
        return crops[torch.arange(count, device=frames.device), :, top, left].reshape(frames.shape).contiguous()


@dataclass(frozen=True, kw_only=True)
class Augment:
    """Changes each row's colours and view, by amounts that are drawn uniformly up to the given ones.

    Each camera gets amounts of its own. The frames of one window, and their successors, get the same ones.
    A black frame stays black, since it stands for a camera that is absent.
    """

    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0
    rotation: float = 0.0
    crop: float = 0.0

    def __call__(self, batch: Batch, rng: np.random.Generator) -> Batch:
        changed, draws = {}, dict[str, np.ndarray]()
        for key in _frame_keys(batch):
            frames = batch[key].reshape(len(batch[key]), -1, *batch[key].shape[-3:]).float()
            if key[-1] not in draws:
                draws[key[-1]] = rng.uniform(-1, 1, (7, len(frames)))
            if self.rotation or self.crop:
                frames = self._moved(frames, *draws[key[-1]][:3])
            if self.brightness or self.contrast or self.saturation or self.hue:
                frames = self._coloured(frames, *draws[key[-1]][3:])
            changed[key] = frames.round_().clamp_(0, 255).to(torch.uint8).reshape(batch[key].shape)
        return batch | changed

    def _moved(self, frames: Tensor, turn: np.ndarray, right: np.ndarray, down: np.ndarray) -> Tensor:
        angle, kept, aspect = math.radians(self.rotation) * turn, 1 - self.crop, frames.shape[-2] / frames.shape[-1]
        cos, sin = kept * np.cos(angle), kept * np.sin(angle)
        maps = np.array([[cos, -sin * aspect, self.crop * right], [sin / aspect, cos, self.crop * down]])
        stacked = frames.flatten(1, 2)
        grid = functional.affine_grid(_like(maps.transpose(2, 0, 1), frames), list(stacked.shape), align_corners=False)
        return functional.grid_sample(stacked, grid, padding_mode="border", align_corners=False).view_as(frames)

    def _coloured(self, frames: Tensor, *draws: np.ndarray) -> Tensor:
        """Apply all four changes as one affine map of each pixel. Hue and saturation turn and scale YIQ's chroma."""
        amounts = (self.brightness, self.contrast, self.saturation)
        brightness, contrast, saturation = (1 + amount * draw for amount, draw in zip(amounts, draws, strict=False))
        cos, sin = (saturation * part(2 * np.pi * self.hue * draws[3]) for part in (np.cos, np.sin))
        chroma = np.array([[1 + 0 * cos, 0 * cos, 0 * cos], [0 * cos, cos, sin], [0 * cos, -sin, cos]]).transpose(
            2, 0, 1
        )
        mixing = (brightness * contrast)[:, None, None] * np.linalg.inv(_YIQ) @ chroma @ _YIQ
        pixels = frames.flatten(-2)
        grey = _like((brightness * (1 - contrast))[:, None, None, None] * _LUMA, frames) @ pixels.mean(-1, keepdim=True)
        return (_like(mixing[:, None], frames) @ pixels).add_(grey).view_as(frames)


class InstructionNoise:
    """Adds Gaussian noise to instructions' embeddings, so that a policy takes a new wording for the nearest it knows.

    The noise's standard deviation is `share` of the distance between near instructions. That is the first decile of
    the distances from each to its nearest other.
    """

    def __init__(self, embeddings: Tensor, share: float) -> None:
        distinct = embeddings.unique(dim=0)
        distances = torch.cdist(distinct[:: math.ceil(len(distinct) / _COMPARED_INSTRUCTIONS)], distinct)
        nearest = distances.topk(min(2, len(distinct)), largest=False).values[:, -1]
        self.spread = share * float(nearest.quantile(0.1))

    def __call__(self, batch: Batch, rng: np.random.Generator) -> Batch:
        keys = [key for key in (schema.INSTRUCTION, schema.next_key(schema.INSTRUCTION)) if key in batch]
        first = batch[keys[0]]
        noise = _like(self.spread * rng.standard_normal((len(first), first.shape[-1]), np.float32), first)
        return batch | {key: batch[key] + noise.view(-1, *[1] * (batch[key].ndim - 2), noise.shape[1]) for key in keys}


def _frame_keys(batch: Batch) -> list[Key]:
    return [
        key for key in batch if schema.IMAGES[1] in schema.parts(key)[1:-1] and key[0] not in (schema.MASK, schema.INFO)
    ]


def _like(values: np.ndarray, example: Tensor) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values, np.float32)).to(example.device, non_blocking=True)
