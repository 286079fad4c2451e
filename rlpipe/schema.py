"""The keys of a row, and what a reader hands over."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

Key = str | tuple[str, ...]

OBSERVATION = "observation"
ACTION = "action"
EPISODE = "episode"
STEP = "step"
INFO = "info"
NEXT_OBSERVATION = ("next", "observation")
KNOWN = ("next", "known")
REWARD = ("next", "reward")
TERMINAL = ("next", "terminal")
TIMEOUT = ("next", "timeout")
DONE = ("next", "done")
TERMINATED = ("next", "terminated")
TRUNCATED = ("next", "truncated")


@dataclass(kw_only=True)
class Recording:
    """Episodes laid end to end, as a source stores them. Row i of every array describes step i.

    A reader fills in what its source has and leaves the rest `None`; it works out no flag and no successor.
    """

    source: str
    """Names the data in error messages."""
    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray | None = None
    terminals: np.ndarray | None = None
    timeouts: np.ndarray | None = None
    next_observations: np.ndarray | None = None
    infos: dict[str, np.ndarray] | np.ndarray = field(default_factory=dict)
    """Other per-row values. A `/` in a name nests it."""
    metadata: dict[str, Any] = field(default_factory=dict)
    terminal_resets: bool = True
    """False where the agent walks on after a terminal, as in AntMaze."""
