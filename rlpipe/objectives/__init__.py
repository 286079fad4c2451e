"""Algorithms, and what is needed to write one."""

from rlpipe.objectives.base import Objective
from rlpipe.objectives.stages import Adam, Descend, Stage, Track
from rlpipe.objectives.stock import TorchRLLoss

__all__ = ["Adam", "Descend", "Objective", "Stage", "TorchRLLoss", "Track"]
