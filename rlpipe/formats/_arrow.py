"""What the readers of Arrow and Parquet tables share."""

import os
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rlpipe.formats._limits import DEEPEST, ROW_BYTES, Allowance
from rlpipe.formats._parquet import open_parquet
from rlpipe.formats._shared import as_rgb, decode_image, reading

_FILE_MARK = b"ARROW1"
_WORTH_THREADS = 2**16  # bytes; a smaller file's time goes to Python, where threads only take turns


def read_tables(paths: Sequence[str], allowance: Allowance) -> tuple[pa.Table, list[int]]:
    """Join Parquet or Arrow files. Also return each one's length."""
    small = Path(paths[0]).stat().st_size < _WORTH_THREADS
    with ThreadPoolExecutor(1 if small else min(len(paths), pa.cpu_count())) as pool:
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
