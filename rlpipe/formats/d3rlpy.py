"""Read d3rlpy's dumps: flat arrays up to 1.x, and one set of arrays per episode since 2.1."""

import logging
from collections.abc import Iterator
from functools import partial
from itertools import count, takewhile
from pathlib import Path

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats import flat
from rlpipe.formats.columns import as_observations
from rlpipe.formats.io.errors import missing_keys, reading
from rlpipe.formats.io.hdf5 import Group, open_hdf5, root_names
from rlpipe.formats.io.limits import require_episodes
from rlpipe.formats.reader import NoSteps, ReadOptions
from rlpipe.schema import Recording

TITLE = "d3rlpy 1.x and 2.x"

_FLAT = ("observations", "actions", "rewards", "terminals", "episode_terminals")


def matches(path: Path) -> bool:
    return bool((names := root_names(path)) & {"episode_terminals"}) or {"num_episodes", "columns"} <= names


def parts(path: Path, options: ReadOptions) -> list[int]:
    with open_hdf5(path) as file:
        if "num_episodes" not in file:
            return [0]
        episodes, arrays = require_episodes(path, int(file["num_episodes"][()])), len(list(file))
        if not 0 <= episodes <= arrays:
            raise DataError(f"{path}: 'num_episodes' is {episodes:,}, but the file has {arrays:,} arrays")
        return list(range(episodes))


def read(path: Path, options: ReadOptions) -> Iterator[Recording]:
    with open_hdf5(path) as file:
        if "num_episodes" in file:
            yield from options.each(options.parts or parts(path, options), partial(_episode, path, file))
        else:
            yield from _flat(path, file, options)


def _episode(path: Path, file: Group, number: int) -> Recording:
    source = f"{path}, episode {number}"
    members = takewhile(file.__contains__, (f"observations_{number}_{member}" for member in count()))
    observed = {str(member): name for member, name in enumerate(members)} or {"": f"observations_{number}"}
    others = [f"{name}_{number}" for name in ("actions", "rewards", "terminated")]
    if missing := [name for name in (*observed.values(), *others) if name not in file]:
        raise DataError(f"{source}: missing key {', '.join(map(repr, missing))}")
    with reading(source):
        actions, rewards, terminated = (file[name][()] for name in others)
        if not len(actions):
            raise NoSteps(source)
        return Recording(
            source=source,
            observations=as_observations({member: file[name][()] for member, name in observed.items()}),
            actions=actions,
            rewards=rewards,
            terminals=(np.arange(len(actions)) == len(actions) - 1) & bool(terminated),
            episode_lengths=[len(actions)],
        )


def _flat(path: Path, file: Group, options: ReadOptions) -> Iterator[Recording]:
    if missing := [name for name in _FLAT if name not in file]:
        raise missing_keys(path, missing, file)
    observations, actions, rewards = arrays = [file[name] for name in _FLAT[:3]]
    for array in arrays:
        array.require_written()
    terminals, ends = (file[name][()].reshape(-1) for name in _FLAT[3:])
    if len(ends) != len(terminals) or not np.isin(ends, (0, 1)).all():
        raise DataError(f"{path}: 'episode_terminals' must hold a 0 or a 1 for each of the {len(terminals):,} rows")
    if early := np.count_nonzero(terminals[ends == 0]):
        message = f"{path}: {early:,} of its 'terminals' lie inside an episode, and are kept under info alone"
        options.say(logging.INFO, message)
    if "version" not in file:
        message = f"{path} has no 'version'. d3rlpy before 1.0 stored each reward one row late; they are read as stored"
        options.say(logging.WARNING, message)
    discrete = "discrete_action" in file and file["discrete_action"][()] and (actions[()] % 1 == 0).all()
    for source, rows in flat.pieces(path, ends, arrays, options):
        yield Recording(
            source=source,
            observations=as_observations({"": observations[rows]}),
            actions=actions[rows].astype(np.int64) if discrete else actions[rows],
            rewards=rewards[rows],
            terminals=np.where(ends[rows], terminals[rows], 0),
            timeouts=(ends[rows] == 1) & (terminals[rows] == 0),
            infos={"terminals": terminals[rows] != 0} if early else {},
        )
