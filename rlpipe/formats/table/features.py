"""Code a table's observations and actions, with a given coding or with one that is fitted to it."""

import logging
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from rlpipe.coding import Coding, Column, Label, Labelled, flag_of, in_order, label_of, spelling
from rlpipe.errors import DataError
from rlpipe.formats.io.errors import listing
from rlpipe.formats.table.cells import Cells, Say
from rlpipe.formats.table.sheet import Sheet

MOST_LABELS = 2000
"""In one observed category, or among the actions."""
MOST_CHOICES = 100
"""An action of whole numbers with more distinct values is continuous, unless `categorical` names it."""


def observed(
    sheet: Sheet, cells: Mapping[str, Cells], given: Coding | None, say: Say
) -> tuple[tuple[Column, ...], list[np.ndarray]]:
    """Return the observed columns, and what `Coding.encode` takes for each."""
    names, categorical = sheet.roles.observation or (), sheet.roles.categorical or ()
    known = {column.name: column for column in given.observation} if given else {}
    if given and set(names) != known.keys():
        raise DataError(f"{sheet.name}: the policy observes {listing(list(known))}, but columns has {listing(names)}")
    columns, prepared = [], []
    for name in known or names:
        kind = known[name].kind if known else "category" if name in categorical else cells[name].kind
        is_date = kind != "category" and cells[name].kind == "date"
        if (kind == "date") != is_date and cells[name].column.null_count < len(sheet):
            raise sheet.fault(0, name, f"was a {kind} in training, but is {{}} here")
        values = cells[name].labelled() if kind == "category" else cells[name].numbers()
        column = known.get(name) or _fitted(sheet, name, kind, values, say)
        own, unseen = column.prepared(values)
        if unseen:
            shown = listing(["a gap" if label is None else repr(label) for label in unseen], 5)
            say(logging.WARNING, f"{sheet.name}: {name!r} has {shown}, which the policy was not trained on")
        columns.append(column)
        prepared.append(own)
    return tuple(columns), prepared


def _fitted(sheet: Sheet, name: str, kind: Any, values: np.ndarray | Labelled, say: Say) -> Column:
    if isinstance(values, Labelled):
        return Column(name=name, kind=kind, labels=_checked_labels(sheet, name, values.labels, say))
    with np.errstate(all="ignore"):
        mean, counts = values.mean(0, np.float64), np.zeros(values.shape[1], int)
        if np.isnan(mean).any():
            counts = np.count_nonzero(gaps := np.isnan(values), axis=0)
            mean = np.nan_to_num(np.where(gaps, 0, values).sum(0, np.float64) / (len(values) - counts))
    if counts.min() == len(values):
        say(logging.WARNING, f"{sheet.name}: {name!r} is missing in every row")
    elif counts.any():
        say(logging.INFO, f"{sheet.name}: {name!r} has {counts.sum():,} gaps. They get its mean, and an indicator")
    if kind != "date" and _loses_detail(values, mean):
        problem = "varies too little for float32, which keeps about 7 digits. Subtract an offset, or write it as a date"
        say(logging.WARNING, f"{sheet.name}: {name!r} {problem}")
    origin = float(np.floor(np.nan_to_num(np.fmin.reduce(values, None)))) if kind == "date" else 0.0
    # Six digits do not depend on the order in which the rows were summed.
    fill = tuple(float(f"{each:.6g}") for each in mean - origin)
    return Column(name=name, kind=kind, fill=fill, indicators=tuple(np.flatnonzero(counts).tolist()), origin=origin)


def _loses_detail(values: np.ndarray, mean: np.ndarray) -> bool:
    """Tell whether float32 rounds a column to a few hundred levels, as it does with an hour's Unix times."""
    sample = values[:: 1 + len(values) // 1000].astype(np.float64)
    span, spacing = np.fmax.reduce(sample) - np.fmin.reduce(sample), np.spacing(np.abs(mean).astype(np.float32))
    rounded = (np.abs(sample.astype(np.float32) - sample) > 0).any(0)
    return bool((rounded & (span > 1e-6) & (span < 256 * spacing)).any())


def _checked_labels(sheet: Sheet, name: str, found: Sequence[Label], say: Say) -> tuple[Label, ...]:
    if (count := len(set(found))) > MOST_LABELS:
        raise DataError(
            f"{sheet.name}: {name!r} has {count:,} distinct labels, such as {found[0]!r:.40}, and the limit is "
            f"{MOST_LABELS:,}. Leave it out if it is an id, or group its rare labels"
        )
    labels, plain = in_order(found), dict[str, str]()
    for label in (each for each in labels if isinstance(each, str)):
        if (other := plain.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)) != label:
            say(logging.WARNING, f"{sheet.name}: {name!r} has both {other!r} and {label!r}, which count as two labels")
            break
    return labels


def acted(
    sheet: Sheet, cells: Mapping[str, Cells], coding: Coding, *, fit: bool, say: Say
) -> tuple[Coding, np.ndarray, np.ndarray | None]:
    """Return the coding with all that it says of actions, each row's action, and the mask if there is one.

    Unless this is to `fit` them, the coding's labels stay as they are, and any others follow them.
    """
    names = sheet.roles.action or ()
    if not fit and len(names) != len(coding.action):
        raise DataError(f"{sheet.name}: the policy's action is {listing(coding.action)}, not {listing(names)}")
    if not (_is_discrete(sheet, cells) if fit else coding.labels is not None):
        if sheet.roles.action_mask:
            raise DataError(f"{sheet.name}: action_mask needs discrete actions. Name {names[0]!r} in categorical")
        parts = [cells[name].numbers() for name in names]
        each_name: list[str] = []
        for name, part in zip(names, parts, strict=True):
            cells[name].refuse_gaps(np.isnan(part).any(1), "action")
            each_name += Column(name=name, kind=cells[name].kind, fill=(0,) * part.shape[1]).names  # type: ignore[arg-type]
        return replace(coding, action_names=tuple(each_name)), np.concatenate(parts, 1, dtype=np.float64), None

    places, found = _action_labels([cells[name] for name in names])
    if fit:
        labels = _checked_labels(sheet, ", ".join(names), found, say)
        if odd := [label for label in labels if label in ("NA", "N/A", "n/a", "null", "NULL")]:
            say(logging.WARNING, f"{sheet.name}: {odd[0]!r} in {names[0]!r} is read as an action, and not as a gap")
    else:
        new = [label for label, index in zip(found, coding.indices(found), strict=True) if index < 0]
        labels = (*(coding.labels or ()), *_checked_labels(sheet, ", ".join(names), new, say))
    coding = replace(coding, labels=labels, action_names=names)
    if not sheet.roles.action_mask:
        if fit and names[0] not in (sheet.roles.categorical or ()) and _are_indices(labels, MOST_CHOICES):
            coding = replace(coding, labels=tuple(range(labels[-1] + 1)))
        return coding, coding.indices(found)[places], None
    coding, mask, order = _mask(sheet, cells, coding, fit=fit)
    actions = coding.indices(found)[places]
    if (empty := ~mask.any(1)).any():  # ReAgent writes that in an episode's last row
        say(
            logging.WARNING,
            f"{sheet.name}: {empty.sum():,} action masks allow nothing, so those rows count as having none",
        )
        mask[empty] = True
    forbidden = ~np.take_along_axis(mask, actions[:, None], 1)[:, 0]
    sheet.refuse(forbidden, names[0], f"is {{}}, which the row's action_mask does not allow{order}")
    if order:
        say(logging.INFO, f"{sheet.name} has an action mask{order}")
    return coding, actions, mask


def _is_discrete(sheet: Sheet, cells: Mapping[str, Cells]) -> bool:
    names, categorical = sheet.roles.action or (), sheet.roles.categorical
    labelled = [name for name in names if name in (categorical or ()) or cells[name].kind == "category"]
    if labelled and (others := [name for name in names if name not in labelled]):
        raise DataError(
            f"{sheet.name}: the action has labels in {labelled[0]!r} and numbers in {others[0]!r}. To choose among "
            f"the logged combinations, name {others[0]!r} in categorical"
        )
    if labelled or len(names) > 1 or categorical == () or cells[names[0]].kind != "number":
        return bool(labelled)
    values = cells[names[0]].whole("action")
    if values.dtype.kind == "f" and (values != values.round()).any():
        return bool(sheet.roles.action_mask)
    return bool(sheet.roles.action_mask) or len(pc.unique(values)) <= MOST_CHOICES


def _action_labels(columns: Sequence[Cells]) -> Labelled:
    parts = [column.labelled() for column in columns]
    for column, (places, labels) in zip(columns, parts, strict=True):
        if None in labels:
            column.refuse_gaps(np.array([label is None for label in labels])[places], "action")
    if len(parts) == 1:
        return parts[0]
    pairs, places = np.unique(np.stack([part.places for part in parts], 1), axis=0, return_inverse=True)
    combined = [tuple(part.labels[place] for part, place in zip(parts, row, strict=True)) for row in pairs.tolist()]
    return Labelled(places.reshape(-1), combined)


def _are_indices(labels: Sequence[Label], count: int, first: int = 0) -> bool:
    return all(type(label) is int and first <= label < first + count for label in labels)


def _mask(sheet: Sheet, cells: Mapping[str, Cells], coding: Coding, *, fit: bool) -> tuple[Coding, np.ndarray, str]:
    """Also say in which order the flags were taken, if nothing but their places tells their actions."""
    names, labels = sheet.roles.action_mask or (), coding.labels or ()
    if len(names) > 1:
        flags = np.stack([cells[name].flags("action_mask") for name in names], 1)
        if own := _columns_by_name(names, labels):
            return replace(coding, action_mask=own), flags[:, [names.index(name) for name in own]], ""
    else:
        places, lists = cells[names[0]].lists()
        rows = slice(None) if places is None else places
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        cells[names[0]].refuse_gaps((lengths == 0)[rows], "action_mask")
        items = pc.list_flatten(lists).dictionary_encode(null_encoding="encode")
        distinct, codes = list(map(label_of, items.dictionary.to_pylist())), items.indices.to_numpy()
        as_flags = [flag_of(item) for item in distinct]
        if None in as_flags or (lengths.min() < lengths.max() <= 2 and (coding.indices(distinct) >= 0).all()):
            if (coding.indices(distinct) < 0).all():
                raise sheet.fault(0, names[0], "must list a flag for each action, or the allowed labels, but is {}")
            mask = np.zeros((len(lists), len(labels) + 1), bool)  # the last is for labels that were never logged
            mask[np.repeat(np.arange(len(lists)), lengths), coding.indices(distinct)[codes]] = True
            return replace(coding, action_mask=names, mask_lists_labels=True), mask[rows, :-1], ""
        sheet.refuse((lengths != lengths.max())[rows], names[0], f"must have {lengths.max()} flags, but is {{}}")
        flags = np.array(as_flags, bool)[codes].reshape(len(lists), -1)[rows]
    width = flags.shape[1]
    if fit and width > len(labels):  # an action may never have been logged
        first = next((first for first in (0, 1) if _are_indices(labels, width, first)), None)
        labels = labels if first is None else tuple(range(first, first + width))
    ordered = in_order(labels)
    if width != len(labels):
        raise DataError(
            f"{sheet.name}: action_mask has {width} flags, but there are {len(labels)} actions: {listing(ordered)}. "
            "Give a list of the allowed labels, or columns that end in their labels"
        )
    order = [ordered.index(label) for label in labels]
    coding = replace(coding, labels=labels, action_mask=tuple(names[place] for place in order) if names[1:] else names)
    return coding, flags[:, order], f". Its flags stand for these actions, in this order: {listing(ordered)}"


def _columns_by_name(names: Sequence[str], labels: Sequence[Label]) -> tuple[str, ...] | None:
    """Return each label's column, if the names tell: `can_wait` and `can_call` for `wait` and `call`."""
    if not all(isinstance(label, str) for label in labels) and len(names) != len(labels):
        return None
    words = {name: re.split(r"[\W_]+", name) for name in names}
    own = []
    for label in labels:
        wanted, count = spelling(str(label)), len(re.split(r"[\W_]+", str(label)))
        fitting = [
            name
            for name, parts in words.items()
            if any(spelling("_".join(parts[start : start + count])) == wanted for start in range(len(parts)))
        ]
        if not fitting:
            return None
        own.append(min(fitting, key=len))  # can_discount, and not can_big_discount
    return tuple(own) if len(set(own)) == len(own) else None
