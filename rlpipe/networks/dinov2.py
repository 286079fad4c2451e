"""DINOv2-small (Oquab et al., 2023) as timm's vision transformer, whose names for the weights stay the same."""

import math
from pathlib import Path

import torch
from torch import Tensor, nn

from rlpipe import hub
from rlpipe.errors import RlpipeError, import_extra
from rlpipe.networks.vision import IMAGENET
from rlpipe.schema import Size

PATCH, WIDTH, _DEPTH, _HEADS = 14, 384, 12, 6

# From the names in facebook/dinov2-small to timm's.
_RENAMED = {
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.": "",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "attention.attention": "attn",
    "layer_scale": "ls",
    "lambda1": "gamma",
    "layernorm": "norm",
}


class DINOv2Backbone(nn.Module):
    """Gives the (B, 384, *grid) patch tokens of frames from 0 to 1, which it resizes to that many whole patches."""

    def __init__(self, grid: Size) -> None:
        super().__init__()
        self.grid, self.size = grid, (PATCH * grid[0], PATCH * grid[1])
        self.transformer = import_extra("timm.models.vision_transformer", "pretrained").VisionTransformer(
            self.size, PATCH, num_classes=0, embed_dim=WIDTH, depth=_DEPTH, num_heads=_HEADS, init_values=1e-5
        )
        self.register_buffer("statistics", torch.tensor(IMAGENET)[..., None, None], persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        mean, std = self.get_buffer("statistics")
        frames = nn.functional.interpolate(frames, self.size, mode="bilinear")
        return self.transformer.forward_features((frames - mean) / std)[:, 1:].mT.unflatten(-1, self.grid)

    def load_pretrained(self, source: str, *, setting: str) -> None:
        """Load the weights from a model on the hub, its folder or its `.safetensors` file, with either set of names."""
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        name, advice = "model.safetensors", f"Give a file of DINOv2-small's weights as {setting}"
        try:
            path = hub.fetch(source, "model", [name]) if hub.is_hub_id(source) else Path(source).expanduser()
            weights = {_renamed(key): value for key, value in load_file(path / name if path.is_dir() else path).items()}
            for key in (key for key in self.transformer.state_dict() if "qkv" in key and key not in weights):
                weights[key] = torch.cat([weights[key.replace("qkv", part)] for part in ("query", "key", "value")])
            weights["pos_embed"] = self._resized(weights["pos_embed"])
            self.transformer.load_state_dict({key: weights[key] for key in self.transformer.state_dict()})
        except (hub.Unavailable, OSError) as error:
            raise RlpipeError(f"cannot get the pretrained weights: {error}. {advice}") from error
        except (SafetensorError, RuntimeError, LookupError) as error:
            raise RlpipeError(f"{source} does not hold the weights of DINOv2-small. {advice}") from error

    def _resized(self, positions: Tensor) -> Tensor:
        square = positions[:, 1:].mT.unflatten(-1, (math.isqrt(positions.shape[1]), -1))
        patches = nn.functional.interpolate(square, self.grid, mode="bicubic").flatten(2).mT
        return torch.cat([positions[:, :1], patches], dim=1)


def _renamed(key: str) -> str:
    for old, new in _RENAMED.items():
        key = key.replace(old, new)
    return key
