"""Run a frozen encoder over a camera's frames once, into a file that is mapped into memory."""

import hashlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from rlpipe import schema
from rlpipe.buffers import frame_cache
from rlpipe.buffers.table import Lookup, Table
from rlpipe.errors import RlpipeError
from rlpipe.files import atomic, file_lock
from rlpipe.progress import progress_bar
from rlpipe.schema import Key

_FORMAT = 1
_BATCH = 64


def cached_features(
    table: Table, key: Key, encode: Callable[[Tensor], Tensor], identity: Iterable[bytes | memoryview]
) -> dict[Key, Lookup]:
    """Return lookups that give the features of the camera `key`, and of its successor, in place of the frames.

    `encode` maps uint8 frames to fp16 features on the CPU. `identity` is all that they depend on, besides the frames.
    """
    count, shape = len(table) + table.episodes, encode(table.gather(table.starts[:1], [key])[key]).shape[1:]
    digest = hashlib.sha256(f"{table.fingerprint()} {key} {shape}".encode())
    for part in identity:
        digest.update(part)
    path, size = frame_cache.folder() / f"{digest.hexdigest()[:32]}.v{_FORMAT}.float16", 2 * count * shape.numel()
    frame_cache.folder().mkdir(parents=True, exist_ok=True)
    with file_lock(path):
        if not path.is_file() or path.stat().st_size != size:
            if size > frame_cache.free_bytes([path]):
                raise RlpipeError(
                    f"the features of {key[-1]!r} need {size / 1e9:.1f} GB in {path.parent}. Make room there, "
                    "or set encoder.cache=false"
                )
            bar = progress_bar(f"Encoding {key[-1]}", total=count, unit="frame")
            with bar, atomic(path) as partial, partial.open("wb") as file:
                for frames in _all_frames(table, key):
                    file.write(encode(frames).contiguous().numpy().data)
                    bar.update(len(frames))
    values, rows = np.asarray(np.memmap(path, np.float16, "r", shape=(count, *shape))), np.arange(len(table))
    return {key: Lookup(values, rows), schema.next_key(key): Lookup(values, table.following(rows))}


def _all_frames(table: Table, key: Key) -> Iterator[Tensor]:
    """Yield the rows' frames, and then each episode's final one."""
    for read, rows in ((key, torch.arange(len(table))), (schema.next_key(key), table.ends - 1)):
        for part in rows.split(_BATCH):
            yield table.gather(part, [read])[read]
