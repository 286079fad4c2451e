"""Let a policy that was trained on a table take that table's rows, and answer with its labels."""

import logging
from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta
from typing import Any

import numpy as np

from rlpipe import schema
from rlpipe.coding import FLAGS, GAPS, Coding, Column, Labelled, flag_of, items_in, label_of, spelling
from rlpipe.errors import DataError

log = logging.getLogger(__name__)


def is_table(value: Any) -> bool:
    """Tell whether a value has named columns: a dict, a list of dicts, a data frame or its row, an Arrow table."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping)
    return hasattr(value, "items") or hasattr(value, "__arrow_c_stream__") and hasattr(value, "columns")  # noqa: RUF021


def columns_of(table: Any) -> dict[str, Any]:
    if isinstance(table, list | tuple):
        rows = [_Cells(row).exact for row in table]
        return {name: [row[name] for row in rows] for name in rows[0] if all(name in row for row in rows)}
    if hasattr(table, "to_pydict"):
        return table.to_pydict()
    return dict(table.items()) if hasattr(table, "items") else {name: table[name].to_list() for name in table.columns}


class RowCoder:
    """Encodes one row, or columns of many. It warns once of each kind of thing that the logs did not have."""

    def __init__(self, coding: Coding) -> None:
        self.coding = coding
        self.said: set[str] = set()

    def inputs(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the coded observation, with any mask. A dict that has those in place of the columns is kept."""
        coding, cells = self.coding, _Cells(given)
        lacking = [column.name for column in coding.observation if column.name not in cells]
        if lacking and schema.OBSERVATION in given:
            return dict(given)
        if lacking:
            raise DataError(
                f"the row lacks {', '.join(map(repr, lacking))}. Give None for a value that is missing. "
                f"It has {list(given)!r:.300}"
            )
        depths = {column.name: _depth(cells[column.name], column) for column in coding.observation}
        single = not any(depths.values())
        columns = {name: [cells[name]] if single else cells[name] for name in depths}
        counts = {name: len(values) if single or depths[name] else None for name, values in columns.items()}
        if len(set(counts.values())) > 1:
            raise DataError(f"give one row, or columns of one length. These have the lengths {counts}")
        observations = np.zeros((next(iter(counts.values()), 1) or 0, len(coding.names)), np.float32)
        coding.encode([self._prepared(column, columns[column.name]) for column in coding.observation], observations)
        inputs = {schema.OBSERVATION: observations}
        if (mask := self._mask(cells, single)) is not None:
            inputs[schema.ACTION_MASK[-1]] = mask
        return {name: values[0] for name, values in inputs.items()} if single else inputs

    def decoded(self, actions: np.ndarray, *, single: bool) -> Any:
        """Return a batch of the policy's actions as the logs have them, or else its only one."""
        if (labels := self.coding.labels) is None:
            alone = len(self.coding.action) == 1 and self.coding.action == self.coding.action_names
            actions = actions[..., 0] if alone else actions
            return (float(actions[0]) if alone else actions[0]) if single else actions
        if single and len(self.coding.action) == 1:
            return labels[int(actions[0])]
        alike = len({type(part) for label in labels for part in (label if isinstance(label, tuple) else [label])}) == 1
        return np.array(labels, None if alike else object)[actions[0] if single else actions]

    def warn(self, topic: str, message: str) -> None:
        if topic not in self.said:
            self.said.add(topic)
            log.warning("%s", message)

    def _prepared(self, column: Column, cells: Any) -> np.ndarray:
        if column.kind == "category":
            places: dict[Any, int] = {}
            values: Any = Labelled(
                np.array([places.setdefault(label_of(each), len(places)) for each in cells], int), [*places]
            )
        else:
            values = _numbers(column, cells)
            if np.delete(np.isnan(values).any(0), column.indicators).any() and values.shape[1] == len(column.fill):
                self.warn(
                    column.name, f"{column.name!r} is missing, which it never was in the logs. Its mean stands in"
                )
        prepared, unseen = column.prepared(values)
        if unseen:
            what = "is missing, which it never was" if unseen[0] is None else f"is {unseen[0]!r}, which it never was"
            self.warn(column.name, f"{column.name!r} {what} in the logs. The policy takes it for none of its labels")
        return prepared

    def _mask(self, cells: "_Cells", single: bool) -> np.ndarray | None:
        own = self.coding.action_mask
        if self.coding.labels is None:
            return None
        if len(own) > 1 and any(name in cells for name in own):
            if lacking := [name for name in own if name not in cells]:
                raise DataError(f"the row has a part of the action mask, but lacks {', '.join(map(repr, lacking))}")
            rows = [[cells[name] for name in own]] if single else zip(*(cells[name] for name in own), strict=True)
            return np.array([self._allowed(row, labels=False) for row in rows])
        if (name := next((name for name in (*own[:1], schema.ACTION_MASK[-1]) if name in cells), None)) is None:
            return None
        rows = [cells[name]] if single else cells[name]
        return np.array([self._allowed(row, labels=self.coding.mask_lists_labels) for row in rows])

    def _allowed(self, cell: Any, *, labels: bool) -> np.ndarray:
        """Read a flag for each action, or a list of the allowed labels."""
        known = self.coding.labels or ()
        listed = items_in(cell) if isinstance(cell, str) else cell if hasattr(cell, "__iter__") else [cell]
        items = [label_of(each) for each in (listed.tolist() if hasattr(listed, "tolist") else listed)]
        flags = list(map(flag_of, items))
        are_booleans = all(isinstance(item, bool) for item in items) and not isinstance(known[0], bool)
        if len(flags) == len(known) and None not in flags and (are_booleans or not labels):
            return np.array(flags)
        if (None not in flags and not labels) or not (found := self.coding.indices(items) >= 0).any():
            raise DataError(
                f"the action mask must list the allowed labels, or have a flag for each of {known!r:.200}, "
                f"but is {cell!r:.200}"
            )
        return np.isin(np.arange(len(known)), self.coding.indices(items)[found])


class _Cells:
    """A dict's values by any spelling of their names. Nested names are joined with dots."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.exact: dict[str, Any] = {}
        waiting = [(str(name), value) for name, value in given.items()]
        for name, value in waiting:
            if isinstance(value, Mapping):
                waiting += [(f"{name}.{inner}", value[inner]) for inner in value]
            else:
                self.exact[name] = value
        self.spelled = {spelling(name): value for name, value in self.exact.items()}

    def __contains__(self, name: str) -> bool:
        return spelling(name) in self.spelled

    def __getitem__(self, name: str) -> Any:
        return self.exact[name] if name in self.exact else self.spelled[spelling(name)]


def _is_list(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) > 0


def _depth(value: Any, column: Column) -> bool:
    """Tell whether a value holds many rows."""
    if column.kind != "vector" or not _is_list(value):
        return _is_list(value)
    if getattr(value, "ndim", 1) > 1:
        return int(np.prod(value.shape[1:])) == len(column.fill)
    inner = next((each for each in value if _is_list(each) or isinstance(each, str)), None)
    return isinstance(inner, str) or (inner is not None and np.size(inner) == len(column.fill))


def _numbers(column: Column, cells: Any) -> np.ndarray:
    if getattr(getattr(cells, "dtype", None), "kind", "O") in "biuf" and column.kind != "date":
        values = np.asarray(cells, np.float64).reshape(len(cells), -1)
    else:
        rows = [_row(column, cell) for cell in cells]
        if odd := [row for row in rows if len(row) != len(column.fill)]:
            raise DataError(f"{column.name!r} must have {len(column.fill)} values, as in the logs, not {len(odd[0])}")
        values = np.array(rows, np.float64).reshape(len(rows), len(column.fill))
    if (abs(values) > np.finfo(np.float32).max).any():
        raise DataError(f"{column.name!r} is infinite. Give None for a value that is missing")
    return values


def _row(column: Column, cell: Any) -> list[float]:
    if column.kind == "vector" and isinstance(cell, str) and cell.strip().startswith("["):
        cell = items_in(cell)
    if _is_list(cell):
        return [_number(column, each) for each in np.asarray(cell, object).ravel()]
    return [np.nan] * len(column.fill) if np.isnan(number := _number(column, cell)) else [number]


def _number(column: Column, cell: Any) -> float:
    if cell is None or (text := str(cell).strip().lower()) in GAPS:
        return np.nan
    try:
        if column.kind == "date":
            moment = cell if isinstance(cell, datetime) else datetime.fromisoformat(_iso(cell))
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86_400
        if isinstance(cell, timedelta | np.timedelta64):
            return float(np.timedelta64(cell) / np.timedelta64(1, "s"))
        if ":" in text:  # a time of day
            return datetime.fromisoformat(f"1970-01-01T{text:0>5}Z").timestamp()
        if text.endswith("%"):
            return float(text[:-1]) / 100
        return FLAGS[text] if text in FLAGS else float(cell)
    except (TypeError, ValueError, OverflowError):
        wanted = "a date, such as '2024-01-31'" if column.kind == "date" else "a number"
        raise DataError(f"{column.name!r} must be {wanted}, but is {cell!r:.80}") from None


def _iso(cell: Any) -> str:
    if not isinstance(cell, str | date | np.datetime64):
        raise TypeError
    return str(cell).strip()
