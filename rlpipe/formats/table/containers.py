"""Read the columns that have a role from Parquet, JSON lines, Arrow and data frames."""

import gzip
import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from rlpipe.errors import DataError
from rlpipe.formats.io.errors import reading
from rlpipe.formats.io.limits import DEEPEST, ROW_BYTES, require_deflated, require_memory
from rlpipe.formats.io.paths import confined_to, require_inside
from rlpipe.formats.reader import ReadOptions
from rlpipe.formats.roles import ColumnRoles
from rlpipe.formats.table.delimited import read_delimited
from rlpipe.formats.table.files import File, kind_of, table_files
from rlpipe.formats.table.sheet import Sheet, choose, joined, repeated, unused_in

_BLOCK = 2**24


def read_sheet(name: str, parts: Sequence[Any], roles: ColumnRoles | None, options: ReadOptions) -> Sheet:
    """Read one table: a data frame, or files, folders and zips that hold its parts."""
    if not isinstance(parts[0], Path):
        return _read_frame(name, parts[0], roles)
    sheets = []
    for path in parts:
        with confined_to(path, path):
            sheets += _read_files(path, roles)
    if not sheets:
        raise DataError(f"{name} is empty")
    return joined(name, sheets)


def _read_files(path: Path, roles: ColumnRoles | None) -> list[Sheet]:
    sheets = []
    for file in table_files(path):
        with reading(file):
            kind, data = kind_of(file), _content(file)
            if not data.size:
                continue
            source = str(path if roles is None else file)  # with no roles, the error shows a command for the whole
            if data[:4].to_pybytes() == b"PAR1" or kind != "text":
                sheets.append(_read_typed(source, kind, data, _partition(path, file), roles))
            else:
                sheets.append(read_delimited(source, data, _partition(path, file), roles))
    return sheets


def _read_frame(source: str, frame: Any, roles: ColumnRoles | None) -> Sheet:
    """Read a pandas or Polars data frame, anything with Arrow's stream interface, or a dict of columns."""
    with reading(source):
        if isinstance(frame, Mapping):
            pairs = list(frame.items())
        elif hasattr(frame, "iloc"):
            levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
            pairs = [*frame.items(), *((name, frame.index.get_level_values(name)) for name in levels)]
        else:
            frame = frame.collect() if hasattr(frame, "collect") else frame
            table = frame.to_arrow() if hasattr(frame, "to_arrow") else pa.table(frame)
            return _sheet(source, table.schema, table.select, {}, roles)
        # A column with no role need not be one that Arrow can hold.
        names = [str(name) for name, _ in pairs]
        nested = {place: _array(cells) for place, (_, cells) in enumerate(pairs) if _holds_dicts(cells)}
        fields = [(name, nested[place].type if place in nested else pa.null()) for place, name in enumerate(names)]

        def select(places: list[int]) -> pa.Table:
            if (
                len(lengths := {names[place]: len(pairs[place][1]) for place in places})
                and len({*lengths.values()}) > 1
            ):
                raise DataError(f"{source}: its columns differ in length: {lengths}")
            return pa.table([_array(pairs[place][1]) for place in places], [names[place] for place in places])

        return _sheet(source, pa.schema(fields), select, {}, roles)


def _holds_dicts(cells: Any) -> bool:
    return hasattr(cells, "__iter__") and isinstance(next(iter(cells), None), dict)


def _array(cells: Any) -> pa.Array:
    if getattr(cells, "ndim", 1) > 1:
        rows = np.asarray(cells).reshape(len(cells), -1)
        return pa.FixedSizeListArray.from_arrays(pa.array(rows.ravel()), rows.shape[1])
    try:
        return pa.array(np.asarray(cells) if hasattr(cells, "detach") else cells, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # values of several types
        return pa.array([None if cell is None else str(cell) for cell in cells], pa.string())


def _read_typed(
    source: str, kind: str, data: pa.Buffer, constants: Mapping[str, pa.Scalar], roles: ColumnRoles | None
) -> Sheet:
    if kind == "parquet" or data[:4].to_pybytes() == b"PAR1":
        import pyarrow.parquet as pq

        from rlpipe.formats.io.arrow import unpacked_bytes

        file = pq.ParquetFile(pa.BufferReader(data))
        schema = file.schema_arrow

        def select(places: list[int]) -> pa.Table:
            size = max(unpacked_bytes(file.metadata) * len(places) // len(schema), 0)
            require_memory(source, size + ROW_BYTES * len(places) * max(0, file.metadata.num_rows))
            return file.read(names := [schema.names[place] for place in places]).select(names)

        return _sheet(source, schema, select, constants, roles)
    if kind == "json":
        from pyarrow import json

        require_memory(source, 2 * data.size)
        try:
            table = json.read_json(pa.BufferReader(data), json.ReadOptions(block_size=_BLOCK))
        except pa.ArrowInvalid as error:
            raise DataError(
                f"{source} must have one JSON object in each line, with one type per key: {error}"
            ) from error
    else:
        is_file = data[:6].to_pybytes() == b"ARROW1"
        table = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(data).read_all()
        require_memory(source, ROW_BYTES * len(table))
        table.validate(full=True)  # Arrow trusts the file's offsets, and would crash past its end
    return _sheet(source, table.schema, table.select, constants, roles, first_line=1 if kind == "json" else None)


def _sheet(
    source: str,
    schema: pa.Schema,
    select: Callable[[list[int]], pa.Table],
    constants: Mapping[str, pa.Scalar],
    roles: ColumnRoles | None,
    first_line: int | None = None,
) -> Sheet:
    """`select` reads the columns at some places of the schema. A nested column counts as its leaves."""
    leaves = [(place, leaf) for place, field in enumerate(schema) for leaf in _leaves(field, 0)]
    header = [leaf for _, leaf in leaves] + [name for name in constants if name not in schema.names]
    roles, places = choose(source, header, roles)
    table = select(sorted({leaves[place][0] for place in places.values() if place < len(leaves)}))
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    columns = {
        name: table[header[place]] if place < len(leaves) else repeated(constants[header[place]], len(table))
        for name, place in places.items()
    }
    return Sheet(
        name=source,
        roles=roles,
        columns=columns,
        unused=[name for name in unused_in(header, places) if not name.startswith("__index_level_")],
        place=lambda row: f"{source}, row {row}" + (f" (line {row + first_line})" if first_line else ""),
    )


def _leaves(field: pa.Field, depth: int) -> Sequence[str]:
    if depth > DEEPEST:
        raise RecursionError
    if not pa.types.is_struct(field.type):
        return [field.name]
    return [leaf for inner in field.flatten() for leaf in _leaves(inner, depth + 1)]


def _partition(root: Path, file: File) -> dict[str, pa.Scalar]:
    """Return the columns that folders such as `day=3/` stand for, as Spark and Hive write them."""
    folders = Path(file.at if isinstance(file, zipfile.Path) else file.relative_to(root)).parent.parts
    texts = dict(map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder)  # type: ignore[misc]
    return {
        name: pa.scalar(
            None
            if text == "__HIVE_DEFAULT_PARTITION__"
            else int(text)
            if text.isdecimal() and text[18:] == ""
            else text
        )
        for name, text in texts.items()
    }


def _content(file: File) -> pa.Buffer:
    if isinstance(file, zipfile.Path):
        require_deflated(file.root.filename, entry := file.root.getinfo(file.at))
        require_memory(file, entry.file_size)
        data = pa.py_buffer(file.read_bytes())
    else:
        require_inside(file)
        with pa.memory_map(os.fsencode(file)) as mapped:
            data = mapped.read_buffer()
    if not file.name.lower().endswith(".gz"):
        return data
    unpacked = bytearray()
    with gzip.open(pa.BufferReader(data)) as packed:
        while block := packed.read(_BLOCK):
            require_memory(file, 2 * len(block))
            unpacked += block
    return pa.py_buffer(unpacked)
