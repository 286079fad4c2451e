"""Choose the columns of a robot recording: the reader's own choice, with the user's `columns=` over it."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlpipe import schema
from rlpipe.errors import DataError, unknown_name
from rlpipe.formats.columns import plain
from rlpipe.formats.io.errors import listing
from rlpipe.formats.reader import ReadOptions
from rlpipe.formats.roles import ColumnRoles
from rlpipe.schema import LazyFrames, Recording

# The audit takes a warning under `rlpipe.formats` for a fault, but a sound recording may well have depth.
log = logging.getLogger("rlpipe.columns")

Arrays = Mapping[str, Any]

# The format itself says where episodes end and in which order rows stand.
_FIXED = ("categorical", "episode", "order")
_OPPOSITES = {"reward": "cost", "cost": "reward", "terminal": "not_terminal", "not_terminal": "terminal"}
_INFOS = {"probability": schema.PROBABILITY[1], "action_mask": schema.ACTION_MASK[1]}
_HOW = "columns={{'{0}': ...}} (data.columns.{0} in training, --column {0}=NAME elsewhere)"


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The columns that play each role. It makes recordings of the source's arrays."""

    observed: dict[str, list[str]]
    """The columns of each part of the observation, such as `state`."""
    roles: dict[str, list[str]]
    """The columns of every role, including `observation`."""
    metadata: dict[str, Any]
    """`columns`, `parts` and, if the source names its values, `names`."""
    tasks: dict[str, int] = field(default_factory=dict)
    """The instructions met so far, so that a text has one index in all recordings."""

    @property
    def numeric(self) -> list[str]:
        """The chosen columns that must hold numbers."""
        roles = [role for role in self.roles if role not in ("instruction", *_FIXED)]
        return list(dict.fromkeys(name for role in roles for name in self.roles[role]))

    def observations(self, arrays: Arrays, source: object) -> dict[str, Any]:
        return {part: _joined(arrays, names, source) for part, names in self.observed.items()}

    def recording(
        self,
        source: str,
        arrays: Arrays,
        *,
        frames: Mapping[str, np.ndarray | LazyFrames] | None = None,
        metadata: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> Recording:
        """Make a recording. `frames` are by camera, and arrays of numbers that play no role become infos.

        `fields` are the reader's own, such as `episode_lengths`. A role's column takes the place of any of them.
        """
        numeric, metadata = self.numeric, dict(metadata or {}) | self.metadata
        infos = {name: arrays[name] for name in arrays if name not in numeric and _holds_numbers(arrays[name])}
        infos |= fields.pop("infos", {})
        found = {
            role: _joined(arrays, names, source)
            for role, names in self.roles.items()
            if role not in ("observation", "instruction", *_FIXED)
        }
        if "cost" in found:
            found["reward"] = -found["cost"].astype(np.float64)
        if "not_terminal" in found:
            found["terminal"] = 1 - found["not_terminal"].astype(np.float64)
        if found.keys() & {"terminal", "timeout"}:
            fields.pop("dones", None)
        fields |= {f"{role}s": found[role] for role in ("action", "reward", "terminal", "timeout") if role in found}
        infos |= {name: found[role] for role, name in _INFOS.items() if role in found}
        for name in self.roles.get("instruction", ()):
            infos["task_index"] = self._task_indices(_column(arrays, name, source), metadata)
        images = {f"images/{camera}": each for camera, each in (frames or {}).items()}
        observations = self.observations(arrays, source) | images
        return Recording(source=source, observations=observations, infos=infos, metadata=metadata, **fields)

    def _task_indices(self, column: Any, metadata: dict[str, Any]) -> np.ndarray:
        """Number a column of texts, and list them under `tasks`. A column of numbers is such an index already."""
        if _holds_numbers(column):
            return np.asarray(column).reshape(-1).astype(np.int64)
        texts = (str(plain(text) or "") for text in column)
        indices = np.array([self.tasks.setdefault(text, len(self.tasks)) for text in texts], np.int64)
        metadata["tasks"] = dict(enumerate(self.tasks))
        return indices


def select_columns(
    source: object,
    arrays: Arrays,
    given: ColumnRoles | None,
    options: ReadOptions,
    *,
    observed: Mapping[str, Sequence[str]],
    own: ColumnRoles,
    cameras: Mapping[str, str] | None = None,
    names: Mapping[str, Sequence[str]] | None = None,
    left_out: Mapping[str, str] | None = None,
    routine: Sequence[str] = (),
) -> Selection:
    """Apply the roles that the user has `given` over the reader's choice, and log the result.

    Args:
        source: Names the data in messages.
        arrays: Every column but the cameras, with a row per step. Only `shape` and `dtype` are read.
        given: The user's `columns`. An `observation` there becomes the state, in place of all of `observed`.
        options: The reader's options, through which each message is logged once.
        observed: The reader's choice of columns for each part of the observation, such as `state`.
        own: The reader's choice for the other roles.
        cameras: The column of each camera that is read, by the camera's name.
        names: The names of a column's values, where the source has them.
        left_out: Why a column is not read at all, such as "it holds depth". This gives a warning, but is no fault.
        routine: Columns that need no mention if they play no role, such as a row's index.
    """
    cameras, left_out, asked = cameras or {}, left_out or {}, given.named() if given else {}
    roles = own.named()
    for role in _FIXED:
        if (columns := asked.pop(role, None)) and columns != roles.get(role):
            options.say_of(logging.WARNING, source, f"columns: {role} is ignored, since this format has no such choice")
    for role, columns in asked.items():
        for name in columns:
            _require_usable(source, role, name, arrays, cameras, left_out)
        roles.pop(_OPPOSITES.get(role, role), None)
    roles |= asked
    if "action" not in roles:
        found = listing(sorted(arrays), 40)
        raise DataError(f"{source}: missing key 'action'. Found: {found}. Name it with {_HOW.format('action')}")
    chosen = {"state": asked["observation"]} if "observation" in asked else observed
    parts = {part: list(columns) for part, columns in chosen.items() if columns}
    roles = {"observation": []} | roles | {"observation": [name for columns in parts.values() for name in columns]}

    keyed = {f"{schema.OBSERVATION}/{part}": parts[part] for part in parts} | {schema.ACTION: roles["action"]}
    widths = {
        key: {name: math.prod(_column(arrays, name, source).shape[1:]) for name in columns}
        for key, columns in keyed.items()
    }
    metadata: dict[str, Any] = {"columns": roles | {"cameras": list(cameras.values())}, "parts": widths}
    if named := {key: labels for key in widths if (labels := value_names(widths[key], names or {}))}:
        metadata["names"] = named

    used = {name for columns in roles.values() for name in columns}
    unused = [name for name in arrays if name not in used and name not in routine and name not in left_out]
    shown = parts | {role: roles[role] for role in roles if role not in ("observation", *_FIXED)}
    told = [f"{role}: {' + '.join(columns)}" for role, columns in shown.items()]
    told += [f"cameras: {', '.join(cameras.values())}"] * bool(cameras)
    told += [f"not used: {listing(unused, 40)}"] * bool(unused)
    options.say_of(logging.INFO, source, "; ".join(told))
    for name, why in left_out.items():
        if (text := f"{name!r} is left out, because {why}") not in options.said:
            options.said.add(text)
            log.warning("%s: %s", source, text)
    return Selection(observed=parts, roles=roles, metadata=metadata)


def _require_usable(
    source: object, role: str, name: str, arrays: Arrays, cameras: Mapping[str, str], left_out: Mapping[str, str]
) -> None:
    start = f"{source}: columns: {role}"
    if name in left_out:
        raise DataError(f"{start} cannot be {name!r}, because {left_out[name]}")
    if name in cameras.values():
        raise DataError(f"{start} cannot be the camera {name!r}. Choose cameras with cameras= (data.cameras)")
    if name not in arrays:
        raise DataError(f"{start}: {unknown_name('column', name, arrays)}. It has: {listing(sorted(arrays), 40)}")
    if role != "instruction" and not _holds_numbers(arrays[name]):
        raise DataError(f"{start} cannot be {name!r}, which does not hold the same count of numbers in every row")
    width = math.prod(getattr(arrays[name], "shape", ())[1:])
    if width != 1 and role not in ("observation", "action", "action_mask"):
        raise DataError(f"{start} takes one value per row, but {name!r} has {width}")


def value_names(widths: Mapping[str, int], names: Mapping[str, Sequence[str]]) -> list[str] | None:
    """Return a name for each value of joined columns. A column without names lends its own to its values."""
    known = {column: list(names[column]) for column in widths if len(names.get(column, ())) == widths[column]}
    if not known and len(widths) == 1:
        return None
    every = [name for each in known.values() for name in each]
    if len(set(every)) < len(every) and len(known) > 1:  # such as the same joints on two arms
        known = {column: [f"{column}.{name}" for name in each] for column, each in known.items()}
    return [
        name
        for column, width in widths.items()
        for name in known.get(column) or ([column] if width == 1 else [f"{column}.{i}" for i in range(width)])
    ]


def _holds_numbers(array: Any) -> bool:
    return hasattr(array, "dtype") and array.dtype.kind in "biuf"


def _column(arrays: Arrays, name: str, source: object) -> Any:
    if name not in arrays:
        raise DataError(f"{source}: missing key {name!r}. Found: {listing(sorted(arrays))}")
    return arrays[name]


def _joined(arrays: Arrays, names: Sequence[str], source: object) -> np.ndarray:
    """Return columns side by side. A single one keeps its shape and its type."""
    first, *others = columns = [np.asarray(_column(arrays, name, source)) for name in names]
    for name, column in zip(names, columns, strict=True):
        if not _holds_numbers(column) or column.ndim == 0:
            raise DataError(f"{source}: {name!r} must hold the same count of numbers in every row")
        if len(column) != len(first):
            raise DataError(f"{source}: {name!r} has {len(column):,} rows and {names[0]!r} has {len(first):,}")
    if not others:
        return first
    return np.concatenate([column.reshape(len(column), math.prod(column.shape[1:])) for column in columns], axis=1)
