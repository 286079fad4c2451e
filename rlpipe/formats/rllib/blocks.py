"""Read the lines and rows of RLlib's logs into blocks, which are columns with one entry per step."""

import base64
import io
import json
import logging
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, groupby, pairwise
from typing import IO, Any

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rlpipe.errors import DataError
from rlpipe.formats.columns import flatten, plain
from rlpipe.formats.io import limits
from rlpipe.formats.io.arrow import unpacked_bytes
from rlpipe.formats.io.errors import missing_keys, reading
from rlpipe.formats.io.pickles import Cells, load_arrays
from rlpipe.formats.reader import ReadOptions
from rlpipe.formats.rllib.files import File, open_log, unwrapped

IDS = ("eps_id", "agent_id", "agent_index", "module_id")
FLAGS = ("dones", "terminateds", "truncateds")
NEEDED = ("obs", "new_obs", "actions", "rewards", *FLAGS)
"""A fault in one of these is damage. Any other column is left out if it does not hold numbers."""

_PACKED = "BCJNG"  # how an LZ4 frame starts in base64
_PIECE = 2**24
_ROWS_AT_ONCE = 512

Record = tuple[str, dict[str, Any]]
"""A name for messages, and the content of a line or of a table's row."""


@dataclass(frozen=True)
class Block:
    source: str
    columns: dict[str, np.ndarray]
    """By path, such as `obs/position`."""


def blocks(file: File, options: ReadOptions) -> Iterator[Block]:
    def finite(block: Block) -> Block:
        for name, column in block.columns.items():
            if name.partition("/")[0] in NEEDED:
                options.require_finite(column, f"{block.source}: {name!r}")
        return block

    cells = Cells()
    with options.guard(), reading(file), open_log(file) as opened:
        is_table = opened.read(4) == b"PAR1" or file.suffix.lower() == ".parquet"
        opened.seek(0)
        records = _rows(opened, file) if is_table else _lines(opened, file, options)
        for are_steps, group in groupby(records, lambda record: _is_step(record[1])):
            if are_steps:
                yield from options.in_groups(group, _ROWS_AT_ONCE, lambda steps: finite(_step_block(steps, cells)))
            else:
                for found in options.each(group, lambda batch: list(map(finite, _batch_blocks(batch, cells)))):
                    yield from found


def without_repeats(files: Sequence[File], options: ReadOptions) -> list[File]:
    """Drop each folder whose rows the next one repeats. RLlib does that without `output_max_rows_per_file`."""
    runs = {folder: list(group) for folder, group in groupby(files, lambda file: str(file.parent).rstrip("/"))}
    repeated = set()
    for earlier, later in pairwise(runs):
        same_worker = (worker := re.fullmatch(r"(.*run-\d+-)\d+", earlier)) and later.startswith(worker[1])
        if same_worker and _starts_with(runs[later], runs[earlier]):
            repeated.add(earlier)
    if repeated:
        message = f"{len(repeated):,} of RLlib's folders, such as {min(repeated)}, stand whole in the next: read once"
        options.say(logging.INFO, message)
    return [file for folder, group in runs.items() if folder not in repeated for file in group]


def _starts_with(later: Sequence[File], earlier: Sequence[File]) -> bool:
    def rows(files: Sequence[File]) -> Iterator[str]:
        for file in files:
            with reading(file), open_log(file) as opened:
                for _, row in _rows(opened, file):
                    yield json.dumps(row, default=lambda cell: bytes(cell).hex())

    try:
        following = rows(later)
        return all(row == next(following, None) for row in rows(earlier))
    except DataError:  # damage is named when the file is read
        return False


def _lines(opened: IO[bytes], file: File, options: ReadOptions) -> Iterator[Record]:
    name = str(file)
    for number in count(1):
        if not (line := _line(opened, source := f"{name}, line {number}")):
            return
        if line.removeprefix(BOM_UTF8).strip():
            with options.guard(), reading(source):
                if not isinstance(record := json.loads(line), dict):
                    raise DataError(f"{source}: holds a {type(record).__name__}, not an object with columns")
                yield source, unwrapped(record)


def _line(opened: IO[bytes], source: str) -> bytes:
    """Read one line, in pieces, so that a line with no end is refused before it fills the memory."""
    pieces = [opened.readline(_PIECE)]
    while len(pieces[-1]) == _PIECE and not pieces[-1].endswith(b"\n"):
        limits.require_text(source, len(pieces) * _PIECE)
        pieces.append(opened.readline(_PIECE))
    limits.require_memory(source, len(pieces[-1]))
    return b"".join(pieces)


def _rows(opened: IO[bytes], file: File) -> Iterator[Record]:
    table = pq.ParquetFile(opened, pre_buffer=False)
    rows_in_all = max(1, table.metadata.num_rows)
    in_one_batch = unpacked_bytes(table.metadata) * min(rows_in_all, _ROWS_AT_ONCE) // rows_in_all
    limits.require_memory(file, 5 * in_one_batch + limits.ROW_BYTES * rows_in_all)  # Python's lists take 5 times more
    notes = {field.name: field.metadata or {} for field in table.schema_arrow}
    kinds = {name: note.get(b"ARROW:extension:name", b"") for name, note in notes.items()}
    # Ray flattens a tensor, and notes its shape beside the column.
    shapes = {
        name: _noted_shape(notes[name][b"ARROW:extension:metadata"], file)
        for name, kind in kinds.items()
        if kind.startswith(b"ray.data.arrow_tensor")
    }
    shapes |= {field.name: field.type.shape for field in table.schema_arrow if hasattr(field.type, "permutation")}
    rows = (row for batch in table.iter_batches(_ROWS_AT_ONCE, use_threads=False) for row in batch.to_pylist())
    for number, row in enumerate(rows):
        row |= {name: np.reshape(row[name], shape) for name, shape in shapes.items() if row[name] is not None}
        yield f"{file}, row {number}", unwrapped(row)


def _noted_shape(note: bytes, file: File) -> Any:
    return json.loads(note) if note.startswith(b"[") else load_arrays(io.BytesIO(note), file)


def _is_step(record: Mapping[str, Any]) -> bool:
    if record.get("type") or record.get("policy_batches") or isinstance(record.get("item"), bytes):
        return False
    if isinstance(episode := record.get("eps_id"), int | float | str) and not str(episode).startswith(_PACKED):
        return True  # even if its flags have a trailing axis
    return not any(isinstance(record.get(name), list | np.ndarray) for name in ("eps_id", *FLAGS))


def _step_block(steps: Sequence[Record], cells: Cells) -> Block:
    source = steps[0][0]
    with reading(source):
        names = dict.fromkeys(name for _, step in steps for name in step)
        return _block(source, {name: [step.get(name) for _, step in steps] for name in names}, cells)


def _batch_blocks(record: Record, cells: Cells) -> list[Block]:
    source, batch = record
    with reading(source):
        if isinstance(batch.get("item"), bytes):
            state = msgpack.unpackb(batch["item"], object_hook=_array, strict_map_key=False)
            return _chunk_blocks(source, state, cells)
        if batch.get("policy_batches") is None:
            return [_block(source, batch, cells)]
        policies = {name: columns for name, columns in batch["policy_batches"].items() if columns is not None}
        return [
            _block(f"{source}, policy {name!r}", columns, cells, module_id=name) for name, columns in policies.items()
        ]


def _chunk_blocks(source: str, state: Mapping[str, Any], cells: Cells) -> list[Block]:
    """Read the state of an episode, or of a chunk of one."""

    def items(sequence: Any) -> Any:
        """Return what follows the look-back: a list of steps, or a dict of such lists."""
        if isinstance(sequence, Mapping) and "lookback" in sequence:
            return _sliced(sequence["data"], slice(sequence["lookback"], None))
        return sequence

    observations, rewards = items(state["observations"]), items(state["rewards"])
    if not (steps := len(rewards)):
        return []
    last = np.arange(steps) == steps - 1
    columns = {
        **{name: items(values) for name, values in (state.get("extra_model_outputs") or {}).items()},
        "obs": _sliced(observations, slice(-1)),
        "new_obs": _sliced(observations, slice(1, None)),
        "actions": items(state["actions"]),
        "rewards": rewards,
        "terminateds": last & bool(state["is_terminated"]),
        "truncateds": last & bool(state["is_truncated"]),
        "t": state.get("t_started", 0) + np.arange(steps),
    }
    ids = {"eps_id": state["id_"], "agent_id": state.get("agent_id"), "module_id": state.get("module_id")}
    return [_block(source, columns, cells, **ids)]


def _sliced(values: Any, rows: slice) -> Any:
    return {name: _sliced(part, rows) for name, part in values.items()} if isinstance(values, Mapping) else values[rows]


def _array(packed: dict[Any, Any]) -> Any:
    """Undo msgpack-numpy for arrays of numbers. It would pickle any others, so those are dropped."""
    if b"nd" not in packed:
        return packed
    if packed.get(b"kind") or (dtype := np.dtype(plain(packed[b"type"]))).kind not in "biuf":
        return None
    return np.frombuffer(packed[b"data"], dtype).reshape(packed[b"shape"] if packed[b"nd"] else ())


def _block(source: str, stored: Mapping[str, Any], cells: Cells, **constants: Any) -> Block:
    if missing := [name for name in ("obs", "actions") if name not in stored]:
        raise missing_keys(source, missing, stored)
    columns: dict[str, np.ndarray] = {}
    for name, values in stored.items():
        try:
            with reading(source):
                columns |= _column(name, values, source, cells)
        except DataError as error:
            if name in (*NEEDED, *IDS) or isinstance(error, limits.NoMemory):
                raise
    if not {"obs", "actions"} <= {name.partition("/")[0] for name in columns}:
        raise DataError(f"{source}: 'obs' or 'actions' is empty")
    first, length = next((name, len(column)) for name, column in columns.items() if name.partition("/")[0] == "obs")
    for name in [name for name, column in columns.items() if len(column) != length]:
        if name.partition("/")[0] in (*NEEDED, *IDS):
            raise DataError(f"{source}: {name!r} has {len(columns[name]):,} rows and {first!r} has {length:,}")
        del columns[name]
    return Block(
        source, columns | {name: np.full(length, value) for name, value in constants.items() if value is not None}
    )


def _column(name: str, values: Any, source: str, cells: Cells) -> dict[str, np.ndarray]:
    """Return the arrays that a column holds: none if it is null, and several if its cells are dicts or tuples."""
    if name.count("/") >= limits.DEEPEST:
        raise limits.too_deep(source)
    values = _unpacked(values, f"{source}, {name!r}", cells)
    if isinstance(values, list):
        if all(cell is None for cell in values) and values:
            return {}
        if values and isinstance(values[0], str | bytes):
            values = [_unpacked(cell, f"{source}, {name!r}", cells) for cell in values]
        if values and isinstance(values[0], Mapping):
            values = {part: [cell[part] for cell in values] for part in values[0]}
    if isinstance(values, tuple):
        values = dict(enumerate(values))
    if isinstance(values, Mapping):
        parts = flatten(values, source, f"{name}/")
        return {path: array for part in parts for path, array in _column(part, parts[part], source, cells).items()}
    if values is None:
        return {}
    try:
        array = np.asarray(values)
    except ValueError:
        limits.expanded_bytes(values, source)  # NumPy fails in the same way on lists that nest too deep
        raise DataError(f"{source}: the rows of {name!r} differ in shape") from None
    if not array.ndim or array.dtype.kind not in ("biufUS" if name in IDS else "biuf"):
        raise DataError(f"{source}: {name!r} must hold numbers for every step")
    if name in IDS and array.dtype.kind == "f" and (abs(array) < 2**53).all() and not (array % 1).any():
        array = array.astype(np.int64)  # pandas writes a column of whole numbers so, once it has had a gap
    return {name: array}


def _unpacked(value: Any, source: str, cells: Cells) -> Any:
    if not isinstance(value, str | bytes) or plain(value[: len(_PACKED)]) != _PACKED:
        return value
    with reading(source):
        stream, data = pa.input_stream(pa.py_buffer(base64.b64decode(value)), compression="lz4"), io.BytesIO()
        while size := data.write(stream.read(2**16)):
            limits.require_memory(source, size)
            if data.tell() > limits.LARGEST_RECORD:
                raise limits.too_long(source)
    return cells.load(data.getvalue(), source)
