"""Recorded experience as TorchRL replay buffers."""

# ruff: noqa: E402
from rlpipe.imports import import_torchrl as _import_torchrl

_import_torchrl()

from rlpipe.buffers.d4rl import D4RLExperienceReplay
from rlpipe.buffers.segment_trees import stand_in_for_torchrls as _stand_in_for_torchrls

_stand_in_for_torchrls()

__all__ = ["D4RLExperienceReplay"]
