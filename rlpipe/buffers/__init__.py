"""Recorded experience as TorchRL replay buffers."""

# ruff: noqa: E402
from rlpipe.imports import import_torchrl as _import_torchrl

_import_torchrl()

from rlpipe.buffers.d4rl import D4RLExperienceReplay

__all__ = ["D4RLExperienceReplay"]
