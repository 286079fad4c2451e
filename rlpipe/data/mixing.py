"""Reconcile recordings that differ in their cameras, their rewards, their tasks or the names of their values."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import count, groupby, zip_longest
from typing import Any

import numpy as np

from rlpipe import schema
from rlpipe.data.joining import Layout, blank
from rlpipe.errors import DataError
from rlpipe.formats.io.errors import listing
from rlpipe.schema import Episodes

_DESCRIPTIONS = ("names", "parts", "columns")


def fill_in_cameras(pieces: Sequence[Episodes], warn: Callable[[str], None]) -> None:
    """Give each piece black frames for the cameras that only others have, and masks that tell the two apart."""
    found = {key: part for piece in reversed(pieces) for key, part in piece.observations.items()}
    for key in sorted(key for key in found if schema.within(key, schema.IMAGES)):
        if not (lacking := [piece for piece in pieces if key not in piece.observations]):
            continue
        for piece in pieces:
            mask = np.full(len(piece), key in piece.observations)
            piece.columns |= {schema.mask_key(each): mask for each in (key, schema.next_key(key))}
        warn(
            f"There is no camera {key[-1]!r} in {listing([each.source for each in lacking], 3)}, so it is masked there"
        )
        for piece in lacking:
            piece.observations[key] = blank(found[key], len(piece))
            if piece.final_observations:
                piece.final_observations[key] = blank(found[key], len(piece.ends))


def require_same_cameras(piece: Episodes, layout: Layout) -> None:
    """Refuse a shard's piece whose cameras differ from the first one's. A shard cannot know those of the others."""
    here, there = (
        ", ".join(sorted(key[-1] for key in keys if schema.within(key, schema.IMAGES))) or "none"
        for keys in (piece.observations, layout.shapes)
    )
    if here != there:
        raise DataError(
            f"{piece.source} has the cameras {here}, but {layout.source} has {there}. With data.window, missing "
            "cameras cannot be masked. Leave data.window out, or name the shared ones in data.cameras"
        )


def rewards_are_guessed(pieces: Sequence[Episodes]) -> bool:
    """Tell whether all rewards come from columns that a reader took for them by name, and so kept as infos too."""

    def is_guessed(piece: Episodes) -> bool:
        names = columns.get("reward") if isinstance(columns := piece.metadata.get("columns"), dict) else None
        return isinstance(names, list) and any((schema.INFO, name) in piece.columns for name in names)

    return all(is_guessed(piece) for piece in pieces if schema.REWARD in piece.columns)


def drop_partial_rewards(pieces: Sequence[Episodes], warn: Callable[[str], None]) -> None:
    """Leave the rewards out if only some pieces have them. Imitation needs none, and zeros would be made up."""
    having = [piece.source for piece in pieces if schema.REWARD in piece.columns]
    lacking = [piece.source for piece in pieces if schema.REWARD not in piece.columns]
    if having and lacking:
        warn(f"There are no rewards in {listing(lacking, 3)}, so those in {listing(having, 3)} are left out")
        for piece in pieces:
            piece.columns.pop(schema.REWARD, None)


class TaskIds:
    """Gives each task of several recordings one id. Equal texts are one task, and a task keeps its id if it is free."""

    def __init__(self) -> None:
        self.ids: dict[Hashable, int] = {}
        self.tasks: dict[int, Hashable] = {}
        self.highest = -1

    def renumber(self, pieces: Sequence[Episodes], sources: Sequence[int]) -> dict[str, Any]:
        """Change the pieces' rows and metadata, given the number of each one's source. Return metadata for all."""
        indexed = [piece for piece in pieces if schema.TASK_INDEX in piece.columns]
        if not (any(_texts(piece) is not None for piece in indexed) and all(map(_has_whole_index, indexed))):
            return {}
        for (source, _), group in groupby(zip(sources, pieces, strict=True), lambda pair: (pair[0], _listed(pair[1]))):
            self._renumber([piece for _, piece in group], source)
        return {"tasks": {index: task for index, task in sorted(self.tasks.items()) if isinstance(task, str)}}

    def _renumber(self, pieces: list[Episodes], source: int) -> None:
        """Change pieces that list the same tasks. One without a text is its source's own."""
        texts = (_texts(pieces[0]) if schema.TASK_INDEX in pieces[0].columns else None) or {}
        columns = [piece.columns.get(schema.TASK_INDEX, np.zeros(len(piece), np.int64)).ravel() for piece in pieces]
        old = sorted({*texts, *np.unique(np.concatenate(columns)).tolist()})
        new = self._assign({index: texts.get(index, (source, index)) for index in old})
        before, after = np.array(old), np.array([new[index] for index in old])
        listed = {"tasks": {new[index]: text for index, text in texts.items()}} if texts else {}
        for piece, column in zip(pieces, columns, strict=True):
            piece.columns[schema.TASK_INDEX] = after[before.searchsorted(column)]
            piece.metadata = piece.metadata | listed

    def _assign(self, tasks: Mapping[int, Hashable]) -> dict[int, int]:
        new = {index: self.ids[task] for index, task in tasks.items() if task in self.ids}
        new |= {index: index for index in tasks if index not in new and index not in self.tasks}
        free = count(max([self.highest, *new.values()]) + 1)
        new |= {index: next(free) for index in tasks if index not in new}
        for index, task in tasks.items():
            self.ids.setdefault(task, new[index])
            self.tasks[new[index]], self.highest = task, max(self.highest, new[index])
        return new


def _has_whole_index(piece: Episodes) -> bool:
    return piece.columns[schema.TASK_INDEX].dtype.kind in "iu" and piece.columns[schema.TASK_INDEX].size == len(piece)


def _listed(piece: Episodes) -> dict[Any, Any] | None:
    return tasks if isinstance(tasks := piece.metadata.get("tasks"), dict) else None


def _texts(piece: Episodes) -> dict[int, str] | None:
    """Return the tasks by their index. Where converted data stores them as JSON, the keys have become text."""
    if (tasks := _listed(piece)) is None or not all(str(each).isdecimal() for each in tasks):
        return None
    return {int(index): str(text) for index, text in tasks.items()}


def joined_metadata(each: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return what the sources' metadata agree on, and the first names, parts and columns that one of them gives."""

    def agree(name: str, value: Any) -> bool:
        return all(isinstance(own.get(name), str | int | float) and own[name] == value for own in each)

    joined = {name: value for name, value in each[0].items() if agree(name, value)}
    for name in _DESCRIPTIONS:
        for own in each:
            if isinstance(own.get(name), Mapping):
                joined[name] = {**own[name], **joined.get(name, {})}
    if len(rates := {own["fps"] for own in each if own.get("fps")}) == 1:
        (joined["fps"],) = rates
    return joined | {"sources": list(each)}


def warn_of_differences(pieces: Sequence[Episodes], name: str, warn: Callable[[str], None]) -> None:
    """Warn where the sources' frame rates, or the names of their values, differ."""
    if len(rates := {piece.metadata["fps"] for piece in pieces if piece.metadata.get("fps")}) > 1:
        warn(f"{name} differ in their frame rates: {sorted(rates)}")
    first: dict[str, tuple[str, list[str]]] = {}
    for piece in pieces:
        named = piece.metadata.get("names")
        for key, names in named.items() if isinstance(named, Mapping) else ():
            source, expected = first.setdefault(key, (piece.source, list(names)))
            for place, (here, there) in enumerate(zip_longest(names, expected)):
                if here != there:
                    how = "in another order" if sorted(names) == sorted(expected) else "differently"
                    warn(
                        f"{piece.source} names the values of {key!r} {how}: value {place} is {here!r} there, and "
                        f"{there!r} in {source}. They are joined by position, and the latter's names are kept"
                    )
                    break
