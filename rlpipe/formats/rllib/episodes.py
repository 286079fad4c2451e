"""Sort RLlib's steps into episodes. One may be mixed with others in a line, and go on in a later line or file."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats.columns import as_observations, take_group
from rlpipe.formats.io.errors import listing
from rlpipe.formats.reader import ReadOptions
from rlpipe.formats.rllib.actions import ActionType, are_discrete, lowest_whole
from rlpipe.formats.rllib.blocks import FLAGS, IDS, NEEDED, Block, blocks, without_repeats
from rlpipe.formats.rllib.files import File
from rlpipe.schema import Recording

Identity = tuple[Any, ...]
"""The values of `IDS`."""

_MOST_WAITING = 256


@dataclass
class _Episode:
    identity: Identity
    source: str
    files: list[File] = field(default_factory=list)
    fragments: list[dict[str, np.ndarray]] = field(default_factory=list)
    rows: int = 0
    length: int | None = None
    """Known once its flagged row has come."""
    has_start: bool = False

    @property
    def whole(self) -> bool:
        return self.length is not None and self.rows >= self.length

    def add(self, fragment: dict[str, np.ndarray], file: File) -> None:
        self.fragments.append(fragment)
        self.files += [file] * (not self.files or self.files[-1] is not file)
        self.rows += len(flags := _flagged(fragment))
        self.has_start |= "t" in fragment and bool((fragment["t"] == 0).any())
        if flags[-1]:
            self.length = int(fragment["t"][-1]) + 1 if "t" in fragment else self.rows


@dataclass(frozen=True)
class Part:
    """The episodes that start in one file."""

    files: tuple[File, ...]
    """That file, and those in which its episodes go on."""
    inherited: frozenset[Identity]
    """The episodes that continue in that file from an earlier one."""
    discrete: bool
    """Whether the actions are discrete, as decided for the whole log."""


def parts(files: Sequence[File], options: ReadOptions, policy: str | None) -> list[Part]:
    files = without_repeats(files, options)
    place = {id(file): number for number, file in enumerate(files)}
    needed: dict[int, set[int]] = {}
    inherited: list[set[Identity]] = [set() for _ in files]
    actions = []
    for episode in _Sorter(options, policy).episodes(files):
        actions += [lowest_whole(fragment.get("actions")) for fragment in episode.fragments]
        first, *later = (place[id(file)] for file in episode.files)
        needed.setdefault(first, {first}).update(later)
        for number in later:
            inherited[number].add(episode.identity)
    discrete = are_discrete(actions, options)
    return [
        Part(tuple(files[n] for n in sorted(needed[first])), frozenset(inherited[first]), discrete)
        for first in sorted(needed)
    ]


def read(path: Path, files: Sequence[File], options: ReadOptions, policy: str | None) -> Iterator[Recording]:
    def decide() -> bool:
        episodes = _Sorter(options, policy).episodes(files)
        return are_discrete((fragment.get("actions") for each in episodes for fragment in each.fragments), options)

    sorter = _Sorter(options, policy)
    action_type = ActionType(decide, options.parts[0].discrete if options.parts else None)
    if options.parts:
        episodes: Iterable[_Episode] = (episode for part in options.parts for episode in sorter.of_part(part))
    else:
        episodes = sorter.episodes(without_repeats(files, options))
    metadata: dict[str, Any] = {}
    yield from options.each(episodes, lambda episode: _recording(episode, metadata, action_type, options))
    if policy is not None and policy not in sorter.policies:
        raise DataError(f"{path} has no policy {policy!r}. It has: {listing(sorted(sorter.policies))}")


class _Sorter:
    def __init__(self, options: ReadOptions, policy: str | None) -> None:
        self.options, self.policy = options, policy
        self.policies: set[str] = set()
        self.first: dict[str | None, tuple[str, dict[str, tuple[int, ...]]]] = {}
        """By policy: the first block's source and layout."""

    def of_part(self, part: Part) -> Iterator[_Episode]:
        others = set(part.inherited)
        for episode in self.episodes(part.files):
            if episode.identity in others:
                others.remove(episode.identity)
            elif episode.files[0] is part.files[0]:
                yield episode

    def episodes(self, files: Sequence[File]) -> Iterator[_Episode]:
        """Yield the episodes in the order of their first rows, each once it and all before it are complete."""
        waiting: deque[_Episode] = deque()
        current: dict[Identity, _Episode] = {}
        last_places: dict[Identity, int] = {}
        for place, (file, source, identity, fragment) in enumerate(self._all_fragments(files)):
            episode = current.get(identity)
            # Scripts that number their episodes use an id again in the next file.
            if episode is None or (episode.has_start and "t" in fragment and (fragment["t"] == 0).any()):
                episode = current[identity] = _Episode(identity, source)
                waiting.append(episode)
            episode.add(fragment, file)
            if episode.whole:
                del current[identity]
            # One with no flag holds up all that follow, and only a look ahead tells that it does not go on.
            if self.options.streaming and len(waiting) > _MOST_WAITING and not last_places:
                last_places = {each[2]: number for number, each in enumerate(self._all_fragments(files))}
            while waiting and (
                current.get(first := waiting[0].identity) is not waiting[0] or last_places.get(first, place) < place
            ):
                yield waiting.popleft()
        yield from waiting

    def _all_fragments(self, files: Sequence[File]) -> Iterator[tuple[File, str, Identity, dict[str, np.ndarray]]]:
        for file in files:
            for block in blocks(file, self.options):
                yield from ((file, block.source, *found) for found in self._fragments(block))

    def _fragments(self, block: Block) -> Iterator[tuple[Identity, dict[str, np.ndarray]]]:
        """Split a block by episode and agent, and after each flag."""
        if not len(flags := _flagged(block.columns)):
            return
        ids = [block.columns[name].tolist() if name in block.columns else [None] * len(flags) for name in IDS]
        groups: list[tuple[Identity, list[int]]] = []
        current: dict[Identity, list[int]] = {}
        for row, (identity, flag) in enumerate(zip(zip(*ids, strict=True), flags.tolist(), strict=True)):
            if identity not in current:
                groups.append((identity, current.setdefault(identity, [])))
            (current.pop(identity) if flag else current[identity]).append(row)
        for identity, rows in groups:
            if self._accepts(None if identity[-1] is None else str(identity[-1]), block):
                yield identity, {name: column[rows] for name, column in block.columns.items()}

    def _accepts(self, policy: str | None, block: Block) -> bool:
        self.policies |= {policy} if policy else set()
        if self.policy not in (None, policy):
            return False
        layout = {name: column.shape[1:] for name, column in block.columns.items() if name.partition("/")[0] in NEEDED}
        source, usual = self.first.setdefault(policy, (block.source, layout))
        other, (_, others) = next(iter(self.first.items()))
        if usual != others:
            raise DataError(
                f"{source}: the policies {other!r} and {policy!r} have other spaces: {others} and {usual}. "
                "Choose one as policy (data.policy in training)"
            )
        with self.options.guard():
            for name in usual | layout:
                if usual.get(name) != layout.get(name):
                    here, there = (
                        f"has rows of shape {of[name]}" if name in of else "is missing" for of in (layout, usual)
                    )
                    raise DataError(f"{block.source}: {name!r} {here}, but {there} in {source}")
            return True
        return False


def _flagged(columns: Mapping[str, np.ndarray]) -> np.ndarray:
    flags = np.zeros(len(next(iter(columns.values()))), bool)
    for name in columns.keys() & set(FLAGS):
        flags |= columns[name].reshape(len(flags), -1).any(1) if len(flags) else False
    return flags


def _recording(episode: _Episode, metadata: dict[str, Any], action_type: ActionType, options: ReadOptions) -> Recording:
    fragments, (number, agent, _, policy) = episode.fragments, episode.identity
    columns = {
        name: np.concatenate([fragment[name] for fragment in fragments])
        for name, first in fragments[0].items()
        if all(name in fragment and fragment[name].shape[1:] == first.shape[1:] for fragment in fragments)
    }
    if (steps := columns.get("t")) is not None:
        order = np.argsort(steps, axis=None, kind="stable")
        if len(np.unique(steps)) == len(order) == episode.rows:
            columns = {name: column[order] for name, column in columns.items()}
        else:
            options.say(
                logging.INFO, "Some of RLlib's episodes repeat a value of 't', so their rows keep the files' order"
            )
            steps = None
    for name in IDS:
        if name in columns and (name in ("agent_id", "module_id") or columns[name].dtype.kind not in "iu"):
            del columns[name]
    for label, names, value in (("agent_id", "agents", agent), ("policy", "policies", policy)):
        if value is not None:
            known = metadata.setdefault(names, [])
            known += [value] * (value not in known)
            columns[label] = np.full(episode.rows, known.index(value))

    now, after, actions = (take_group(columns, name) for name in ("obs", "new_obs", "actions"))
    terminals, timeouts, dones = (columns.pop(name, None) for name in ("terminateds", "truncateds", "dones"))
    if terminals is None and dones is not None and timeouts is not None:
        terminals = dones.astype(bool) & ~timeouts.astype(bool)
    return Recording(
        source=f"{episode.source}, episode {number}" if number is not None else episode.source,
        observations=as_observations(now),
        next_observations=as_observations(after) if after else None,
        actions=action_type.applied(actions[""]) if "" in actions else np.column_stack(list(actions.values())),
        rewards=columns.pop("rewards", None),
        terminals=terminals,
        timeouts=timeouts,
        dones=dones if terminals is None else None,
        steps=None if steps is None else columns["t"].reshape(-1),
        episode_lengths=[episode.rows],
        infos={name.removeprefix("infos/"): column for name, column in columns.items()},
        metadata=metadata,
    )
