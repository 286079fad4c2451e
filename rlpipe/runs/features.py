"""Train on cached features in place of frames, where the image encoder is frozen."""

import logging
from functools import partial

import torch
from torch import Tensor

from rlpipe.buffers.feature_cache import cached_features
from rlpipe.buffers.samplers import Sampler
from rlpipe.buffers.table import Table
from rlpipe.config.settings import Settings
from rlpipe.images import is_present
from rlpipe.networks.encoders import encoders_in
from rlpipe.networks.image_encoders import Pretrained
from rlpipe.objectives import Objective
from rlpipe.runs.context import RunContext
from rlpipe.schema import Key

log = logging.getLogger(__name__)


def frozen_encoders(objective: Objective) -> dict[Key, Pretrained]:
    """Return the network of each camera whose backbone is frozen."""
    return {
        key: network
        for owner in encoders_in(objective)
        for key, encoder in zip(owner.keys, owner.encoders, strict=True)
        if isinstance(network := getattr(encoder, "network", None), Pretrained) and network.frozen
    }


def use_cached_features(settings: Settings, objective: Objective, context: RunContext, sampler: Sampler | None) -> None:
    """Make the sampler read features. Call this once the encoders have their weights."""
    if sampler is None or not settings.encoder.cache or not (encoders := frozen_encoders(objective)):
        return
    table = sampler.windows.storage
    obstacles = {
        "encoder.shift or augment.* changes the frames": settings.encoder.shift or settings.augment.of_frames,
        "online training collects new frames": settings.online.steps,
        "data.window reads a few files at a time": settings.data.window,
        "the buffer has a transform": not isinstance(table, Table),
    }
    if why := next(filter(obstacles.get, obstacles), None):
        log.info("The frozen encoder's features are not cached, because %s", why)
    elif not encoders.keys() <= table.lookups.keys():  # seeds share a sampler
        for key, network in encoders.items():
            weights = [weight.cpu().numpy().tobytes() for weight in network.backbone.state_dict().values()]
            encode = partial(_encode, network, context.precision.device, key[-1] in context.profile.optional_cameras)
            table = table.extended(cached_features(table, key, encode, weights))
        sampler.windows = sampler.windows.over(table)
        log.info("The encoder is frozen, so training reads its cached features")


@torch.no_grad()
def _encode(network: Pretrained, device: torch.device, optional: bool, frames: Tensor) -> Tensor:
    maps = network.frozen_maps(frames.to(device) / 255).cpu()
    return maps * is_present(frames)[:, None, None, None] if optional else maps
