"""A copy of a table's columns on the device that trains, so that only row numbers travel there."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from rlpipe import schema
from rlpipe.buffers.storage import Storage
from rlpipe.buffers.table import Table
from rlpipe.schema import Key

# The rest is left for weights, moments and activations.
_SHARE_OF_FREE_MEMORY = 1 / 3


class DeviceStorage(Storage):
    """Gives what `table` gives for `keys`, and never waits for the device.

    The episodes' final observations stand below the others, so that every successor is a row of the same column.
    """

    def __init__(self, table: Table, keys: Collection[Key], device: torch.device) -> None:
        self.source, self.keys, self.observed = table.source, list(keys), table.observed
        self.aliases, self.columns = table.aliases, {}
        self.lookups = {
            key: [torch.tensor(part, device=device) for part in table.lookups[key]]
            for key in keys
            if key in table.lookups
        }
        for key, parts in _parts(table, keys).items():
            column = parts[0].new_empty(sum(map(len, parts)), *parts[0].shape[1:], device=device)
            for place, part in zip(column.split([len(part) for part in parts]), parts, strict=True):
                place.copy_(part)
            self.columns[key] = column
        following = (len(table) + table.columns[schema.EPISODE]).where(table.last, torch.arange(len(table)) + 1)
        self.following, self.firsts, self.lasts = (
            rows.to(device) for rows in (following, table.starts, table.ends - 1)
        )
        self.steps: dict[tuple[int, ...], Tensor] = {}

    def __len__(self) -> int:
        return len(self.following)

    def gather(self, index: Tensor, keys: Iterable[Key]) -> dict[Key, Tensor]:
        return {key: self._gather(index, self.aliases.get(key, key)) for key in keys}

    def _gather(self, index: Tensor, key: Key) -> Tensor:
        if key in self.lookups:
            values, places = self.lookups[key]
            return values[places[index]]
        if key in self.observed:
            return self.columns[self.observed[key]][self.following[index]]
        return self.columns[key][index]

    def shifted(self, index: Tensor, offsets: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        if offsets not in self.steps:
            self.steps[offsets] = index.new_tensor(offsets)
        episode, wanted = self.columns[schema.EPISODE][index, None], index[:, None] + self.steps[offsets]
        rows = wanted.clamp(self.firsts[episode], self.lasts[episode])
        return rows, rows == wanted


def fits(table: Table, keys: Collection[Key], device: torch.device) -> bool:
    parts = _parts(table, keys)
    if any(key in table.decoders for key in parts):
        return False
    size = sum(part.nbytes for each in parts.values() for part in each)
    size += sum(part.nbytes for key in keys for part in table.lookups.get(key, ()))
    return size <= _SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0]


def _parts(table: Table, keys: Collection[Key]) -> dict[Key, list[Tensor]]:
    masks = [mask for key in keys if (mask := schema.mask_key(key)) in table.columns]
    keys = [table.aliases.get(key, key) for key in keys if key not in table.lookups]
    parts = {key: [table.column(key)] for key in (schema.EPISODE, *keys, *masks) if key not in table.observed}
    followed = (table.observed[key] for key in keys if key in table.observed)
    return parts | {key: [table.columns[key], table.final_observations[key]] for key in followed}
