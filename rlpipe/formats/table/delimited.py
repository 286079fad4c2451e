"""Read CSV and TSV, also as spreadsheets save them. The first lines tell the layout, and pyarrow parses the rest."""

import csv
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from rlpipe.coding import spelling
from rlpipe.errors import DataError
from rlpipe.formats.io.limits import require_memory
from rlpipe.formats.roles import ColumnRoles
from rlpipe.formats.table.numbers import decimal_mark
from rlpipe.formats.table.sheet import Sheet, choose, repeated, unused_in

_DELIMITERS = ",;\t|"
_START = 2**18
_FIRST_ROWS = 200
_SAVE_AS_UTF8 = "is not UTF-8 text. Save it again as CSV (UTF-8)"


class _Layout(NamedTuple):
    delimiter: str
    header: list[str]
    lines: int
    """The number of lines up to the header's end."""
    rows: list[list[str]]
    """The first rows below the header."""


def read_delimited(
    source: str, data: pa.Buffer, constants: Mapping[str, pa.Scalar], roles: ColumnRoles | None
) -> Sheet:
    """`constants` are more columns, which have one value in the whole file."""
    start = data[:_START].to_pybytes()
    if b"\0" in start:
        raise DataError(f"{source} {_SAVE_AS_UTF8}")
    lines = (start if data.size <= _START else start.rpartition(b"\n")[0] or start).splitlines(keepends=True)
    layout = _layout([line.decode("utf-8-sig", "replace") for line in lines[:_FIRST_ROWS]], roles)
    header = layout.header + [name for name in constants if name not in layout.header]
    try:
        roles, places = choose(source, header, roles)
    except DataError as error:
        if "\ufffd" in "".join(header):
            raise DataError(f"{source} {_SAVE_AS_UTF8}") from error
        raise
    own = {name: place for name, place in places.items() if place < len(layout.header)}
    samples = {place: [row[place] for row in layout.rows if place < len(row)] for place in own.values()}
    decimal = "." if layout.delimiter == "," else decimal_mark([cell for each in samples.values() for cell in each])

    require_memory(source, 2 * data.size)
    body = _without_footer(source, data[sum(map(len, lines[: layout.lines])) :], layout)
    text = {place: _text_type(cells) for place, cells in samples.items()}
    table, numbers = _parsed(source, body, layout, decimal, text)
    if len(table) and all(column.null_count for column in table.columns) and _empty_rows(table).any():
        whole, _ = _parsed(source, body, layout, decimal, dict.fromkeys(range(len(layout.header)), pa.binary()))
        kept = ~_empty_rows(whole)
        table, numbers = table.filter(kept), np.asarray(numbers)[kept]
    columns = {
        name: table[str(place)] if name in own else repeated(constants[header[place]], len(table))
        for name, place in places.items()
    }
    return Sheet(
        name=source,
        roles=roles,
        columns=columns,
        unused=unused_in(header, places),
        place=lambda row: f"{source}, row {row} (line {numbers[row] + layout.lines + 1})",
        untyped=True,
        decimal=decimal,
    )


def _layout(lines: Sequence[str], roles: ColumnRoles | None) -> _Layout:
    """Take as the header the first row with the most of the named columns, or else with the most words."""
    wanted = {spelling(name) for names in (roles.named() if roles else {}).values() for name in names}
    best, layout = (-1, -1), _Layout(",", [], 0, [])
    for delimiter in _DELIMITERS:
        if delimiter != "," and not any(delimiter in line for line in lines):
            continue
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = [(row, reader.line_num) for row in reader]
        for number, (row, end) in enumerate(rows[:50]):
            score = len(wanted.intersection(map(spelling, row))), sum(any(map(str.isalpha, cell)) for cell in row)
            if score > best:
                below = [each for each, _ in rows[number + 1 :] if any(each)]
                best, layout = score, _Layout(delimiter, [cell.strip() for cell in row], end, below)
            if wanted and score[0] == len(wanted):
                break
    # Some programs end each row but the header with a delimiter, and others only the header.
    header = layout.header
    if layout.rows:
        width = Counter(map(len, layout.rows)).most_common(1)[0][0]
        if not any(any(row[min(width, len(header)) :]) for row in (header, *layout.rows)):
            header = (header + [""] * width)[:width]
    return layout._replace(header=header)


def _text_type(cells: Sequence[str]) -> pa.DataType | None:
    """Have pyarrow leave a column as text where its numbers may be ids, with leading zeros or very many digits."""
    is_id = re.search(r"(?m)^(0\d+|0[xX]\w+|\d{19,})$", "\n".join(cells))
    return pa.string() if is_id else None


def _without_footer(source: str, body: pa.Buffer, layout: _Layout) -> pa.Buffer:
    """Cut off any empty rows at the end, and refuse a row of totals."""
    lines = body[max(0, body.size - _START) :].to_pybytes().splitlines(keepends=True)
    while lines and not lines[-1].strip(b' \t\r\n"\x1a' + layout.delimiter.encode()):
        body = body[: body.size - len(lines.pop())]
    totals = [re.match(rb'(?i)[\s",;|]*(grand )?(totals?|sum):?"?\s*[,;\t|]', line) for line in lines[-50:]]
    if totals and totals[-1] and not any(totals[:-1]):
        last = lines[-1].decode("utf-8", "replace").strip()
        raise DataError(f"{source}: its last line holds totals, and no decision: {last!r:.100}. Remove that line")
    return body


def _parsed(
    source: str, body: pa.Buffer, layout: _Layout, decimal: str | None, types: Mapping[int, pa.DataType | None]
) -> tuple[pa.Table, Sequence[int] | np.ndarray]:
    """Return the columns that `types` lists, and each row's number below the header. pyarrow infers a type of None."""
    if not body.size:
        return pa.table({str(place): pa.nulls(0) for place in types}), []
    names = list(map(str, range(len(layout.header))))
    conversion = arrow_csv.ConvertOptions(
        include_columns=list(map(str, types)),
        column_types={str(place): kind for place, kind in types.items() if kind},
        decimal_point=decimal or "\1",  # while the mark is unknown, 1.234 stays text
        null_values=[""],
        strings_can_be_null=True,
        auto_dict_encode=True,
        auto_dict_max_cardinality=1000,
    )
    parsing = arrow_csv.ParseOptions(delimiter=layout.delimiter, ignore_empty_lines=False)
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(body), arrow_csv.ReadOptions(column_names=names), parsing, conversion
        )
        return table, range(len(table))
    except pa.ArrowInvalid:
        pass

    # In one thread, pyarrow can read line breaks inside cells, and knows the number of a faulty row.
    blank: list[int] = []
    faulty: list[arrow_csv.InvalidRow] = []

    def handle(row: arrow_csv.InvalidRow) -> str:
        if row.text.strip(f' \t"{layout.delimiter}'):
            faulty.append(row)
            return "error"
        blank.append(row.number - 1)
        return "skip"

    parsing.newlines_in_values, parsing.invalid_row_handler = True, handle
    one_thread = arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=2**26)
    try:
        table = arrow_csv.read_csv(pa.BufferReader(body), one_thread, parsing, conversion)
    except pa.ArrowInvalid as error:
        if not faulty:
            raise DataError(f"{source} {_SAVE_AS_UTF8}" if "UTF8" in str(error) else f"{source}: {error}") from error
        row = faulty[0]
        raise DataError(
            f"{source}, line {row.number + layout.lines}: it has {row.actual_columns} cells, but the header has "
            f"{row.expected_columns}: {row.text!r:.100}. A cell that holds {layout.delimiter!r} must be in quotes"
        ) from error
    return table, np.delete(np.arange(len(table) + len(blank)), blank)


def _empty_rows(table: pa.Table) -> np.ndarray:
    return reduce(pc.and_, (column.is_null() for column in table.columns)).to_numpy()
