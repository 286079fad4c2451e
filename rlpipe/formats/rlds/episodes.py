"""Turn the records of RLDS into recordings, and tell which of two conventions their last steps follow.

By the specification, the last step holds only the final observation. Most robot sets give it an action and a reward.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats import robot_columns
from rlpipe.formats.io import tfrecord
from rlpipe.formats.io.errors import reading
from rlpipe.formats.reader import NoSteps, ReadOptions
from rlpipe.formats.rlds.features import Feature, read_features
from rlpipe.formats.rlds.files import FEATURES, Shard
from rlpipe.formats.robot_columns import Images, is_camera, is_image, is_vector
from rlpipe.formats.robot_parts import is_bookkeeping, with_parts
from rlpipe.formats.roles import ColumnRoles
from rlpipe.formats.selection import select_columns
from rlpipe.schema import TEXTS, Recording

Result = TypeVar("Result")

_SAMPLE = 32  # episodes that decide the convention
_FEW = 4  # episodes that decide the columns
_MARKS = ("is_first", "is_last", "is_terminal")
_FORMATS = "format=rlds_final_action or format=rlds_final_observation"


class _Ending(NamedTuple):
    """What the last step of an episode holds."""

    is_terminal: bool
    has_action: bool
    has_reward: bool
    follows_reward: bool


class EpisodeReader:
    """Reads the records of one split. `final_action` names the convention, or is None to let the data decide."""

    def __init__(
        self,
        folder: Path,
        split: Sequence[Shard],
        columns: ColumnRoles | None,
        options: ReadOptions,
        final_action: bool | None,
    ) -> None:
        self.folder, self.split, self.columns, self.final_action = folder, split, columns, final_action
        features, unread = read_features(folder / FEATURES)
        self.features = features
        action = [name for name in robot_columns.within(features, "action") if is_vector(features[name])]
        if action in ([], ["action"]):
            action = with_parts(folder, "action", features, options, self._sample)
        self.own = _own_roles(features, action, self._instruction())
        encoded = [name for name, each in features.items() if each.encoding == "image"]
        pictures = [name for name, each in features.items() if name in encoded or is_image(each)]
        seen = robot_columns.within(features, "observation")
        names = {name: robot_columns.camera_name(name) for name in seen if name in pictures}
        cameras = [name for name in names if is_camera(features[name])]
        self.images = Images.of(folder, features, names, cameras, columns, options)
        unread |= {name: "it holds encoded images" for name in encoded if name in robot_columns.named_in(columns)}
        self.selection = select_columns(
            folder,
            self.images.others(features),
            columns,
            options,
            observed={"state": self._state([name for name in seen if name not in pictures], options)},
            own=self.own,
            cameras=self.images.cameras,
            left_out=unread | self.images.left_out,
            routine=_MARKS,
        )
        chosen = self.selection.numeric
        self.read = [name for name in features if name not in pictures or name in chosen]

    def _state(self, observed: Sequence[str], options: ReadOptions) -> list[str]:
        """Return the column `state` with its parts, or else all vectors but clocks and encoded instructions."""
        vectors = {name: self.features[name] for name in observed if is_vector(self.features[name])}
        if "observation/state" in vectors:
            return with_parts(self.folder, "observation/state", vectors, options, self._sample)
        words = ("language", "instruction", "embedding")
        return [name for name in vectors if not (is_bookkeeping(name) or any(word in name for word in words))]

    def _instruction(self) -> str | None:
        """Return the column of instructions. Where there are several, some may have been left empty."""
        names = robot_columns.instructions_in(self.features)
        filled = (name for name in names if len(names) > 1 and any(self._sample(name)))
        return next(filled, names[0] if names else None)

    def _sample(self, name: str) -> np.ndarray:
        """Return a column's values in the split's first episodes."""
        feature = self.features[name]
        found = islice(self._each_whole(lambda _, values: feature.array(values(feature.key))), _FEW)
        return np.concatenate([np.empty(feature.shape, feature.dtype), *found])

    def _each_whole(self, read: Callable[[tfrecord.Record, Callable[[str], Any]], Result]) -> Iterator[Result]:
        """Apply `read` to each whole record of the split. Damage is reported when the episode itself is read."""
        for shard in self.split:
            with suppress(DataError):
                for record in tfrecord.records(shard.file):
                    with suppress(DataError), reading(record):
                        yield read(record, record.read()[1])

    def recording(self, record: tfrecord.Record, options: ReadOptions) -> Recording | None:
        """Return a record's episode, or None if it has only a final observation."""
        with reading(record):
            payload, values = record.read()
            arrays = self._arrays(record, values)
            if not (steps := len(arrays[self.selection.roles["action"][0]])):
                raise NoSteps(record)
            is_void = self._ends_void(record, arrays, options)
            if not (rows := steps - is_void):
                options.say(logging.WARNING, f"{self.folder}: episodes with no step but the last are left out")
                return None

            def frames(span: range) -> dict[str, Any]:
                found = {camera: self.features[name] for camera, name in self.images.cameras.items()}
                return {name: each.frames(record, payload, values(each.key), span) for name, each in found.items()}

            successors = None
            if is_void:
                successors = self.selection.observations({name: each[1:] for name, each in arrays.items()}, record)
                successors |= {f"images/{camera}": each for camera, each in frames(range(1, steps)).items()}
                arrays = self._without_last_step(arrays)
            robot_columns.keep_last_flags(arrays, self.selection, self.columns)
            selection = replace(self.selection, tasks={})
            recording = selection.recording(
                str(record),
                {name: each for name, each in arrays.items() if name not in _MARKS or name in selection.numeric},
                frames=frames(range(rows)),
                metadata={TEXTS: robot_columns.text_columns(arrays, selection)},
                next_observations=successors,
                episode_lengths=[rows],
            )
            assert isinstance(recording.infos, dict)
            recording.infos = {name.removeprefix("observation/"): each for name, each in recording.infos.items()}
            return recording

    def _arrays(self, record: tfrecord.Record, values: Callable[[str], Any]) -> dict[str, np.ndarray]:
        """Return the columns other than images, with a row per step. An episode's own values are repeated."""
        found = {name: self.features[name] for name in (*self.read, *self.images.cameras.values())}
        counts = {name: each.count(values(each.key)) for name, each in found.items()}
        first, steps = next((name, counts[name]) for name in found if found[name].per_step)
        for name, count in counts.items():
            if count != (steps if found[name].per_step else 1) or count % 1:
                raise DataError(f"{record}: {name!r} has values for {count:g} steps and {first!r} for {steps:g}")
        arrays = {}
        for name in self.read:
            with reading(f"{record}: {name!r}"):
                array = found[name].array(values(found[name].key))
            arrays[name] = array if found[name].per_step else np.repeat(array, int(steps), axis=0)
        return arrays

    def _without_last_step(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Drop the last step. Its flags describe the state that the step before it reached."""
        kept = {name: array[:-1] for name, array in arrays.items()}
        for name in (*self.selection.roles.get("terminal", ()), *self.selection.roles.get("timeout", ())):
            kept[name] = np.concatenate([arrays[name][:-2], arrays[name][-2:].max(axis=0, keepdims=True)])
        return kept

    def _ending(self, arrays: Mapping[str, np.ndarray]) -> _Ending | None:
        """Describe the last step. None if the record ends before its episode does."""
        is_terminal = "is_terminal" in arrays and bool(arrays["is_terminal"][-1].any())
        roles = self.selection.roles | self.own.named()  # the user's choice of columns must not change the rows
        if "is_last" in arrays and not (is_terminal or arrays["is_last"][-1].any()):
            return None

        def has(names: Sequence[str], steps: slice) -> bool:
            return any(np.nan_to_num(arrays[name][steps].astype(float)).any() for name in names)

        rewards, last = roles.get("reward") or roles.get("cost", []), slice(-1, None)
        return _Ending(is_terminal, has(roles["action"], last), has(rewards, last), has(rewards, slice(-2, -1)))

    def _ends_void(self, record: tfrecord.Record, arrays: Mapping[str, np.ndarray], options: ReadOptions) -> bool:
        """Tell whether an episode's last step holds only its final observation."""
        if (ending := self._ending(arrays)) is None:
            return False
        if self.final_action is not None:
            return not self.final_action
        if is_void := self._void_endings.get(ending.is_terminal, _are_void([ending])):
            if ending.has_reward:
                message = "some last steps have a reward, unlike those of the first episodes, and are kept as rows"
                options.say(logging.WARNING, f"{self.folder}: {message}. To read all alike, give {_FORMATS}")
                return False
            holds, other = "only the final observation, since its action and reward are void", "action"
        else:
            holds, other = "an action, so it is a row", "observation"
        episode = "an episode that ends in a terminal" if ending.is_terminal else "a truncated episode"
        told = f"{self.folder}: the last step of {episode} holds {holds}. If not, give format=rlds_final_{other}"
        options.say(logging.INFO, told)
        return is_void

    @cached_property
    def _void_endings(self) -> dict[bool, bool]:
        """Decide, for terminals and for truncations. One episode cannot: its robot may have come to rest."""
        every = self._each_whole(lambda record, values: self._ending(self._arrays(record, values)))
        endings = list(filter(None, islice(every, _SAMPLE)))
        terminals, truncations = ([each for each in endings if each.is_terminal == kind] for kind in (True, False))
        if not endings:
            return {}
        # The specification lets a truncated episode keep its last action, but not one that ends in a terminal.
        is_void = _are_void(terminals or truncations)
        return {True: is_void, False: is_void and _are_void(truncations or terminals)}


def _are_void(endings: Sequence[_Ending]) -> bool:
    """Tell whether last steps are padding: none has a reward, and they have no action or come after a reward."""
    is_padded = not any(each.has_action for each in endings) or any(each.follows_reward for each in endings)
    return is_padded and not any(each.has_reward for each in endings)


def _own_roles(features: Mapping[str, Feature], action: Sequence[str], instruction: str | None) -> ColumnRoles:
    single = [name for name, each in features.items() if each.width == 1]
    episode = robot_columns.first_of(("episode_metadata/episode_id", "episode_id"), single)
    return ColumnRoles(
        action=tuple(action) or None,
        reward=robot_columns.first_of(["reward"], single),
        terminal=robot_columns.first_of(["is_terminal"], single),
        instruction=instruction,
        episode=(episode,) if episode else None,
    )
