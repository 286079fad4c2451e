"""The keys of a row, and what a reader hands over."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

Key = str | tuple[str, ...]
Size = tuple[int, int]
"""A frame's height and width."""

OBSERVATION = "observation"
STATE = ("observation", "state")
ENVIRONMENT_STATE = ("observation", "environment_state")
IMAGES = ("observation", "images")
ACTION = "action"
EPISODE = "episode"
STEP = "step"
INFO = "info"
ENV_INDEX = ("info", "env_index")
IS_INIT = "is_init"
MASK = "mask"
PRIORITY = "priority"
PRIORITY_WEIGHT = "priority_weight"
NEXT_OBSERVATION = ("next", "observation")
KNOWN = ("next", "known")
REWARD = ("next", "reward")
SUCCESS = ("next", "success")
TERMINAL = ("next", "terminal")
TIMEOUT = ("next", "timeout")
DONE = ("next", "done")
TERMINATED = ("next", "terminated")
TRUNCATED = ("next", "truncated")


def parts(key: Key) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else key


def within(key: Key, group: Key) -> bool:
    """Tell whether `key` is `group`, or is nested in it."""
    return parts(key)[: len(parts(group))] == parts(group)


def next_key(key: Key) -> tuple[str, ...]:
    return ("next", *parts(key))


def camera_key(camera: str) -> tuple[str, ...]:
    return (*IMAGES, camera)


@dataclass(frozen=True, kw_only=True)
class Clip:
    """Consecutive frames of one camera, not decoded yet."""

    source: str
    """Names the frames in error messages."""
    count: int
    decode: Callable[[], Iterator[np.ndarray]]
    """Yields RGB uint8 frames of shape (H, W, 3)."""
    files: Sequence[Path]
    selection: bytes
    """Tells these frames from others in the same files. With the files' content, it is their key in the cache."""


@dataclass(frozen=True)
class Footage:
    """All of one camera's frames."""

    clips: Sequence[Clip]

    def __len__(self) -> int:
        return sum(clip.count for clip in self.clips)


Observations = np.ndarray | Mapping[str, np.ndarray | Footage]


def by_key(observations: Observations) -> dict[Key, Any]:
    """Return each part of the observations under its key in a row."""
    if isinstance(observations, Mapping):
        return {(OBSERVATION, *name.split("/", 1)): part for name, part in observations.items()}
    return {OBSERVATION: observations}


@dataclass(kw_only=True)
class Recording:
    """Episodes laid end to end, as a source stores them. Row i of every array describes step i.

    A reader fills in what its source has and leaves the rest `None`; it works out no flag and no successor.
    """

    source: str
    """Names the data in error messages."""
    observations: Observations
    """One array, or several by name: `state`, `environment_state`, and RGB uint8 frames under `images/CAMERA`."""
    actions: np.ndarray
    rewards: np.ndarray | None = None
    terminals: np.ndarray | None = None
    timeouts: np.ndarray | None = None
    next_observations: np.ndarray | Mapping[str, np.ndarray] | None = None
    infos: dict[str, np.ndarray] | np.ndarray = field(default_factory=dict)
    """Other per-row values. A `/` in a name nests it."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """`fps` here gives the frame rate."""
    terminal_resets: bool = True
    """False where the agent walks on after a terminal, as in AntMaze."""
    successes: np.ndarray | None = None
    episode_lengths: Sequence[int] | None = None
    """For a source that keeps its episodes apart, not by flags."""
