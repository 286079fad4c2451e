"""How a table's columns become a policy's numbers, and how its actions become labels again.

The reader and `policy.act` both encode through this module, so a row gives the same numbers in training and in use.
"""

import json
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from rlpipe.errors import DataError

FORMAT = 1
CODING = "coding"
"""The key of a table's metadata that holds its `Coding`, as JSON."""

GAPS = ("", "na", "n/a", "nan", "null", "none", "<na>", "nat", "#n/a", "-", "--", "?", ".", "\\n")
"""How a missing number or date is spelled, in lower case."""
LABEL_GAPS = ("", "NaN", "nan", "#N/A", "<NA>", "\\N")
"""How a missing label is spelled. `NA` and `None` may well be labels."""
FLAGS = {word: word in ("true", "t", "yes", "y") for word in ("true", "t", "yes", "y", "false", "f", "no", "n")}

Label = Any
"""Text, a number or a boolean. None stands for a gap, and a tuple for an action of several columns."""


class Labelled(NamedTuple):
    """A column of labels: each row's place in `labels`."""

    places: np.ndarray
    labels: Sequence[Label]


@dataclass(frozen=True, kw_only=True)
class Column:
    """One observed column, which takes up `len(names)` values of the observation."""

    name: str
    kind: Literal["number", "vector", "date", "category"]
    labels: tuple[Label, ...] = ()
    """A category has one value for each of these. It is 1 for the row's label, and all are 0 for an unseen label."""
    fill: tuple[float, ...] = ()
    """For each number, what stands in for a gap."""
    indicators: tuple[int, ...] = ()
    """The numbers that had gaps in the logs. After all numbers comes a value for each of these, which is 1 in a gap."""
    origin: float = 0.0
    """A date counts in days from this one, which counts from 1970-01-01."""

    @cached_property
    def names(self) -> list[str]:
        if self.kind == "category":
            return [f"{self.name} is missing" if label is None else f"{self.name}={label}" for label in self.labels]
        own = [f"{self.name}[{place}]" for place in range(len(self.fill))] if self.kind == "vector" else [self.name]
        return own + [f"{own[place]} is missing" for place in self.indicators]

    @cached_property
    def _places(self) -> dict[Label, int]:
        return _places_of(self.labels)

    def prepared(self, values: np.ndarray | Labelled) -> tuple[np.ndarray, list[Label]]:
        """Return what `write` takes, and the labels that the logs never had. Numbers come as (N, width)."""
        if isinstance(values, Labelled):
            found = _find(self._places, values.labels)
            unseen = [label for label, place in zip(values.labels, found, strict=True) if place < 0]
            return found.astype(np.int16).take(values.places), unseen
        if values.shape[1] != len(self.fill):
            raise DataError(f"{self.name!r} must have {len(self.fill)} values, as in training, not {values.shape[1]}")
        return values - self.origin if self.origin else values, []

    def write(self, values: np.ndarray, out: np.ndarray) -> None:
        """Write prepared values, with NaN for gaps, into an array of zeros that has one column for each name."""
        if self.kind == "category":
            out[np.arange(len(values)), values] = values >= 0
            return
        out[:, : len(self.fill)] = values
        if values.dtype.kind == "f" and (gaps := np.isnan(values)).any():
            np.copyto(out[:, : len(self.fill)], self.fill, where=gaps)
            out[:, len(self.fill) :] = gaps[:, self.indicators]


@dataclass(frozen=True, kw_only=True)
class Coding:
    """The coding of one table. A policy keeps that of the table that it was trained on."""

    observation: tuple[Column, ...]
    action: tuple[str, ...]
    """The action's columns."""
    action_names: tuple[str, ...]
    """The name of each of its values."""
    labels: tuple[Label, ...] | None = None
    """The label of each discrete action. None if the actions are continuous."""
    action_mask: tuple[str, ...] = ()
    """The column that tells the allowed actions, or one column for each label."""
    mask_lists_labels: bool = False
    """That column lists the allowed labels, in place of a flag for each."""

    @classmethod
    def of(cls, metadata: Mapping[str, Any]) -> "Coding | None":
        """Return the coding in a table's metadata, if it has one."""
        text = metadata.get(CODING)
        if not (isinstance(text, str) and text.startswith('{"rlpipe_format"')):  # a source may use the key itself
            return None
        try:
            values = json.loads(text, object_hook=lambda fields: {name: _frozen(fields[name]) for name in fields})
            if (version := values.pop("rlpipe_format")) != FORMAT:
                raise DataError(f"it has format {version}, which needs a newer rlpipe")
            return cls(**values | {"observation": tuple(Column(**column) for column in values["observation"])})
        except (LookupError, TypeError, ValueError, RecursionError) as error:
            raise DataError(f"the stored coding of the table cannot be read: {error}") from error

    def to_json(self) -> str:
        return json.dumps({"rlpipe_format": FORMAT, **asdict(self)})

    @cached_property
    def names(self) -> list[str]:
        """The name of each value in the observation."""
        return [name for column in self.observation for name in column.names] or ["constant"]

    @cached_property
    def is_number(self) -> list[bool]:
        """Tell for each value in the observation whether it is a number, and no one-hot code or indicator."""
        return [place < len(column.fill) for column in self.observation for place in range(len(column.names))] or [True]

    def indices(self, labels: Iterable[Label]) -> np.ndarray:
        """Return the action that each label stands for, or -1 where there is none."""
        return _find(self._places, labels)

    def encode(self, prepared: Sequence[np.ndarray], out: np.ndarray) -> None:
        """Write the observations into an array of zeros, from what each column has `prepared`."""
        start = 0
        for column, values in zip(self.observation, prepared, strict=True):
            column.write(values, out[:, start : (start := start + len(column.names))])

    @cached_property
    def _places(self) -> dict[Label, int]:
        return _places_of(self.labels or ())


def label_of(value: Any) -> Label:
    """Return a cell as a label: text is stripped, a whole number is an int, and any gap is None."""
    if getattr(value, "ndim", None) == 0 and not isinstance(value, np.datetime64):
        value = value.item()
    if isinstance(value, float):
        return None if math.isnan(value) else int(value) if value.is_integer() else value
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, tuple | list):
        return tuple(map(label_of, value))
    return None if (text := plain_text(str(value))) in (*LABEL_GAPS, "NaT") else text


def plain_text(text: str) -> str:
    """Return text stripped, with composed accents and ordinary spaces, so that labels that look alike are equal."""
    return (text if text.isascii() else re.sub("[\u00a0\u202f]", " ", unicodedata.normalize("NFC", text))).strip()


def flag_of(label: Label) -> bool | None:
    """Return a label as a flag, or None if it is none."""
    label = FLAGS.get(label.lower(), _respelled(label)) if isinstance(label, str) else label
    return bool(label) if label in (0, 1) else None


def spelling(name: str) -> str:
    """Return a column's name without the case, spaces and separators in which people's spellings differ."""
    return re.sub(r"[\s_]+|(?<=\w)[-.](?=\w)", "", unicodedata.normalize("NFKC", name).casefold())


def in_order(labels: Iterable[Label]) -> tuple[Label, ...]:
    """Sort distinct labels: numbers, then text, and then the gap."""

    def key(label: Label) -> tuple[Any, ...]:
        return tuple(map(key, label)) if isinstance(label, tuple) else (label is None, isinstance(label, str), label)

    return tuple(sorted(set(labels), key=key))


def items_in(text: str) -> list[str]:
    """Split a list that is written in one cell, such as `[1, 0]`, `['a', 'b']`, `[1. 2.]` or `a|b`."""
    inner = text.strip()
    inner = inner[1:-1] if inner[:1] + inner[-1:] in ("[]", "()", "{}") else inner
    if quoted := re.findall(r"""(?:^|[\s,])(['"])(.*?)\1""", inner):
        return [item for _, item in quoted]
    separator = next((mark for mark in "|;," if mark in inner), None)
    if separator is None and re.search(r"(?i)[a-z]{2}", re.sub("(?i)true|false|nan", "", inner)):
        return [inner.strip()]  # one label, which may have several words
    return [item.strip() for item in inner.split(separator) if item.strip()]


def _places_of(labels: Sequence[Label]) -> dict[Label, int]:
    """One file has 3 or true where another has "3" or "True", so each label is also found by its other spelling."""
    return {_respelled(label): place for place, label in enumerate(labels)} | dict(map(reversed, enumerate(labels)))  # type: ignore[arg-type]


def _find(places: Mapping[Label, int], labels: Iterable[Label]) -> np.ndarray:
    return np.array([places[each] if each in places else places.get(_respelled(each), -1) for each in labels], np.int64)


def _respelled(label: Label) -> Label:
    if isinstance(label, tuple):
        return tuple(map(_respelled, label))
    if isinstance(label, str):
        for kind in (int, float):
            with suppress(ValueError):
                return label_of(kind(label))
        if label.lower() in ("true", "false"):
            return FLAGS[label.lower()]
        if label.lower() in ("na", "n/a", "null"):  # pandas reads these as gaps
            return None
    return label


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
