"""Recorded experience as TorchRL replay buffers."""

from rlpipe.buffers.d4rl import D4RLExperienceReplay

__all__ = ["D4RLExperienceReplay"]
