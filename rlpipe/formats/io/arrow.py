"""Read Arrow and Parquet tables, and turn their columns into arrays and frames."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rlpipe.formats.io.errors import reading
from rlpipe.formats.io.frames import as_rgb, decode_image
from rlpipe.formats.io.limits import DEEPEST, ROW_BYTES, require_memory
from rlpipe.formats.io.paths import require_inside

_WORTH_THREADS = 2**16  # bytes; a smaller file's time goes to Python, where threads only take turns


def read_tables(paths: Sequence[str]) -> tuple[pa.Table, list[int]]:
    """Join Parquet or Arrow files. Also return each one's length."""
    files = list(map(_mapped, paths))
    if files[0].size < _WORTH_THREADS:
        tables = list(map(_read, paths, files))
    else:
        with ThreadPoolExecutor(min(len(paths), pa.cpu_count())) as pool:
            tables = list(pool.map(_read, paths, files))
    return pa.concat_tables(tables), [len(table) for table in tables]


def read_table(path: Path, *, only: str | None = None, without: Sequence[str] = ()) -> pa.Table:
    """Read a Parquet file, or an Arrow file or stream."""
    with reading(path):
        columns = [name for name in schema_of(path).names if name not in without and only in (None, name)]
        return _read(str(path), _mapped(path), columns).select(columns)


def schema_of(path: Path) -> pa.Schema:
    with reading(path):
        data = _mapped(path)
        return _open_arrow(data).schema if path.suffix == ".arrow" else pq.read_schema(pa.BufferReader(data))


def unpacked_bytes(footer: pq.FileMetaData) -> int:
    """Return a Parquet file's size by its row groups, since pyarrow crashes on a damaged column's metadata."""
    return sum(max(0, footer.row_group(number).total_byte_size) for number in range(footer.num_row_groups))


def _mapped(path: Path | str) -> pa.Buffer:
    require_inside(path)
    with pa.memory_map(os.fsencode(path)) as file:
        return file.read_buffer()


def _open_arrow(data: pa.Buffer) -> pa.RecordBatchReader:
    """Open an Arrow stream, or the stream between the marks of an Arrow file, which is faster than its index."""
    if data[:6].to_pybytes() == b"ARROW1":
        if data[-6:].to_pybytes() != b"ARROW1":
            raise ValueError("its end is missing")
        data = data[8:]
    return pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False))


def _read(path: str, data: pa.Buffer, columns: list[str] | None = None) -> pa.Table:
    if path.endswith(".arrow"):
        table = _open_arrow(data).read_all()
        require_memory(path, ROW_BYTES * len(table))
        table.validate(full=True)  # Arrow trusts the file's offsets, and would crash past its end
        return table
    file = pq.ParquetFile(pa.BufferReader(data), pre_buffer=False)
    footer = file.metadata
    is_whole = columns is None or len(columns) == len(file.schema_arrow)
    require_memory(path, ROW_BYTES * max(0, footer.num_rows) + (unpacked_bytes(footer) if is_whole else 0))
    return file.read(columns, use_threads=columns is not None)  # whole tables are many, and read side by side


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
        column = leaves(_read(path, _mapped(path)))[name][0]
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


def arrays_of(table: pa.Table) -> dict[str, Any]:
    """Return each column of text as a list, and every other one as `numbers` does. A struct gives `name.field`."""
    arrays: dict[str, Any] = {}
    waiting = [(name, column, 0) for name, column in zip(table.column_names, table.columns, strict=True)][::-1]
    while waiting:
        name, column, depth = waiting.pop()
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if not pa.types.is_struct(column.type):
            arrays[name] = _texts_or_numbers(column)
        elif depth >= DEEPEST or column.type.get_field_index("bytes") >= 0:  # encoded images are not worth copying
            arrays[name] = np.full(len(column), None)
        else:
            fields = zip(column.type, column.flatten(), strict=True)
            waiting += [(f"{name}.{field.name}", values, depth + 1) for field, values in fields][::-1]
    return arrays


def _texts_or_numbers(column: pa.ChunkedArray) -> Any:
    if column.type in (pa.binary(), pa.large_binary()):  # TensorFlow's data sets store text as bytes
        with suppress(pa.ArrowInvalid):
            column = column.cast(pa.large_string())
    if column.type in (pa.string(), pa.large_string(), pa.string_view()):
        return column.to_pylist()
    values = numbers(column.chunk(0) if column.num_chunks == 1 else column.combine_chunks())
    is_text = values.shape[1:] == (1,) and values.size and isinstance(values[0, 0], str)
    return values[:, 0].tolist() if is_text else values


def first_value(path: Path, name: str) -> Any:
    """Return a column's value in the first row, and read little else."""
    data = _mapped(path)
    if path.suffix == ".arrow":
        return _read(str(path), data)[name][0].as_py()
    return next(pq.ParquetFile(pa.BufferReader(data), pre_buffer=False).iter_batches(1, columns=[name]))[0][0].as_py()
