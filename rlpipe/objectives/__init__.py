"""Algorithms, and what is needed to write one."""

# ruff: noqa: E402
from rlpipe.imports import import_torchrl as _import_torchrl

_import_torchrl()

from rlpipe.networks.encoders import ObservationEncoder
from rlpipe.objectives.base import Objective
from rlpipe.objectives.stages import Adam, Descend, Stage, Track
from rlpipe.objectives.stock import TorchRLLoss
from rlpipe.schema import Goals

__all__ = ["Adam", "Descend", "Goals", "Objective", "ObservationEncoder", "Stage", "TorchRLLoss", "Track"]
