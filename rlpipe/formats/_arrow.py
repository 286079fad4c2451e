"""What the readers of Arrow and Parquet tables share."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rlpipe.formats._shared import as_rgb, decode_image, reading

DAMAGE = (pa.ArrowException, KeyError, IndexError, TypeError, ValueError, AttributeError)


def read_tables(paths: Sequence[str]) -> tuple[pa.Table, list[int]]:
    """Join Parquet files, or Arrow files that are not streams. Also return each one's length."""
    with ThreadPoolExecutor(min(len(paths), pa.cpu_count())) as pool:
        tables = list(pool.map(_read_table, paths))
    return pa.concat_tables(tables), [len(table) for table in tables]


def _read_table(path: str) -> pa.Table:
    if path.endswith(".parquet"):
        return pq.ParquetFile(pa.memory_map(path), pre_buffer=False).read(use_threads=False)
    return pa.ipc.open_file(pa.memory_map(path), options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


def leaves(table: pa.Table) -> dict[str, tuple[pa.Array, list[int] | None]]:
    """Return the columns inside any structs by their paths, each with the shape that its field notes, if any."""
    found = {}
    waiting = [(field.name, field, table[field.name].combine_chunks()) for field in table.schema]
    for name, field, column in waiting:
        if pa.types.is_struct(field.type):
            waiting += [(f"{name}/{inner.name}", inner, column.field(inner.name)) for inner in field.type]
        else:
            noted = (field.metadata or {}).get(b"shape")
            found[name] = column, None if noted is None else [int(size) for size in noted.split(b",") if size]
    return found


def frames(path: str, name: str, shape: Sequence[int], rows: range) -> Iterator[np.ndarray]:
    """Yield the frames of a column that holds them encoded, or as flat pixels."""
    with reading(path, *DAMAGE):
        column = leaves(_read_table(path))[name][0]
        for row in rows:
            if pa.types.is_binary(column.type):
                yield decode_image(column[row].as_py(), f"{path}, {name!r}, frame {row}")
            else:
                yield as_rgb(numbers(column[row : row + 1]).reshape(shape))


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
