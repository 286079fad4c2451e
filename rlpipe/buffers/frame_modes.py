"""Choose where each camera's frames come from during training: memory, a cache, or the source itself."""

import logging
import math
from collections.abc import Collection, Mapping

import numpy as np
import torch

from rlpipe import schema
from rlpipe.buffers import frame_cache
from rlpipe.buffers.compact_cache import compact_clip, compact_digest
from rlpipe.buffers.frame_cache import CacheEntry, FrameFit, Frames
from rlpipe.buffers.frame_decoder import FrameDecoder
from rlpipe.data.joining import as_lazy, blank
from rlpipe.data.options import LoadOptions
from rlpipe.errors import DataError
from rlpipe.images import ImageSize, resize, target_size
from rlpipe.schema import Episodes, Key, LazyFrames

log = logging.getLogger(__name__)

_QUICK_BYTES = 10**9
"""Pixels that are decoded within seconds."""
_DENSE_SPACING = 16
"""With key frames further apart, decoding at random would hold training up."""
_COMPACT = "frames=compact (data.frames) keeps a small copy that is quick to sample, with slightly changed pixels"


def prepare(
    episodes: Episodes, options: LoadOptions, *, shards: float = 1, quiet: bool = False
) -> tuple[dict[str, Frames], dict[str, torch.Tensor]]:
    """Return each camera's resized frames, and the episodes' final frames where no decoder gives them.

    Args:
        options: Its `frames` applies to lazy frames. Arrays stay in memory.
        shards: How many times as large as these episodes the whole data set is.
        quiet: The choice has been logged for another shard.
    """
    cameras, finals = _cameras(episodes.observations), _cameras(episodes.final_observations)
    image_size, mode = options.image_size, options.frames
    lazy = {name: part for name, part in cameras.items() if isinstance(part, LazyFrames)}
    entries = {name: CacheEntry(name, part, image_size) for name, part in lazy.items()}
    every = [(name, part) for name, part in (*lazy.items(), *finals.items()) if isinstance(part, LazyFrames)]
    in_order = sorted({name for name, part in every if not all(clip.take for clip in part.clips)})
    if mode == "auto" and entries:
        mode, why = _choose(entries.values(), shards, at_random=len(in_order) < len(entries))
        log.log(logging.DEBUG if quiet else logging.INFO, "Using frames=%s, because %s", mode, why)
    if mode == "video" and not quiet:
        _warn_of_slow_access(entries.values(), in_order)
    cached = {"video": in_order, "compact": []}.get(mode, list(entries))
    try:
        _require_room([entries[name] for name in cached if not entries[name].is_whole()])
        frames = {name: entries[name].frames() for name in cached}
        for name in sorted(entries.keys() - cached):
            last = as_lazy(finals[name] if finals else blank(lazy[name], len(episodes.ends)))
            frames[name] = _on_demand(entries[name], last, compact=mode == "compact")
        frames |= {name: _stored(name, part, image_size) for name, part in cameras.items() if name not in frames}
        stored = {name: _stored(name, finals[name], image_size).pixels for name in finals if not frames[name].decoder}
    except OSError as error:
        where = frame_cache.folder()
        raise DataError(f"cannot cache frames in {where} ({error}). Set RLPIPE_HOME to another folder") from error
    return frames, stored


def _cameras(parts: Mapping[Key, LazyFrames | np.ndarray]) -> dict[str, LazyFrames | np.ndarray]:
    return {key[-1]: part for key, part in parts.items() if schema.within(key, schema.IMAGES)}


def _choose(entries: Collection[CacheEntry], shards: float, *, at_random: bool) -> tuple[str, str]:
    """Return `cache` or `video`, and why. Both give the same pixels."""
    if not (missing := [entry for entry in entries if not entry.is_whole()]):
        return "cache", "the frames are in the cache already"
    if not at_random:
        return "cache", "these frames can only be decoded in order"
    needed = shards * sum(entry.bytes for entry in missing)
    try:
        free = frame_cache.free_bytes([entry.path for entry in missing])
    except OSError as error:
        return "video", f"{frame_cache.folder()} cannot be written ({error.strerror})"
    room = f"a cache takes {needed / 1e9:,.1f} GB of the {free / 1e9:,.1f} GB that are free"
    if needed > free:
        return "video", f"a cache would take {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free"
    if shards * sum(3 * entry.shape[0] * math.prod(entry.fit.recorded_size) for entry in missing) <= _QUICK_BYTES:
        return "cache", "the frames are few enough to decode within seconds"
    if (spacing := _key_frame_spacing(missing)) is None:
        return "cache", f"the frames are not in videos, and {room}"
    if spacing > _DENSE_SPACING:
        return "cache", f"the videos have a key frame only every {spacing:.0f} frames, and {room}. {_COMPACT}"
    return "video", (
        f"a key frame every {spacing:.0f} frames makes them quick to decode at random. If training waits for "
        f"frames, choose frames=cache (data.frames): {room}"
    )


def _key_frame_spacing(entries: Collection[CacheEntry]) -> float | None:
    """Return the mean over all frames that are in videos."""
    found = [(clip.key_frame_spacing, clip.count) for each in entries for clip in each.clips if clip.key_frame_spacing]
    return sum(spacing * count for spacing, count in found) / sum(count for _, count in found) if found else None


def _warn_of_slow_access(entries: Collection[CacheEntry], in_order: list[str]) -> None:
    if in_order:
        log.warning("The frames of %s can only be decoded in order, so they are cached", ", ".join(in_order))
    if (spacing := _key_frame_spacing(entries) or 0) > _DENSE_SPACING:
        log.warning("The videos have a key frame only every %.0f frames, so sampling is slow. %s", spacing, _COMPACT)


def _require_room(entries: list[CacheEntry]) -> None:
    needed = sum(entry.bytes for entry in entries)
    if entries and needed > (free := frame_cache.free_bytes([entry.path for entry in entries])):
        raise DataError(
            f"the decoded frames need {needed / 1e9:.1f} GB in {frame_cache.folder()}, which has {free / 1e9:.1f} GB "
            "free. Choose fewer cameras (data.cameras), smaller frames (data.image_size) or another way to read them "
            "(data.frames), or move RLPIPE_HOME"
        )


def _on_demand(entry: CacheEntry, finals: LazyFrames, *, compact: bool) -> Frames:
    if compact:
        parts = [entry, CacheEntry(entry.camera, finals, entry.fit.size)]
        decoder = FrameDecoder(list(map(compact_clip, parts)), entry.fit.size, FrameFit(entry.fit.size, None))
    else:
        decoder = FrameDecoder([*entry.clips, *finals.clips], entry.fit.size, entry.fit)
    digest = compact_digest(entry) if compact else entry.digest
    return Frames.on_demand(decoder, entry.shape[0], entry.fit.recorded_size, digest)


def _stored(camera: str, part: LazyFrames | np.ndarray, image_size: ImageSize) -> Frames:
    if isinstance(part, LazyFrames):
        return CacheEntry(camera, part, image_size).frames()
    pixels = torch.from_numpy(np.require(part, requirements=["W"]))
    recorded = pixels.shape[2], pixels.shape[3]
    return Frames(resize(pixels, target_size(recorded, image_size)).contiguous(), recorded)
