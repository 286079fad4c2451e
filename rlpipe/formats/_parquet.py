"""Open a Parquet file once its size is known. A run of equal values, or a repeated text, takes no room in it."""

import io
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, repeat
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rlpipe.formats._limits import DEEPEST, Allowance, too_deep

_SMALL = 2**24
# Numbers in Parquet's Thrift definition: of fields, of types and of encodings.
_ROW_GROUPS, _COLUMNS, _ROWS, _DETAILS = 4, 1, 3, 3
_TYPE, _ENCODINGS, _VALUES, _UNPACKED = 1, 2, 5, 6
_BYTES, _FIXED_BYTES = 6, 7
_DICTIONARIES = {2, 8}


def open_parquet(
    file: Any, source: object, allowance: Allowance, row_bytes: int, columns: Sequence[str] | None = None
) -> tuple[pq.ParquetFile, int]:
    """Declare the size of the `columns`, or of all, and return it too."""
    opened = pq.ParquetFile(file, pre_buffer=False)
    footer, paths, size, repeated = opened.metadata, opened.reader.column_paths, 0, []
    if max(map(len, paths), default=0) > 2 * DEEPEST:  # a list takes two levels
        raise too_deep(source)
    indices = [index for index, path in enumerate(paths) if columns is None or path[0] in columns]
    # pyarrow's own view of a damaged column's details ends the process.
    file.seek(-8 - footer.serialized_size, io.SEEK_END)
    for number, group in enumerate(_struct(iter(file.read(footer.serialized_size)))[_ROW_GROUPS]):
        size += row_bytes * max(0, group[_ROWS])
        for index in indices:
            column = group[_COLUMNS][index][_DETAILS]
            count, unpacked = max(0, column[_VALUES]), column[_UNPACKED]
            width = footer.schema.column(index).length if column[_TYPE] == _FIXED_BYTES else 0
            size += max(unpacked, count * max(8, width))
            if column[_TYPE] == _BYTES and count * unpacked > _SMALL and _DICTIONARIES.intersection(column[_ENCODINGS]):
                repeated.append((number, index, unpacked))
    allowance.declare(source, size)
    for number, index, unpacked in repeated:
        allowance.declare(source, more := max(0, _written_out(file, footer, number, index) - unpacked))
        size += more
    return opened, size


def _written_out(file: Any, footer: pq.FileMetaData, group: int, index: int) -> int:
    """Return the size of a column of texts or images, without writing out those that it repeats."""
    path, size = footer.schema.column(index).path, 0
    reader = pq.ParquetFile(file, metadata=footer, read_dictionary=[path], pre_buffer=False).reader
    for batch in reader.iter_batches(2**12, [group], [index], use_threads=False):
        values = batch.column(0)
        while values.type.num_fields:
            values = values.field(0) if pa.types.is_struct(values.type) else values.flatten()
        if pa.types.is_dictionary(values.type):
            size += pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0
    return size


def _struct(data: Iterator[int]) -> dict[int, Any]:
    """Return the fields of a struct in Thrift's compact protocol, by their numbers."""
    fields: dict[int, Any] = {}
    number = 0
    for head in data:
        if not head:
            return fields
        number = number + (head >> 4) if head > 15 else _integer(data)
        if (kind := head & 15) > 2:  # 1 and 2 are true and false
            fields[number] = _READERS[kind](data)
    raise ValueError("its footer is cut short")


def _unsigned(data: Iterator[int]) -> int:
    return byte if (byte := next(data)) < 128 else byte - 128 + (_unsigned(data) << 7)


def _integer(data: Iterator[int]) -> int:
    if (value := next(data)) > 127:
        value += (_unsigned(data) << 7) - 128
    return value >> 1 ^ -(value & 1)


def _list(data: Iterator[int]) -> list[Any]:
    count, kind = divmod(next(data), 16)
    return list(map(_READERS[kind], repeat(data, _unsigned(data) if count == 15 else count)))


def _skip(data: Iterator[int], count: int | None = None) -> None:
    """Pass over a text, or so many bytes."""
    count = _unsigned(data) if count is None else count
    next(islice(data, count, count), None)


_READERS: dict[int, Callable[[Iterator[int]], Any]] = {
    **dict.fromkeys((1, 2, 3), next),
    **dict.fromkeys((4, 5, 6), _integer),
    7: lambda data: _skip(data, 8),
    8: _skip,
    9: _list,
    12: _struct,
}
