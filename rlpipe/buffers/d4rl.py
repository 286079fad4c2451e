"""`D4RLExperienceReplay`, with the options that TorchRL's class had in 2023."""

import logging
from functools import partial
from itertools import islice

import numpy as np
from torchrl.data.replay_buffers import Sampler
from torchrl.envs import Transform

from rlpipe import schema
from rlpipe.buffers.buffer import OfflineBuffer
from rlpipe.buffers.table_layout import build_table
from rlpipe.data.sources import LoadOptions, Source, SourceLike, Sources
from rlpipe.data.texts import metadata_of_rows
from rlpipe.data.validation import checked
from rlpipe.errors import DataError
from rlpipe.schema import Recording
from rlpipe.tasks import LOCOMOTION_STEP_LIMIT

log = logging.getLogger(__name__)


class D4RLExperienceReplay(OfflineBuffer):
    """A D4RL data set as a read-only replay buffer. The d4rl package is not needed.

    Args:
        name_or_path: A task's name, an HDF5 file, or the dict that d4rl's `get_dataset()` returns.
        batch_size: The number of rows in a sample, or of episodes under `split_trajs`.
        split_trajs: Hold whole episodes, padded with zeros to the longest, with a `mask` of the recorded steps.
        from_env: True gives the rows of `rlpipe.load`. False gives exactly the transitions of
            `d4rl.qlearning_dataset`, faults included, for reproducing papers.
        terminate_on_end: The option of `qlearning_dataset`, which keeps the rows at time limits.
            With `from_env=True` they are always kept.
        use_timeout_as_done: Whether `done` is `terminal or timeout`, or `terminal` alone.
        time_limit: The environment's step limit, for data without `timeouts` whose task is not known.
        all_rows, sampler, transform, prefetch, pin_memory: As in `rlpipe.load`.
    """

    def __init__(
        self,
        name_or_path: SourceLike,
        batch_size: int | None = 256,
        *,
        split_trajs: bool = False,
        from_env: bool = True,
        terminate_on_end: bool = False,
        use_timeout_as_done: bool = True,
        all_rows: bool = False,
        time_limit: int | None = None,
        sampler: Sampler | None = None,
        transform: Transform | None = None,
        prefetch: int | None = None,
        pin_memory: bool = False,
    ) -> None:
        options, task = LoadOptions(use_timeout_as_done=use_timeout_as_done, time_limit=time_limit), None
        if not from_env:
            source = Source(name_or_path, options)
            name_or_path, task = qlearning_recording(source, terminate_on_end), source.task
        super().__init__(
            build_table(Sources(name_or_path, options, task).episodes(), options),
            padded=split_trajs,
            batch_size=batch_size,
            all_rows=all_rows,
            sampler=sampler,
            transform=transform,
            prefetch=prefetch,
            pin_memory=pin_memory,
        )


def qlearning_recording(source: Source, terminate_on_end: bool) -> Recording:
    recordings = list(islice(source.recordings(), 2))
    if len(recordings) != 1:
        raise DataError(f"{source.name}: qlearning_dataset needs flat arrays. rlpipe.convert --to d4rl writes them")
    timeouts = Source(recordings[0], source.options, source.task).episodes()[0].columns[schema.TIMEOUT]
    step_limit = source.options.time_limit or (source.task.step_limit if source.task else None)
    return qlearning_rows(recordings[0], timeouts, step_limit, terminate_on_end)


def qlearning_rows(
    recording: Recording, timeouts: np.ndarray, step_limit: int | None, terminate_on_end: bool
) -> Recording:
    """Keep the transitions that `d4rl.qlearning_dataset` keeps, each with the following row as its successor.

    d4rl returns no timeouts. The kept rows get the true ones, `timeouts`, so that episodes still end where they did.
    """
    recording = checked(recording)
    if recording.rewards is None or recording.terminals is None or not isinstance(recording.observations, np.ndarray):
        raise DataError(f"{recording.source}: qlearning_dataset needs rewards, terminals and one array of observations")
    final = recording.timeouts
    if final is None:
        if step_limit is None:
            step_limit = LOCOMOTION_STEP_LIMIT
            log.warning("%s has no timeouts: assuming time_limit=%d, as in locomotion", recording.source, step_limit)
        final = _counted_finals(recording.terminals, step_limit, terminate_on_end)
    kept = np.flatnonzero(terminate_on_end | ~final[:-1])
    if not kept.size:
        raise DataError(f"{recording.source}: qlearning_dataset keeps none of its {len(final)} rows")
    infos, rows_of = recording.infos, partial(np.take, indices=kept, axis=0)
    return Recording(
        source=recording.source,
        observations=recording.observations[kept],
        actions=recording.actions[kept],
        rewards=recording.rewards[kept],
        terminals=recording.terminals[kept],
        timeouts=timeouts[kept],
        next_observations=recording.observations[kept + 1],
        infos={name: rows_of(info) for name, info in infos.items()} if isinstance(infos, dict) else rows_of(infos),
        metadata=metadata_of_rows(recording.metadata, kept),
        terminal_resets=recording.terminal_resets,
    )


def _counted_finals(terminals: np.ndarray, step_limit: int, terminate_on_end: bool) -> np.ndarray:
    """Mark the rows where d4rl's step counter reaches the limit."""
    final = np.zeros(len(terminals), bool)
    counter = 0
    for row, terminal in enumerate(terminals.tolist()):
        if counter == step_limit - 1:
            final[row] = True
            # After any row that it keeps, d4rl restarts at 1, and so ends the next episode a row early.
            counter = 1 if terminate_on_end else 0
        else:
            counter = 1 if terminal else counter + 1
    return final
