"""Tell which of a LeRobot data set's features are the state, the action, the reward and the cameras."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rlpipe.formats.io.arrow import arrays_of
from rlpipe.formats.io.errors import reading
from rlpipe.formats.io.text import parse_metadata, read_text
from rlpipe.formats.lerobot.cameras import choose, is_filmed
from rlpipe.formats.lerobot.survey import inside, is_numeric, mostly_missing, whole_tables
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
        "instruction",
    ),
    "episode": ("episode_index",),
    "order": ("frame_index",),
}
# GR00T trains on these, and its data sets may leave `task_index` at 0.
_ANNOTATIONS = ("annotation.human.action.task_description", "annotation.human.task_description")
_PARTS = {
    "state": r"(observation[./])?states?[./].+",
    "environment_state": r"(observation[./])?environment_state[./].+",
    "action": r"actions?[./].+",
}
_LIMB = r"(left|right|arms?|grippers?|hands?|base|head|neck|torso|waist|lift|legs?|wheels?)"
_LIMBS = rf"{_LIMB}(_{_LIMB})*"
# Beside those, `base_action` is a part, and `raw_action` is not.
_BESIDE = {
    "state": rf"(observation[./])?(states?_{_LIMBS}|{_LIMBS}_states?)",
    "action": rf"actions?_{_LIMBS}|{_LIMBS}_actions?",
}
# For data with neither a usual name nor parts of one.
_LAST_RESORT = {
    "state": r"(?!.*(action|environment))(observation[./].+|(.*_)?(states?|joints?|gripper|qpos|eef|cartesian)(_.*)?)",
    "action": r"actions?_.+|.+_actions?",
}
_NO_PART = r".*(timestamps?|is_pad|mask)"
_ROUTINE = ("timestamp", "frame_index", "episode_index", "index", "task_index", "next.success")
_FLAGS = {"terminal": ("next.terminated",), "timeout": ("next.truncated",)}  # LeRobot has no names for these
_MOST_NAMES = 10_000
LISTED_TASK = "task"
"""Stands for the instruction in the list of episodes, where the tables have none."""
UNEVEN = "it holds neither text nor the same count of numbers in every row"


class Choice(NamedTuple):
    selection: Selection
    cameras: dict[str, str]
    """The feature of each camera."""
    filmed: list[str]
    """Those features whose frames are in videos."""


def select(root: Path, catalogue: Catalogue, given: ColumnRoles | None, options: ReadOptions) -> Choice:
    """Choose the columns and the cameras for the whole data set."""
    if (first := next(whole_tables(catalogue, lambda name: name not in catalogue.cameras), None)) is None:
        return Choice(Selection(observed={}, roles={}, metadata={}), {}, [])  # reading the episodes says what is wrong
    file, example = first[0], arrays_of(first[1].slice(0, 1))
    if not example.keys() & {*_USUAL["instruction"], *_ANNOTATIONS} and any(each.task for each in catalogue.episodes):
        example[LISTED_TASK] = [""]
    cameras, left_out = choose(root, catalogue, file, options)
    modality = _modality(root) if options.reader_version > 1 else {}
    ours = is_ours(catalogue.info, root)
    # What rlpipe writes has LeRobot's own names, and version 1 knew no others.
    guesses = options.reader_version > 1 and not ours
    usual = {role: names[:1] for role, names in _USUAL.items()} | (_FLAGS if ours else {})
    own = {role: [name for name in names if name in example] for role, names in usual.items()}
    if guesses:
        own |= _guessed(root, catalogue, example, modality, given.named() if given else {}, options)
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
    return Choice(selection, cameras, [name for name in cameras.values() if is_filmed(catalogue, name, file)])


def _guessed(
    root: Path,
    catalogue: Catalogue,
    example: Mapping[str, Any],
    modality: Mapping[str, Any],
    asked: Collection[str],
    options: ReadOptions,
) -> dict[str, list[str]]:
    """Return the columns of the roles that the user has left open, by the names that other tools use too."""

    def fits(role: str, name: str) -> bool:
        if name == _USUAL[role][0] or name not in example:
            return name in example
        return is_numeric(example[name]) and (role != "reward" or example[name].size == 1)

    def filled(names: list[str]) -> list[str]:
        for name in (empty := mostly_missing(names, catalogue)):
            options.say_of(logging.WARNING, root, f"{name!r} is not used, because most of its rows are NaN or absent")
        return [name for name in names if name not in empty]

    own = {role: [name for name in _USUAL[role] if fits(role, name)][:1] for role in (*_PARTS, "reward")}
    if own["reward"] != [_USUAL["reward"][0]] and "reward" not in asked and "cost" not in asked:
        own["reward"] = filled(own["reward"])
    for role in _PARTS:
        if ("action" if role == "action" else "observation") not in asked:
            parts = filled(_parts(role, own[role], example, modality))
            if held := inside(own[role][0], parts, catalogue) if own[role] and parts else []:
                options.say_of(logging.INFO, root, f"{own[role][0]} already holds {', '.join(held)}")
            own[role] += [name for name in parts if name not in held]
    found = [name for name in (*_ANNOTATIONS, *_USUAL["instruction"]) if name in example]
    indices = [name for name in found if is_numeric(example[name]) and example[name].size == 1]
    texts = [name for name in found if isinstance(example[name], list)]
    return own | {"instruction": (indices + texts if any(catalogue.tasks.values()) else texts + indices)[:1]}


def _parts(role: str, main: list[str], example: Mapping[str, Any], modality: Mapping[str, Any]) -> list[str]:
    """Return the columns that hold a part of a role, in the table's order."""
    declared = {column for column, _, _ in _slices(modality, role)}
    filled = [name for name in example if is_numeric(example[name]) and example[name].size]
    others = [name for name in filled if name not in main and not re.fullmatch(_NO_PART, name)]
    parts = [name for name in others if name in declared or re.fullmatch(_PARTS[role], name)]
    beside = _BESIDE if main or parts else _LAST_RESORT
    loose = [name for name in others if example[name].ndim <= 2 and re.fullmatch(beside.get(role, ""), name)]
    return [name for name in others if name in parts or name in loose]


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
