"""Tell which of a LeRobot data set's features are the state, the action, the reward and the cameras."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rlpipe.errors import DataError
from rlpipe.formats.io.arrow import arrays_of, read_table, schema_of
from rlpipe.formats.io.errors import reading
from rlpipe.formats.io.text import parse_metadata, read_text
from rlpipe.formats.lerobot.cameras import choose
from rlpipe.formats.lerobot.versions import Catalogue, is_present
from rlpipe.formats.reader import ReadOptions
from rlpipe.formats.roles import ColumnRoles
from rlpipe.formats.selection import Selection, select_columns
from rlpipe.formats.writer import is_ours

# Each role's usual names. LeRobot's own comes first, then those of openpi, DROID and GR00T.
_USUAL = {
    "state": ("observation.state", "state", "observation/state", "observation.states", "states"),
    "environment_state": ("observation.environment_state", "environment_state"),
    "action": ("action", "actions"),
    "reward": ("next.reward", "reward", "rewards"),
    "instruction": (
        "task_index",
        "task",
        "prompt",
        "language_instruction",
        "annotation.human.action.task_description",
        "annotation.human.task_description",
    ),
    "episode": ("episode_index",),
    "order": ("frame_index",),
}
_PARTS = {
    "state": r"(observation[./])?states?[./].+",
    "environment_state": r"(observation[./])?environment_state[./].+",
    "action": r"actions?[./].+",
}
# For data with neither a usual name nor parts of one.
_LAST_RESORT = {
    "state": r"(?!.*(action|environment))(observation[./].+|(.*_)?(state|joints?|gripper|qpos|eef|cartesian)(_.*)?)",
    "action": r"actions?_.+|.+_actions?",
}
_NO_PART = r".*(timestamps?|is_pad|mask)"
_ROUTINE = ("timestamp", "frame_index", "episode_index", "index", "task_index", "next.success")
_FLAGS = {"terminal": ("next.terminated",), "timeout": ("next.truncated",)}  # LeRobot has no names for these
_MOST_NAMES = 10_000
UNEVEN = "it holds neither text nor the same count of numbers in every row"


def select(
    root: Path, catalogue: Catalogue, given: ColumnRoles | None, options: ReadOptions
) -> tuple[Selection, dict[str, str]] | None:
    """Choose the columns, and the feature of each camera, for the whole data set. None if no table can be read."""
    if (first := next(_tables(catalogue, lambda name: name not in catalogue.cameras), None)) is None:
        return None
    file, example = first[0], arrays_of(first[1].slice(0, 1))
    cameras, left_out = choose(root, catalogue, file, options)
    modality = _modality(root) if options.reader_version > 1 else {}
    ours = is_ours(catalogue.info, root)
    # What rlpipe writes has LeRobot's own names, and version 1 knew no others.
    guesses = options.reader_version > 1 and not ours
    usual = {role: names if guesses else names[:1] for role, names in _USUAL.items()} | (_FLAGS if ours else {})
    own = {role: [name for name in names if name in example][:1] for role, names in usual.items()}
    asked = given.named() if given else {}
    for role in _PARTS if guesses else ():
        if ("action" if role == "action" else "observation") not in asked:
            parts = _parts(role, own[role], example, modality)
            if inside := _inside(own[role][0], parts, catalogue) if own[role] and parts else []:
                options.say_of(logging.INFO, root, f"{own[role][0]} already holds {', '.join(inside)}")
            own[role] += [name for name in parts if name not in inside]
    chosen = {name for names in own.values() for name in names}
    for name, array in example.items():
        if not (name in chosen or is_numeric(array) or isinstance(array, list)):
            left_out[name] = UNEVEN
    selection = select_columns(
        root,
        example,
        given,
        options,
        observed={role: own.pop(role) for role in ("state", "environment_state")},
        own=ColumnRoles.of({role: names for role, names in own.items() if names}) or ColumnRoles(),
        cameras=cameras,
        names=_names(catalogue.info.get("features", {}), modality),
        left_out=left_out,
        routine=_ROUTINE,
    )
    return selection, cameras


def is_numeric(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "biuf"


def _tables(catalogue: Catalogue, wanted: Callable[[str], bool]) -> Iterator[tuple[Path, pa.Table]]:
    """Yield some columns of each table that is whole. The others are reported when their episodes are read."""
    for file in dict.fromkeys(file for episode in catalogue.episodes for file in episode.tables):
        with suppress(DataError), reading(file):
            if is_present(file):
                table = read_table(file, without=[name for name in schema_of(file).names if not wanted(name)])
                if len(table):
                    yield file, table


def _parts(role: str, main: list[str], example: Mapping[str, Any], modality: Mapping[str, Any]) -> list[str]:
    """Return the columns that hold a part of a role, in the table's order."""
    declared = {column for column, _, _ in _slices(modality, role)}
    others = [
        name for name in example if name not in main and is_numeric(example[name]) and not re.fullmatch(_NO_PART, name)
    ]
    parts = [name for name in others if name in declared or re.fullmatch(_PARTS[role], name)]
    if parts or main or role not in _LAST_RESORT:
        return parts
    return [name for name in others if example[name].ndim <= 2 and re.fullmatch(_LAST_RESORT[role], name)]


def _inside(main: str, parts: Sequence[str], catalogue: Catalogue) -> list[str]:
    """Return the parts each of whose values equals one of the main column's, in every row of the data set."""
    places: dict[str, list[list[int]]] = {}  # for each value of a part, where in the main column it may still be
    inside = list(parts)
    for _, table in _tables(catalogue, lambda name: name == main or name in inside):
        # A recorder may store the same values as float32 in one column and as float64 in another.
        with np.errstate(over="ignore"):
            arrays = {name: each for name, each in arrays_of(table).items() if is_numeric(each)}
            series = {name: each.reshape(len(table), -1).T.astype(np.float32, "C") for name, each in arrays.items()}
        if main not in series:
            continue
        for part in series.keys() - {main}:
            before = places.get(part) or [list(range(len(series[main])))] * len(series[part])
            places[part] = [
                [place for place in found if _equal(values, series[main][place : place + 1].reshape(-1))]
                for values, found in zip(series[part], before, strict=False)
            ]
        if not (inside := [part for part in inside if all(places.get(part, ()))]):
            break
    return [part for part in inside if part in places]


def _equal(one: np.ndarray, other: np.ndarray) -> bool:
    return all(np.array_equal(one[:rows], other[:rows], equal_nan=True) for rows in (8, None))  # most differ at once


def _modality(root: Path) -> dict[str, Any]:
    """Return GR00T's description of the state and the action, if there is one."""
    if not is_present(file := root / "meta/modality.json"):
        return {}
    with reading(file):
        return dict(parse_metadata(read_text(file), file))


def _slices(modality: Mapping[str, Any], role: str) -> Iterator[tuple[str, str, range]]:
    """Yield the column, the name and the places of each group of joints."""
    for name, group in modality.get(role, {}).items():
        yield group.get("original_key") or _USUAL[role][0], name, range(group.get("start", 0), group.get("end", 0))


def _names(features: Mapping[str, Any], modality: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the names of each column's values. GR00T's groups stand in where `info.json` has none."""
    groups: dict[str, dict[int, str]] = {}
    for role in ("state", "action"):
        for column, name, places in _slices(modality, role):
            places = places[:_MOST_NAMES]
            groups.setdefault(column, {}).update({place: f"{name}.{i}" for i, place in enumerate(places)})
    names = {column: [found[place] for place in sorted(found)] for column, found in groups.items()}
    for column, feature in features.items():
        if len(own := _flat_names(feature.get("names"))) >= len(names.get(column, ())):
            names[column] = own
    return names


def _flat_names(names: Any) -> list[str]:
    """Read names as recorders write them: a list, lists in a list or a dict, or a dict from each name to its place."""
    if isinstance(names, dict):
        by_place = all(isinstance(place, int) for place in names.values())
        return sorted(names, key=names.__getitem__) if by_place else _flat_names(list(names.values()))
    if isinstance(names, list):
        return [name for each in names for name in _flat_names(each)]
    return [names] if isinstance(names, str) else []
