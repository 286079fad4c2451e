"""`rlpipe.load`, which turns any source into a replay buffer."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from tensordict import TensorDictBase
from torchrl.data import ReplayBuffer, TensorDictReplayBuffer
from torchrl.data.replay_buffers import Sampler
from torchrl.envs import Transform

from rlpipe.buffers.buffer import OfflineBuffer
from rlpipe.buffers.table_layout import build_table
from rlpipe.buffers.tensordicts import readable
from rlpipe.buffers.windows import Offsets
from rlpipe.data.sources import LoadOptions, SourceLike, Sources
from rlpipe.images import ImageSize

Loadable: TypeAlias = SourceLike | TensorDictBase | ReplayBuffer | Sequence[SourceLike | TensorDictBase | ReplayBuffer]


def load(
    name_or_path: Loadable,
    batch_size: int | None = 256,
    use_timeout_as_done: bool = True,
    *,
    all_rows: bool = False,
    time_limit: int | None = None,
    windows: Offsets | None = None,
    cameras: Sequence[str] | None = None,
    image_size: ImageSize = None,
    fps: float | None = None,
    policy: str | None = None,
    skip_damaged: bool = False,
    timeout_at: int | None = None,
    cut_at: Sequence[int] | None = None,
    exclude_episodes: Sequence[int] | None = None,
    sampler: Sampler | None = None,
    transform: Transform | None = None,
    prefetch: int | None = None,
    pin_memory: bool = False,
    format: str | None = None,
    columns: Mapping[str, str | Sequence[str] | None] | None = None,
    weights: Sequence[float] | None = None,
    follow_links: bool = False,
    frames: str = "auto",
) -> TensorDictReplayBuffer:
    """Load recorded experience into a read-only replay buffer, with one row per transition.

    Args:
        name_or_path: A task's name, a file, a folder or a glob, a local Minari id, a data set's id on the Hugging
            Face hub, a dict of arrays under D4RL's or Gymnasium's names, a TensorDict or a TorchRL replay buffer, a
            data frame or an Arrow table, a `Recording`, or a list of any of these to join.
        batch_size: The number of rows in a sample.
        use_timeout_as_done: Whether `done` is `terminal or timeout`, or `terminal` alone.
        all_rows: Also sample rows that are neither terminal nor have a known successor, as imitation may.
        time_limit: The environment's step limit. It tells timeouts from terminals in data with `dones` alone, and
            cuts episodes in data that has neither timeouts nor successors.
        windows: Offsets in steps, by key: `{"action": range(100)}`. Each such key gains a time axis, and a mask under
            `("mask", *key)` that is false where the episode's edge is repeated.
        cameras: The cameras to keep. By default, all.
        image_size: The frames' `(height, width)`, or a limit on their shorter side.
        fps: The frame rate, in place of the source's.
        policy: In an RLlib log of several policies, the one to keep. By default, all.
        skip_damaged: Leave out damaged lines, episodes and files. `metadata["skipped"]` then names each.
        timeout_at: Treat a terminal as a timeout where it ends an episode of exactly this many steps.
        cut_at: Rows that end an episode, with no known successor.
        exclude_episodes: Episodes to leave out. Like those rows, they are numbered as without any repair.
        sampler, transform, prefetch, pin_memory: As in TorchRL's `TensorDictReplayBuffer`.
        format: The reader to use, such as `"d4rl"`. By default, the content decides.
        columns: The source's columns by their roles, such as `{"observation": ["stock", "day"], "action": "order"}`.
            A table needs them. In a robot's recording they replace the reader's own choice.
        weights: With a list of sources, each one's share of every batch. By default, all rows are equally likely.
        follow_links: Allow symbolic links that lead outside the data set.
        frames: `"cache"` decodes all frames once, into a file. `"video"` decodes them as they are sampled. `"auto"`
            chooses one of the two, and logs why. `"compact"` encodes them again, which changes their pixels slightly.

    Raises:
        DataError: The data is missing, damaged or inconsistent.
    """
    options = LoadOptions(
        use_timeout_as_done=use_timeout_as_done,
        time_limit=time_limit,
        cameras=cameras,
        image_size=image_size,
        fps=fps,
        format=format,
        columns=columns,
        weights=weights,
        follow_links=follow_links,
        frames=frames,
        policy=policy,
        skip_damaged=skip_damaged,
        timeout_at=timeout_at,
        cut_at=cut_at,
        exclude_episodes=exclude_episodes,
    )
    return OfflineBuffer(
        build_table(Sources(readable(name_or_path), options).episodes(), options),
        batch_size=batch_size,
        all_rows=all_rows,
        windows=windows,
        sampler=sampler,
        transform=transform,
        prefetch=prefetch,
        pin_memory=pin_memory,
    )
