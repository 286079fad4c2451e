"""Turn a column into what its role needs: numbers, flags, labels, or ranks to sort by."""

import logging
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlpipe.coding import FLAGS, GAPS, LABEL_GAPS, Labelled, items_in, label_of, plain_text
from rlpipe.errors import DataError
from rlpipe.formats.table import dates, numbers
from rlpipe.formats.table.sheet import Sheet

Say = Callable[[int, str], None]

_FEW = 10
"""So many distinct whole numbers beside some text may be labels, as in 0, 1, 2 and 3+."""
_IF_LABELS = "Correct it, or name the column in categorical if its values are labels"


class Cells:
    """One column. Text is held as its distinct values, so that each is interpreted once."""

    def __init__(self, sheet: Sheet, name: str, say: Say) -> None:
        self.sheet, self.name, self.say = sheet, name, say
        column = sheet.columns[name]
        if isinstance(column.type, pa.BaseExtensionType):
            column = pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type)
        if pa.types.is_dictionary(column.type) and not _is_text(column.type.value_type):
            column = column.cast(column.type.value_type)
        self.column = column.cast(pa.float64()) if pa.types.is_decimal(column.type) else column
        self.is_text = pa.types.is_dictionary(column.type) or _is_text(column.type)
        self.is_list = hasattr(column.type, "value_field") and not pa.types.is_map(column.type)
        if not (self.is_text or self.is_list or pa.types.is_primitive(self.column.type) or column.type == pa.null()):
            raise DataError(f"{sheet.name}: {name!r} has the type {column.type}, which cannot be read")
        # The work on all rows is done here, since columns are made side by side in threads.
        self._distinct: Any = self._encoded() if self.is_text else None
        is_plain = not (self.is_text or self.is_list or pa.types.is_temporal(column.type))
        self._plain: Any = _as_numpy(self.column) if is_plain else None

    @cached_property
    def kind(self) -> str:
        """What an observed column or an action holds: `number`, `vector`, `date` or `category`."""
        if not self.is_text:
            is_date = pa.types.is_timestamp(self.column.type) or pa.types.is_date(self.column.type)
            return "vector" if self.is_list else "date" if is_date else "number"
        texts, gaps = self._distinct[1], self._gaps
        if gaps.all():
            return "number" if self.sheet.untyped and not _matching(self._lower, "^none$").any() else "category"
        if (gaps | _matching(texts, r"(?s)^\[([-+\d.,eE\s\[\]]|nan|NaN|null|None|[Tt]rue|[Ff]alse)*\]$")).all():
            return "vector"
        if (gaps | np.isin(self._lower.to_numpy(False), ["true", "false"])).all():
            return "number"
        if not _matching(texts, r"\pN").any():
            return "category"
        if (
            len(texts) <= 2 * _FEW and (gaps | _matching(texts, r"^[-+]?\d+ ?%$")).all()
        ):  # such as rebates to choose from
            return "category"
        readable = ~np.isnan(self._readings[1])
        if readable.any() and self._mostly(readable):
            return self._kind_of_numbers(readable)
        if self._mostly(self._dates[1]):
            return "date"
        if len(texts) > 2 * _FEW and self._mostly(_matching(texts, r"^[-+]?\d[\d., ]*\s?[^\d\s]{1,5}$")):
            self._warn_of_labels("numbers with units", np.ones(len(texts), bool))
        return "category"

    def numbers(self) -> np.ndarray:
        """Return (N, width) numbers, with NaN for gaps. A date counts in days, and a duration in seconds."""
        if self.kind == "vector":
            values = self._vectors()
        elif self.kind == "date":
            values = (self._times(ranks_suffice=False) / dates.DAY)[:, None]
        else:
            return self.scalars()[:, None]
        self._refuse_infinite(values)
        return values

    def scalars(self) -> np.ndarray:
        """Return one number for each row, with NaN for gaps."""
        if self.is_list:
            if (values := self._vectors()).shape[1] != 1:
                raise self.sheet.fault(0, self.name, "must be one number, but is {}")
            values = values[:, 0]
        elif self.is_text:
            values = self._of_text()
        elif pa.types.is_temporal(self.column.type):
            values = self._times(ranks_suffice=False) / 1e6
        else:
            values = self._plain
        self._refuse_infinite(values)
        return values

    def whole(self, role: str) -> np.ndarray:
        """Return `scalars`, and refuse a gap."""
        if (values := self.scalars()).dtype.kind == "f":
            self.refuse_gaps(np.isnan(values), role)
        return values

    def flags(self, role: str) -> np.ndarray:
        problem = "must be 0 or 1, or true or false, but is {}"
        if self.is_text:
            known = ~np.isnan(self._readings[1]) | self._gaps | np.isin(self._lower.to_numpy(False), list(FLAGS))
            self.sheet.refuse(~known[self._distinct[0]], self.name, problem)
        if (values := self.whole(role)).dtype != bool:
            self.sheet.refuse((values != 0) & (values != 1), self.name, problem)
        return values.astype(bool, copy=False)

    def labelled(self) -> Labelled:
        """Return each row's label. Every label occurs, but one may be listed twice."""
        if self.is_list:
            raise DataError(f"{self.sheet.name}: {self.name!r} holds lists, which cannot be labels")
        places, distinct = self._distinct or self._encoded()
        values = distinct.to_pylist()
        if self.is_text and self.sheet.untyped and (self._gaps | _matching(distinct, _PLAIN_NUMBER)).all():
            values = self._readings[0].tolist() if self.kind == "number" else values
        elif distinct.type == pa.float32():
            values = [None if each is None else float(str(np.float32(each))) for each in values]
        return Labelled(places, list(map(label_of, values)))

    def ranks(self, role: str) -> np.ndarray:
        """Return integers from 0 that are in the order of the values. Only an `episode` may be any text."""
        if self.is_text and role == "episode":
            places, texts = self._distinct
            self.refuse_gaps(_matching(texts, "^$")[places], role)
            if not _matching(texts, r"^-?(0|[1-9]\d{0,14})([.,]0+)?$").all():
                return (pc.rank(texts, tiebreaker="dense").to_numpy().astype(np.int64) - 1)[places]
        if pa.types.is_temporal(self.column.type) or (self.is_text and self.kind == "date"):
            values = self._times(ranks_suffice=True)
        elif self.is_text and self.kind == "category" and not self._mostly(~np.isnan(self._readings[1])):
            values = self._of_names()
        else:
            values = self.scalars()
        if values.dtype.kind == "f":
            self.refuse_gaps(np.isnan(values), role)
            if role == "episode":
                self.sheet.refuse(abs(values) > 2**53, self.name, "is {}, an id with too many digits for a float")
        elif int(values.max()) - int(values.min()) < 2**62 and values.dtype != np.uint64:
            return values.astype(np.int64, copy=False) - int(values.min())
        return np.unique(values, return_inverse=True)[1]

    def lists(self) -> tuple[np.ndarray | None, pa.Array]:
        """Return the column as lists. For text, those are its distinct values, with each row's place among them."""
        if self.is_list:
            items = self.column.type.value_type
            column = self.column.cast(pa.large_list(items.value_type)) if pa.types.is_dictionary(items) else self.column
            return None, column.combine_chunks()
        places, distinct = self._distinct or self._encoded()
        cells = [None if each is None else items_in(str(each)) for each in distinct.to_pylist()]
        return places, pa.array([each or None for each in cells], pa.list_(pa.string()))

    def ids(self, rows: np.ndarray) -> np.ndarray:
        """Return the values in some rows: integers, or else texts."""
        if pa.types.is_integer(self.column.type):
            return self.scalars()[rows]
        places, distinct = self._distinct or self._encoded()
        return distinct.take(places[rows]).cast(pa.string()).to_numpy(zero_copy_only=False)

    def refuse_gaps(self, gaps: np.ndarray, role: str) -> None:
        self.sheet.refuse(gaps, self.name, f"is missing, but every row needs its {role}")

    def _encoded(self) -> tuple[np.ndarray, pa.Array]:
        """Return each row's place among the distinct values, and those. Text is stripped, and is empty in a gap."""
        column = self.column.cast(pa.bool_()) if self.column.type == pa.null() else self.column
        if not pa.types.is_dictionary(column.type):
            is_view = "view" in str(column.type)
            column = (column.cast(pa.large_binary()) if is_view else column).dictionary_encode()
        encoded = column.combine_chunks()
        places = encoded.indices.cast(pa.int32()).fill_null(len(encoded.dictionary)).to_numpy()
        values = self._decoded(encoded.dictionary, places) if self.is_text else encoded.dictionary
        values = pa.concat_arrays([values, pa.nulls(int(encoded.null_count > 0), values.type)])
        if column is self.column and not (used := np.bincount(places, minlength=len(values)) > 0).all():
            places, values = (np.cumsum(used) - 1)[places], values.filter(used)
        if self.is_text:
            values = pc.utf8_trim_whitespace(pc.replace_substring_regex(values.fill_null(""), r'^ +"(.*)"$', r"\1"))
            if not pc.all(pc.string_is_ascii(values)).as_py():
                values = pa.array(map(plain_text, values.to_pylist()), values.type)
            values = pc.if_else(pc.is_in(values, pa.array(LABEL_GAPS)), "", values)
        return places, values

    def _decoded(self, values: pa.Array, places: np.ndarray) -> pa.Array:
        try:
            return values.cast(pa.large_string())
        except pa.ArrowInvalid:
            if not self.sheet.untyped:  # ids may be stored as bytes
                return pa.array([each.hex() for each in values.to_pylist()], pa.large_string())
            faulty = [each.decode(errors="ignore").encode() != each for each in values.to_pylist()]
            row = int(np.array([*faulty, False])[places].argmax())
            raise self.sheet.fault(row, self.name, "is {}, which is not UTF-8. Save the file as CSV (UTF-8)") from None

    @cached_property
    def _lower(self) -> pa.Array:
        return pc.utf8_lower(self._distinct[1])

    @cached_property
    def _gaps(self) -> np.ndarray:
        return pc.is_in(self._lower, pa.array(GAPS)).to_numpy(zero_copy_only=False)

    @cached_property
    def _readings(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distinct texts as numbers: those that are sure, those that are likely, and which have two readings."""
        by_mark = numbers.readings(self._distinct[1])
        counts = {mark: np.count_nonzero(~np.isnan(values)) for mark, values in by_mark.items()}
        likely = by_mark[max(counts, key=lambda mark: (counts[mark], mark == self.sheet.decimal))]
        doubtful = (by_mark["."] != by_mark[","]) & ~np.isnan(likely) & (counts["."] == counts[","])
        doubtful &= self.sheet.decimal is None
        return np.where(doubtful, np.nan, likely), likely, doubtful

    @cached_property
    def _dates(self) -> tuple[list[np.ndarray], np.ndarray]:
        return dates.readings(pc.if_else(self._gaps, None, self._distinct[1]))

    def _mostly(self, fitting: np.ndarray) -> bool:
        """Tell whether more than half of the filled rows have one of the `fitting` distinct texts."""
        counts = np.bincount(self._distinct[0], minlength=len(fitting)) * ~self._gaps
        return bool(2 * counts[fitting].sum() > counts.sum())

    def _kind_of_numbers(self, readable: np.ndarray) -> str:
        """Decide on a column whose texts are mostly numbers."""
        values, strays = self._readings[1][readable], ~readable & ~self._gaps
        measured = len(values) > _FEW or bool((values % 1 != 0).any())
        if not strays.any():
            if not self.sheet.untyped and measured:
                self._warn_of_labels("numbers stored as text", readable)
            return "number" if self.sheet.untyped else "category"
        if measured:
            self.sheet.refuse(strays[self._distinct[0]], self.name, f"holds numbers, but here has {{}}. {_IF_LABELS}")
        self._warn_of_labels("text among its numbers", strays)
        return "category"

    def _warn_of_labels(self, what: str, examples: np.ndarray) -> None:
        row = int((examples & ~self._gaps)[self._distinct[0]].argmax())
        problem = (
            f"has {what}, such as {{}}, so each of its values is read as a label. If they are, name it in categorical"
        )
        self.say(logging.WARNING, str(self.sheet.fault(row, self.name, problem)))

    def _of_text(self) -> np.ndarray:
        places, (values, _, doubtful) = self._distinct[0], self._readings
        self.sheet.refuse(
            doubtful[places],
            self.name,
            "is {}, and nothing in the table tells whether that mark is a decimal one or separates thousands. "
            "Save the file with commas between cells, decimal points and no thousands separators",
        )
        if np.isnan(values).any():
            words = pc.index_in(self._lower, pa.array(list(FLAGS))).fill_null(-1).to_numpy()
            values = np.where(words < 0, values, np.array(list(FLAGS.values()))[words])
            self.sheet.refuse((np.isnan(values) & ~self._gaps)[places], self.name, "must be a number, but is {}")
        return values[places]

    def _of_names(self) -> np.ndarray:
        """Sort by an ordered category, or by the numbers in names such as `week 9`, `2024-W09` and `Q1 2024`."""
        places, texts = self._distinct
        if getattr(self.column.type, "ordered", False):
            return np.where(self._gaps, np.nan, np.arange(len(texts)))[places]
        forms = [re.sub(r"\d+", "0", text) for text in texts.to_pylist()]
        values = np.array([_number_in(text) for text in texts.to_pylist()])
        odd = ((np.array(forms) != forms[places[0]]) | np.isnan(values)) & ~self._gaps
        self.sheet.refuse(odd[places], self.name, "must be a number or a date such as 2024-01-31 to sort by, but is {}")
        return values[places]

    def _times(self, *, ranks_suffice: bool) -> np.ndarray:
        """Return microseconds, or any finer unit if `ranks_suffice`. They are floats if there are gaps."""
        if not self.is_text:
            kind = self.column.type
            ticks = _as_numpy(self.column.cast(pa.int32() if kind.bit_width == 32 else pa.int64()))
            unit: Any = getattr(kind, "unit", "D" if kind.bit_width == 32 else "ms")
            return ticks if ranks_suffice else ticks * float(np.timedelta64(1, unit) / np.timedelta64(1, "us"))
        places, ((times, *others), fits) = self._distinct[0], self._dates
        self.sheet.refuse(
            (~fits & ~self._gaps)[places], self.name, "holds dates, but here has {}, which is not like them"
        )
        for other in others:
            if not (ranks_suffice and np.array_equal(times[fits].argsort(), other[fits].argsort())):
                problem = "is {}, and no date in it tells whether the day or the month comes first. Write 2024-01-31"
                raise self.sheet.fault(int(((times != other) & fits)[places].argmax()), self.name, problem)
        return (times if fits.all() else np.where(fits, times, np.nan))[places]

    def _vectors(self) -> np.ndarray:
        places, lists = (None, self.column.combine_chunks()) if self.is_list else self._listed_numbers()
        filled = ~_as_numpy(lists.is_null())
        items, lengths = lists, np.ones(len(lists), np.int64)
        while hasattr(items.type, "value_field"):  # nested lists are flattened
            totals = np.append(0, np.cumsum(_as_numpy(pc.list_value_length(items).fill_null(0))))
            lengths, items = np.diff(totals[np.cumsum(lengths)], prepend=0), pc.list_flatten(items)
        filled &= lengths > 0
        width = int(np.bincount(lengths[filled], minlength=2)[1:].argmax()) + 1
        odd = filled & (lengths != width)
        self.sheet.refuse(odd if places is None else odd[places], self.name, f"has lists of {width}, but here has {{}}")
        if not (pa.types.is_primitive(items.type) or items.type == pa.null()):
            raise DataError(f"{self.sheet.name}: {self.name!r} must hold lists of numbers, not of {items.type}")
        values = _as_numpy(items).reshape(-1, width)
        if not filled.all():
            values, own = np.full((len(lists), width), np.nan), values
            values[filled] = own
        return values if places is None else values[places]

    def _listed_numbers(self) -> tuple[np.ndarray, pa.Array]:
        places, texts = self._distinct[0], self._lower
        for pattern, plain in (("none|null", "nan"), ("true", "1"), ("false", "0"), (r"[\[\],\s]+", " ")):
            texts = pc.replace_substring_regex(texts, pattern, plain)
        texts = pc.utf8_trim_whitespace(texts)
        texts = pc.if_else(self._gaps | _matching(texts, "^$"), None, texts)
        try:
            return places, pc.split_pattern(texts, " ").cast(pa.list_(pa.float64()))
        except pa.ArrowInvalid as error:  # NumPy prints a long array with "..." in it
            raise DataError(f"{self.sheet.name}: {self.name!r} must hold lists of numbers. {error}") from error

    def _refuse_infinite(self, values: np.ndarray) -> None:
        largest = np.finfo(np.float32).max
        if values.dtype.kind == "f" and max(np.fmax.reduce(values, None), -np.fmin.reduce(values, None)) > largest:
            faulty = np.asarray((abs(values) > largest).reshape(len(values), -1).any(1))
            self.sheet.refuse(faulty, self.name, "is {}, which is infinite in float32. Correct it, or leave it empty")


_PLAIN_NUMBER = r"^-?(0|[1-9]\d{0,14})([.,]\d*)?$"


def _number_in(name: str) -> float:
    """Return a name's only number, or its year and its week or quarter as one. Any other name gives NaN."""
    found = re.findall(r"\d+", name)
    if len(found) == 2:
        part, year = sorted(found, key=len)
        return 100 * int(year) + int(part) if len(year) == 4 and len(part) <= 2 else np.nan
    return float(found[0]) if len(found) == 1 else np.nan


def _is_text(kind: pa.DataType) -> bool:
    return "string" in str(kind).partition("<")[0] or "binary" in str(kind).partition("<")[0]


def _matching(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def _as_numpy(values: Any) -> np.ndarray:
    values = values.cast(pa.float64(), safe=False) if values.null_count or values.type == pa.null() else values
    return values.to_numpy(zero_copy_only=False)
