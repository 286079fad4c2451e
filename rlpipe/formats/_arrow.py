"""What the readers of Arrow and Parquet tables share."""

import os
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rlpipe.formats._limits import DEEPEST, ROW_BYTES, Allowance, too_deep
from rlpipe.formats._shared import as_rgb, decode_image, reading

_FILE_MARK = b"ARROW1"
_SMALL = 2**24


def read_tables(paths: Sequence[str], allowance: Allowance) -> tuple[pa.Table, list[int]]:
    """Join Parquet or Arrow files. Also return each one's length."""
    with ThreadPoolExecutor(min(len(paths), pa.cpu_count())) as pool:
        tables = list(pool.map(lambda path: _read_table(path, allowance), paths))
    return pa.concat_tables(tables), [len(table) for table in tables]


def read_table(
    path: Path,
    allowance: Allowance,
    *,
    only: str | None = None,
    without: Sequence[str] = (),
    row_bytes: int = ROW_BYTES,
) -> pa.Table:
    """Read a Parquet file, or an Arrow file or stream. `row_bytes` is the least that the caller makes of a row."""
    with reading(path):
        columns = [name for name in schema_of(path, allowance).names if name not in without and only in (None, name)]
        return _read_table(str(path), allowance, columns, row_bytes).select(columns)


def _read_table(
    path: str, allowance: Allowance, columns: list[str] | None = None, row_bytes: int = ROW_BYTES
) -> pa.Table:
    data = _mapped(path, allowance)
    if path.endswith(".arrow"):
        return _read_arrow(data, path, allowance, row_bytes)
    file, size = open_parquet(pa.BufferReader(data), path, allowance, row_bytes, columns)
    allowance.hold(path, size)
    return file.read(columns, use_threads=columns is not None)  # whole tables are many, and read side by side


def schema_of(path: Path, allowance: Allowance) -> pa.Schema:
    with reading(path):
        data = _mapped(path, allowance)
        return (
            pa.ipc.open_stream(_stream(data)).schema
            if path.suffix == ".arrow"
            else pq.read_schema(pa.BufferReader(data))
        )


def _mapped(path: Path | str, allowance: Allowance) -> pa.Buffer:
    allowance.admit(path)
    with pa.memory_map(os.fsencode(path)) as file:
        return file.read_buffer()


def open_parquet(
    file: Any, source: object, allowance: Allowance, row_bytes: int, columns: Sequence[str] | None = None
) -> tuple[pq.ParquetFile, int]:
    """Declare what its footer says, and return that size too. A run of equal values takes no room in the file."""
    opened = pq.ParquetFile(file, pre_buffer=False)
    footer, paths, size, repeated = opened.metadata, opened.reader.column_paths, 0, []
    if max(map(len, paths), default=0) > 2 * DEEPEST:  # a list takes two levels
        raise too_deep(source)
    indices = [index for index, path in enumerate(paths) if columns is None or path[0] in columns]
    for number in range(footer.num_row_groups):
        group = footer.row_group(number)
        size += row_bytes * max(0, group.num_rows)
        for index in indices:
            column = group.column(index)
            count, unpacked = max(0, column.num_values), column.total_uncompressed_size
            size += max(unpacked, 8 * count)
            if count * unpacked > _SMALL and column.physical_type.endswith("BYTE_ARRAY"):
                repeated.append((number, index))
    allowance.declare(source, size)
    for number, index in repeated:
        allowance.declare(source, more := _repeated_bytes(file, footer, number, index))
        size += more
    return opened, size


def _repeated_bytes(file: Any, footer: pq.FileMetaData, group: int, index: int) -> int:
    """Return what a column of texts or images grows by. The file may store each once, however many rows hold it."""
    column = footer.row_group(group).column(index)
    if column.physical_type != "BYTE_ARRAY":
        return footer.schema.column(index).length * column.num_values
    if not column.has_dictionary_page:
        return 0
    reader = pq.ParquetFile(file, metadata=footer, read_dictionary=[column.path_in_schema], pre_buffer=False).reader
    size = 0
    for batch in reader.iter_batches(2**12, [group], [index], use_threads=False):
        values = batch.column(0)
        while values.type.num_fields:
            values = values.field(0) if pa.types.is_struct(values.type) else values.flatten()
        if pa.types.is_dictionary(values.type):
            size += pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0
    return max(0, size - column.total_uncompressed_size)


def _stream(data: pa.Buffer) -> pa.Buffer:
    """An Arrow file is a stream between marks. Its index is passed over: it could point at what was not measured."""
    if data[:6].to_pybytes() != _FILE_MARK:
        return data
    if data[-6:].to_pybytes() != _FILE_MARK:
        raise ValueError("its end is missing")
    return data[8:]


def _read_arrow(data: pa.Buffer, source: object, allowance: Allowance, row_bytes: int) -> pa.Table:
    messages = pa.ipc.MessageReader.open_stream(data := _stream(data))
    allowance.spend(source, sum(_batch_bytes(each, row_bytes) for each in messages if each.type != "schema"))
    table = pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
    table.validate(full=True)  # Arrow trusts the file's offsets, and would read past its end
    return table


def _batch_bytes(message: pa.ipc.Message, row_bytes: int) -> int:
    """Return what a batch takes beside the mapped file. pyarrow shows its header only as the flatbuffer that it is."""
    header = message.metadata.to_pybytes()

    def number(code: str, place: int) -> int:
        return struct.unpack_from(code, header, place)[0]

    def field(table: int, index: int) -> int:
        """Return where a table keeps a field, or 0 if it is absent."""
        slots = table - number("<i", table)
        offset = number("<H", slots + 4 + 2 * index) if 4 + 2 * index < number("<H", slots) else 0
        return offset and table + offset

    def follow(place: int) -> int:
        return place + number("<I", place)

    def pairs(place: int) -> Iterator[tuple[int, int]]:
        start = follow(place) + 4
        return struct.iter_unpack("<QQ", header[start : start + 16 * number("<I", start - 4)] if place else b"")

    batch = follow(field(follow(0), 2))
    if message.type == "dictionary":
        batch = follow(field(batch, 1))
    lengths = [length for length, _ in pairs(field(batch, 1))]
    size = row_bytes * sum(lengths[:1]) + 8 * sum(lengths)
    if field(batch, 3):  # compressed: each buffer starts with its true size
        starts = (start for start, length in pairs(field(batch, 2)) if length)
        size += sum(max(0, *struct.unpack_from("<q", message.body, start)) for start in starts)
    return size


def leaves(table: pa.Table) -> dict[str, tuple[pa.Array, list[int] | None]]:
    """Return the columns inside any structs by their paths, each with the shape that its field notes, if any."""
    found = {}
    waiting = [(field.name, field, table[field.name].combine_chunks()) for field in table.schema]
    for name, field, column in waiting:
        if name.count("/") >= DEEPEST:
            raise RecursionError
        if pa.types.is_struct(field.type):
            waiting += [(f"{name}/{inner.name}", inner, column.field(inner.name)) for inner in field.type]
        else:
            noted = (field.metadata or {}).get(b"shape")
            found[name] = column, None if noted is None else [int(size) for size in noted.split(b",") if size]
    return found


def frames(path: str, name: str, shape: Sequence[int], rows: range) -> Iterator[np.ndarray]:
    """Yield the frames of a column that holds them encoded, or as flat pixels."""
    with reading(path):
        column = leaves(_read_table(path, Allowance(Path(path))))[name][0]
        for row in rows:
            source = f"{path}, {name!r}, frame {row}"
            if pa.types.is_binary(column.type):
                yield decode_image(column[row].as_py(), source)
            else:
                yield as_rgb(numbers(column[row : row + 1]).reshape(shape), source)


def numbers(values: pa.Array) -> np.ndarray:
    """Return nested lists as one array. Ragged lists give an array of objects, which no row accepts."""
    shape, values = [len(values)], getattr(values, "storage", values)
    while hasattr(values, "value_lengths"):
        if pa.types.is_fixed_size_list(values.type) and not values.null_count:
            shape, values = [*shape, values.type.list_size], values.flatten()
            continue
        if len(lengths := values.value_lengths().unique().to_pylist()) != 1 or lengths[0] is None:
            return np.full(shape[0], None)
        shape, values = [*shape, lengths[0]], values.flatten()
    return values.to_numpy(zero_copy_only=False).reshape(shape)
