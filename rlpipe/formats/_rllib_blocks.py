"""Turn what each of RLlib's writers leaves into blocks: columns with one entry per step."""

import base64
import io
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rlpipe.errors import DataError
from rlpipe.formats import _arrow
from rlpipe.formats._pickles import load_arrays
from rlpipe.formats._request import Request
from rlpipe.formats._shared import flatten, missing_keys, plain, reading
from rlpipe.formats.rllib import File

IDS = ("eps_id", "agent_id", "agent_index", "module_id")
FLAGS = ("dones", "terminateds", "truncateds")
NEEDED = ("obs", "new_obs", "actions", "rewards", *FLAGS)
"""A fault in one of these is damage. Any other column is left out if it does not hold numbers."""

_PACKED = "BCJNG"  # how an LZ4 frame starts in base64
_LARGEST_UNPACKED = 2**31
_ROWS_AT_ONCE = 512
_DAMAGE = (*_arrow.DAMAGE, RecursionError, msgpack.UnpackException)

Record = tuple[str, dict[str, Any]]
"""A line or a table's row, after the words that name it."""


@dataclass(frozen=True)
class Block:
    source: str
    columns: dict[str, np.ndarray]
    """By path, such as `obs/position`."""


def blocks(file: File, request: Request) -> Iterator[Block]:
    def finite(block: Block) -> Block:
        for name, column in block.columns.items():
            if name.partition("/")[0] in NEEDED:
                request.require_finite(column, f"{block.source}: {name!r}")
        return block

    with request.guard(), reading(file, *_DAMAGE), file.open("rb") as opened:
        is_table = opened.read(4) == b"PAR1" or file.suffix.lower() == ".parquet"
        opened.seek(0)
        records = _rows(opened, file) if is_table else _lines(opened, file, request)
        for are_steps, group in groupby(records, lambda record: _is_step(record[1])):
            if are_steps:
                yield from request.in_groups(group, _ROWS_AT_ONCE, lambda steps: finite(_step_block(steps)))
            else:
                for found in request.each(group, lambda batch: list(map(finite, _batch_blocks(batch)))):
                    yield from found


def without_repeats(files: Sequence[File], request: Request) -> list[File]:
    """Without `output_max_rows_per_file`, each folder that a worker writes repeats all of its folder before."""
    runs = {folder: list(group) for folder, group in groupby(files, lambda file: str(file.parent).rstrip("/"))}
    repeated = set()
    for earlier, later in pairwise(runs):
        same_worker = (worker := re.fullmatch(r"(.*run-\d+-)\d+", earlier)) and later.startswith(worker[1])
        if same_worker and _starts_with(runs[later], runs[earlier]):
            repeated.add(earlier)
    if repeated:
        message = f"{len(repeated):,} of RLlib's folders, such as {min(repeated)}, stand whole in the next: read once"
        request.say(logging.INFO, message)
    return [file for folder, group in runs.items() if folder not in repeated for file in group]


def _starts_with(later: Sequence[File], earlier: Sequence[File]) -> bool:
    def rows(files: Sequence[File]) -> Iterator[str]:
        for file in files:
            with file.open("rb") as opened:
                yield from (json.dumps(row, default=lambda cell: bytes(cell).hex()) for _, row in _rows(opened, file))

    try:
        following = rows(later)
        return all(row == next(following, None) for row in rows(earlier))
    except (DataError, OSError, *_DAMAGE):  # damage is named when the file is read
        return False


def _lines(opened: Any, file: File, request: Request) -> Iterator[Record]:
    for number, line in enumerate(opened, start=1):
        if line.strip():
            with request.guard(), reading(source := f"{file}, line {number}", ValueError, RecursionError):
                if not isinstance(record := json.loads(line), dict):
                    raise DataError(f"{source}: holds a {type(record).__name__}, not an object with columns")
                yield source, record


def _rows(opened: Any, file: File) -> Iterator[Record]:
    table = pq.ParquetFile(opened)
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
        yield f"{file}, row {number}", row


def _noted_shape(note: bytes, file: File) -> Any:
    return json.loads(note) if note.startswith(b"[") else load_arrays(io.BytesIO(note), file)


def _is_step(record: Mapping[str, Any]) -> bool:
    if record.get("type") or record.get("policy_batches") or isinstance(record.get("item"), bytes):
        return False
    return not any(isinstance(record.get(name), list | np.ndarray) for name in ("eps_id", *FLAGS))


def _step_block(steps: Sequence[Record]) -> Block:
    source = steps[0][0]
    with reading(source, *_DAMAGE):
        names = dict.fromkeys(name for _, step in steps for name in step)
        return _block(source, {name: [step.get(name) for _, step in steps] for name in names})


def _batch_blocks(record: Record) -> list[Block]:
    source, batch = record
    with reading(source, *_DAMAGE):
        if isinstance(batch.get("item"), bytes):
            return _chunk_blocks(source, msgpack.unpackb(batch["item"], object_hook=_array, strict_map_key=False))
        if batch.get("policy_batches") is None:
            return [_block(source, batch)]
        policies = {name: columns for name, columns in batch["policy_batches"].items() if columns is not None}
        return [_block(f"{source}, policy {name!r}", columns, module_id=name) for name, columns in policies.items()]


def _chunk_blocks(source: str, state: Mapping[str, Any]) -> list[Block]:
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
    return [
        _block(source, columns, eps_id=state["id_"], **{name: state.get(name) for name in ("agent_id", "module_id")})
    ]


def _sliced(values: Any, rows: slice) -> Any:
    return {name: _sliced(part, rows) for name, part in values.items()} if isinstance(values, Mapping) else values[rows]


def _array(packed: dict[Any, Any]) -> Any:
    """Undo msgpack-numpy for arrays of numbers. It would pickle any others, so those are dropped."""
    if b"nd" not in packed:
        return packed
    if packed.get(b"kind") or (dtype := np.dtype(plain(packed[b"type"]))).kind not in "biuf":
        return None
    return np.frombuffer(packed[b"data"], dtype).reshape(packed[b"shape"] if packed[b"nd"] else ())


def _block(source: str, stored: Mapping[str, Any], **constants: Any) -> Block:
    if missing := [name for name in ("obs", "actions") if name not in stored]:
        raise missing_keys(source, missing, stored)
    columns: dict[str, np.ndarray] = {}
    for name, values in stored.items():
        try:
            columns |= _column(name, values, source)
        except (DataError, *_DAMAGE):
            if name in (*NEEDED, *IDS):
                raise
    if not any(name.partition("/")[0] == "obs" for name in columns) or not any(
        n.startswith("actions") for n in columns
    ):
        raise DataError(f"{source}: 'obs' or 'actions' is empty")
    first, length = next((name, len(column)) for name, column in columns.items() if name.partition("/")[0] == "obs")
    for name in [name for name, column in columns.items() if len(column) != length]:
        if name.partition("/")[0] in (*NEEDED, *IDS):
            raise DataError(f"{source}: {name!r} has {len(columns[name]):,} rows and {first!r} has {length:,}")
        del columns[name]
    return Block(
        source, columns | {name: np.full(length, value) for name, value in constants.items() if value is not None}
    )


def _column(name: str, values: Any, source: str) -> dict[str, np.ndarray]:
    """Return the arrays that a column holds: none if it is null, and several if its cells are dicts or tuples."""
    values = _unpacked(values, f"{source}, {name!r}")
    if isinstance(values, list):
        if all(cell is None for cell in values) and values:
            return {}
        if values and isinstance(values[0], str | bytes):
            values = [_unpacked(cell, f"{source}, {name!r}") for cell in values]
        if values and isinstance(values[0], Mapping):
            values = {part: [cell[part] for cell in values] for part in values[0]}
    if isinstance(values, tuple):
        values = dict(enumerate(values))
    if isinstance(values, Mapping):
        parts = flatten(values, f"{name}/")
        return {path: array for part in parts for path, array in _column(part, parts[part], source).items()}
    if values is None:
        return {}
    try:
        array = np.asarray(values)
    except ValueError:
        raise DataError(f"{source}: the rows of {name!r} differ in shape") from None
    if not array.ndim or array.dtype.kind not in ("biufUS" if name in IDS else "biuf"):
        raise DataError(f"{source}: {name!r} must hold numbers for every step")
    return {name: array}


def _unpacked(value: Any, source: str) -> Any:
    if not isinstance(value, str | bytes) or plain(value[: len(_PACKED)]) != _PACKED:
        return value
    with reading(source, ValueError, pa.ArrowException):
        stream, data = pa.input_stream(pa.py_buffer(base64.b64decode(value)), compression="lz4"), io.BytesIO()
        while data.write(stream.read(2**16)):
            if data.tell() > _LARGEST_UNPACKED:
                raise DataError(f"{source}: unpacks to more than {_LARGEST_UNPACKED:,} bytes")
    data.seek(0)
    return load_arrays(data, source)
