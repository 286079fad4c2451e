"""Read the columns that have a role from Parquet, JSON lines, Arrow and data frames."""

import json
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import json as arrow_json

from rlpipe.coding import GAPS
from rlpipe.errors import DataError
from rlpipe.formats.io.arrow import unpacked_bytes
from rlpipe.formats.io.errors import reading
from rlpipe.formats.io.limits import DEEPEST, ROW_BYTES, require_deflated, require_memory, require_text
from rlpipe.formats.io.paths import confined_to, require_inside
from rlpipe.formats.reader import ReadOptions
from rlpipe.formats.roles import ColumnRoles
from rlpipe.formats.table.delimited import read_delimited
from rlpipe.formats.table.files import CODECS, File, kind_of, table_files
from rlpipe.formats.table.sheet import Sheet, choose, joined, repeated, unused_in

_BLOCK = 2**24


def read_sheet(name: str, parts: Sequence[Any], roles: ColumnRoles | None, options: ReadOptions) -> Sheet:
    """Read one table: a data frame, or files, folders and zips that hold its parts."""
    if not isinstance(parts[0], Path):
        return _read_frame(name, parts[0], roles)
    sheets = []
    for path in parts:
        with confined_to(path, path, follow_links=options.follow_links):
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
            read = {"text": read_delimited, "parquet": _read_parquet, "arrow": _read_arrow, "json": _read_json}
            kind = "parquet" if data[:4].to_pybytes() == b"PAR1" else kind
            sheets.append(read[kind](source, data, _partition(path, file), roles))
    return sheets


def _read_frame(source: str, frame: Any, roles: ColumnRoles | None) -> Sheet:
    """Read a pandas or Polars data frame, anything with Arrow's stream interface, or Python's and NumPy's forms."""
    with reading(source):
        if isinstance(frame, list | tuple):
            return _read_columns(source, _columns_in(frame), {}, roles)
        if isinstance(frame, np.ndarray):
            return _read_columns(source, [(name, frame[name]) for name in frame.dtype.names or ()], {}, roles)
        if isinstance(frame, Mapping):
            return _read_columns(source, list(frame.items()), {}, roles)
        if hasattr(frame, "iloc"):
            levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
            pairs = [*frame.items(), *((name, frame.index.get_level_values(name)) for name in levels)]
            return _read_columns(source, pairs, {}, roles)
        frame = frame.collect() if hasattr(frame, "collect") else frame
        table = frame.to_arrow() if hasattr(frame, "to_arrow") else pa.table(frame)
        return _sheet(source, table.schema, table.select, {}, roles)


def _read_columns(
    source: str, pairs: Sequence[tuple[Any, Any]], constants: Mapping[str, pa.Scalar], roles: ColumnRoles | None
) -> Sheet:
    """Take named columns of Python's or NumPy's values. One with no role need not be of a type that Arrow can hold."""
    names = [str(name) for name, _ in pairs]
    kinds = [_array(cells).type if _holds_dicts(cells) else pa.null() for _, cells in pairs]

    def select(places: list[int]) -> pa.Table:
        lengths = {names[place]: len(pairs[place][1]) for place in places}
        if len(set(lengths.values())) > 1:
            raise DataError(f"{source}: its columns differ in length: {lengths}")
        return pa.table([_array(pairs[place][1]) for place in places], list(lengths))

    return _sheet(source, pa.schema(zip(names, kinds, strict=True)), select, constants, roles)


def _columns_in(records: Sequence[Mapping[Any, Any]]) -> list[tuple[Any, Any]]:
    names = dict.fromkeys(name for record in records for name in record)
    return [(name, [record.get(name) for record in records]) for name in names]


def _holds_dicts(cells: Any) -> bool:
    return hasattr(cells, "__iter__") and isinstance(next(iter(cells), None), dict)


def _array(cells: Any) -> pa.Array:
    if getattr(cells, "ndim", 1) > 1:
        rows = np.asarray(cells).reshape(len(cells), -1)
        return pa.FixedSizeListArray.from_arrays(pa.array(rows.ravel()), rows.shape[1])
    if "interval" in str(getattr(getattr(kind := getattr(cells, "dtype", ""), "categories", None), "dtype", kind)):
        cells = cells.map(str, na_action="ignore")  # the bins of `pandas.cut` are labels
    try:
        return pa.array(np.asarray(cells) if hasattr(cells, "detach") else cells, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # values of several types
        filled = [None if cell is None or str(cell).strip().lower() in GAPS else cell for cell in cells]
        if all(isinstance(cell, int | float | None) and abs(cell or 0) < 2**53 for cell in filled):
            return pa.array([None if cell is None else float(cell) for cell in filled])
        return pa.array([None if cell is None else str(cell) for cell in cells], pa.string())


def _read_parquet(source: str, data: pa.Buffer, constants: Mapping[str, pa.Scalar], roles: ColumnRoles | None) -> Sheet:
    file = pq.ParquetFile(pa.BufferReader(data))
    schema = file.schema_arrow

    def select(places: list[int]) -> pa.Table:
        size = unpacked_bytes(file.metadata) * len(places) // len(schema)
        require_memory(source, size + ROW_BYTES * len(places) * max(0, file.metadata.num_rows))
        return file.read(names := [schema.names[place] for place in places]).select(names)

    return _sheet(source, schema, select, constants, roles)


def _read_arrow(source: str, data: pa.Buffer, constants: Mapping[str, pa.Scalar], roles: ColumnRoles | None) -> Sheet:
    table = (pa.ipc.open_file if data[:6].to_pybytes() == b"ARROW1" else pa.ipc.open_stream)(data).read_all()
    require_memory(source, ROW_BYTES * len(table))
    table.validate(full=True)  # Arrow trusts the file's offsets, and would crash past its end
    return _sheet(source, table.schema, table.select, constants, roles)


def _read_json(source: str, data: pa.Buffer, constants: Mapping[str, pa.Scalar], roles: ColumnRoles | None) -> Sheet:
    require_text(source, data.size)
    try:
        table = arrow_json.read_json(pa.BufferReader(data))
        sheet = _sheet(source, table.schema, table.select, constants, roles)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        # Python's parser is slower. It takes the NaN that Python writes and keys of several types, and names a line.
        records = [record for _, record in _records(source, data)]
        sheet = _read_columns(source, _columns_in(records), constants, roles)

    def place(row: int) -> str:
        return f"{source}, row {row} (line {next(islice(_records(source, data), row, None))[0]})"

    return replace(sheet, place=place)


def _records(source: str, data: pa.Buffer) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each JSON object with its line. The file has one in each line, or else one list of them all."""
    text = data.to_pybytes()
    for number, line in enumerate([text] if text.lstrip().startswith(b"[") else text.splitlines(), start=1):
        with reading(f"{source}, line {number}"):
            found = json.loads(line) if line.strip() else []
        for record in found if isinstance(found, list) else [found]:
            if not isinstance(record, dict):
                raise DataError(f"{source}, line {number}: a row must be a JSON object, but is {record!r:.60}")
            yield number, record


def _sheet(
    source: str,
    schema: pa.Schema,
    select: Callable[[list[int]], pa.Table],
    constants: Mapping[str, pa.Scalar],
    roles: ColumnRoles | None,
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
        place=lambda row: f"{source}, row {row}",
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
    pairs = [folder.split("=", 1) for folder in folders if "=" in folder]
    texts = {unquote(name): unquote(text) for name, text in pairs}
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
    if (codec := CODECS.get(Path(file.name.lower()).suffix)) is None:
        return data
    unpacked = bytearray()
    with pa.CompressedInputStream(pa.BufferReader(data), codec) as packed:
        while block := packed.read(_BLOCK):
            require_memory(file, 2 * len(block))
            unpacked += block
    return pa.py_buffer(unpacked)
