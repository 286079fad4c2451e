"""The keys of a row, what a reader hands over, and what a writer is given."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlpipe.errors import DataError

Key = str | tuple[str, ...]
Size = tuple[int, int]
"""A frame's height and width."""
Texts = dict[tuple[str, ...], list[Any] | np.ndarray]
"""Columns that hold text, or anything else but numbers, by their paths in the metadata."""

TEXTS = "rlpipe_texts"
"""The key of a recording's metadata under which a reader hands over its `Texts`."""

OBSERVATION = "observation"
STATE = ("observation", "state")
ENVIRONMENT_STATE = ("observation", "environment_state")
IMAGES = ("observation", "images")
INSTRUCTION = ("observation", "instruction")
"""The embedding of the task's text."""
INSTRUCTION_NAMES = ("task", "prompt", "instruction", "language_instruction")
"""What a caller's observation, or an environment's info, may call that text."""
ACTION = "action"
GOAL = "goal"
"""The observation that a goal-conditioned policy is to reach. It is nested as `observation` is."""
GOALS = "goals"
"""In a training batch, the hindsight goals by their names. Each has an `observation`, `reached` and any `subgoal`."""
EPISODE = "episode"
STEP = "step"
INFO = "info"
ENV_INDEX = ("info", "env_index")
SOURCE = ("info", "source")
TASK_INDEX = ("info", "task_index")
IS_INIT = "is_init"
ACTION_MASK = ("info", "action_mask")
"""Which of the discrete actions were allowed: a boolean for each."""
PROBABILITY = ("info", "probability")
"""The probability with which the logged action was chosen."""
LAST_REWARD = "reward"
RETURN_TO_GO = "return_to_go"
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
    """Return a key as a tuple, even if it is not nested."""
    return (key,) if isinstance(key, str) else key


def name_of(key: Key) -> str:
    return "/".join(parts(key))


def within(key: Key, group: Key) -> bool:
    """Tell whether `key` is `group`, or is nested in it."""
    return parts(key)[: len(parts(group))] == parts(group)


def next_key(key: Key) -> tuple[str, ...]:
    return ("next", *parts(key))


def mask_key(key: Key) -> tuple[str, ...]:
    return (MASK, *parts(key))


def camera_key(camera: str) -> tuple[str, ...]:
    return (*IMAGES, camera)


@dataclass(frozen=True, kw_only=True)
class Goals:
    """How to draw one hindsight goal for each row. Whatever share `current` and `random` leave is of later steps."""

    current: float = 0.0
    """The share of goals that are the row's own observation."""
    random: float = 0.0
    """The share that are any row's."""
    discount: float | None = None
    """A later goal lies a geometric number of steps ahead, or with None uniformly in the rest of the episode."""
    steps: int | None = None
    """In place of that, it lies this many steps ahead. No goal lies past its episode's end."""
    subgoal_steps: int | None = None
    """Also give the observation this many steps ahead, or the later goal if that comes sooner."""

    def __post_init__(self) -> None:
        if min(self.current, self.random) < 0 or self.current + self.random > 1 + 1e-9:
            raise DataError(
                f"the shares of current and random goals, {self.current} and {self.random}, must sum to at most 1"
            )
        if self.discount is not None and not 0 <= self.discount < 1:
            raise DataError(f"hindsight goals need a discount below 1, not {self.discount}")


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
    take: Callable[[np.ndarray], Iterator[np.ndarray]] | None = None
    """Yields the frames at some rising places, from any thread. Without it, the frames must be cached for training."""
    size: Size | None = None
    """The frames' size, if it is known without decoding."""
    key_frame_spacing: float | None = None
    """In a video, the frames from one key frame to the next. A random frame costs about half as many."""

    def where(self, mask: np.ndarray) -> "Clip":
        """Return the frames where `mask` is true."""
        if mask.all():
            return self
        return self._part(np.flatnonzero(mask), b" where " + np.packbits(mask).tobytes())

    def pick(self, row: int) -> "Clip":
        """Return one of the frames alone."""
        return self._part(np.array([row]), f" at {row}".encode())

    def _part(self, rows: np.ndarray, name: bytes) -> "Clip":
        part = replace(self, count=len(rows), selection=self.selection + name)
        if (take := self.take) is not None:
            return replace(part, decode=partial(take, rows), take=lambda places: take(rows[places]))
        wanted = np.bincount(rows).tolist()
        return replace(part, decode=lambda: compress(islice(self.decode(), len(wanted)), wanted))


@dataclass(frozen=True)
class LazyFrames:
    """All of one camera's frames, which are decoded only when they are needed."""

    clips: Sequence[Clip]

    def __len__(self) -> int:
        return sum(clip.count for clip in self.clips)

    def __iter__(self) -> Iterator[np.ndarray]:
        """Yield each frame, with shape (H, W, 3)."""
        for clip in self.clips:
            yield from islice(clip.decode(), clip.count)

    def frame_size(self) -> Size:
        """Return the size of the first frame."""
        if (clip := self.clips[0]).size:
            return clip.size
        if (first := next(clip.decode(), None)) is None or not first.size:
            raise DataError(f"{clip.source}: its first frame is missing or empty")
        return first.shape[0], first.shape[1]

    def __getitem__(self, rows: np.ndarray) -> "LazyFrames":
        firsts = np.cumsum([0, *(clip.count for clip in self.clips)])
        numbers = np.searchsorted(firsts, rows, side="right") - 1
        places = zip(numbers.tolist(), (rows - firsts[numbers]).tolist(), strict=True)
        return LazyFrames([self.clips[number].pick(row) for number, row in places])

    def where(self, mask: np.ndarray) -> "LazyFrames":
        """Return the frames where `mask` is true. A clip with none of them is never opened."""
        masks = np.split(mask, np.cumsum([clip.count for clip in self.clips])[:-1])
        return LazyFrames([clip.where(own) for clip, own in zip(self.clips, masks, strict=True) if own.any()])


Observations = np.ndarray | Mapping[str, np.ndarray | LazyFrames]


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
    next_observations: Observations | None = None
    infos: dict[str, np.ndarray] | np.ndarray = field(default_factory=dict)
    """Other per-row values. A `/` in a name nests it."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """`fps` here gives the frame rate."""
    terminal_resets: bool = True
    """False where the agent walks on after a terminal, as in AntMaze."""
    successes: np.ndarray | None = None
    episode_lengths: Sequence[int] | None = None
    """For a source that keeps its episodes apart, not by flags."""
    dones: np.ndarray | None = None
    """In place of `terminals` and `timeouts`, for a source that does not say which of the two an end is."""
    steps: np.ndarray | None = None
    """Each row's step as recorded, from 0. It tells an episode's true length where rows are missing."""


class Share(NamedTuple):
    """One of several joined sources, and its weight in every batch."""

    source: str
    weight: float
    end: int
    """The row after its last. It starts where the source before it ends."""


@dataclass(kw_only=True)
class Episodes:
    """Whole episodes, checked and with their ends decided. Frames are (N, 3, H, W), or not decoded yet."""

    source: str
    observations: dict[Key, np.ndarray | LazyFrames]
    columns: dict[Key, np.ndarray]
    """The action, both flags, and any reward, success and infos. Rewards and flags have no trailing axis."""
    ends: np.ndarray
    """Each episode's last row."""
    final_observations: dict[Key, np.ndarray | LazyFrames]
    """The successors of those rows. Empty where none is known."""
    known: np.ndarray
    """Per episode, whether its entry in `final_observations` was recorded."""
    metadata: dict[str, Any]
    undecided: np.ndarray | None = None
    """For a source with `dones` alone: per episode, its length if it ends in one, or else 0."""
    unflagged: np.ndarray | None = None
    """Per episode, whether it ends only because the rows do, or its stored successor is not the following row."""
    kept_apart: bool = False
    """The source stores each episode by itself, so its ends do not rest on flags."""
    texts: Texts = field(default_factory=dict)
    shares: Sequence[Share] = ()
    """Empty if all rows are equally likely."""

    def __len__(self) -> int:
        return int(self.ends[-1]) + 1

    def lengths(self) -> np.ndarray:
        return np.diff(self.ends, prepend=-1)

    def spans(self) -> list[slice]:
        """Return each episode's rows."""
        return [slice(*pair) for pair in pairwise([0, *(self.ends + 1).tolist()])]


def clips_apart(frames: np.ndarray | LazyFrames) -> list[np.ndarray] | list[LazyFrames]:
    """Split a camera's frames into the parts that can be damaged alone."""
    return [LazyFrames([clip]) for clip in frames.clips] if isinstance(frames, LazyFrames) else [frames]


def each_frame(frames: np.ndarray | LazyFrames) -> Iterator[np.ndarray]:
    """Yield a camera's frames, with shape (H, W, 3)."""
    return iter(frames if isinstance(frames, LazyFrames) else frames.transpose(0, 2, 3, 1))
