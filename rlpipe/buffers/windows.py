"""Rows that reach backwards and forwards in time, by offsets given per key."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

from rlpipe import schema
from rlpipe.buffers.storage import Storage
from rlpipe.buffers.table import ReadOnlyStorage, Table
from rlpipe.errors import DataError
from rlpipe.schema import Key

Offsets = Mapping[Key, Sequence[int]]
Store = TypeVar("Store", bound=Storage)


class Windows(ReadOnlyStorage, Generic[Store]):
    """Reads `keys` from a storage. Each that `offsets` covers gains a time axis, and a mask under `("mask", *key)`.

    An offset past an episode's edge repeats the edge, and its mask is false. Offsets for a group of keys hold for
    all of its members that have none of their own. A mask is also false where the storage's own is, as for a camera
    that a source lacks.
    """

    def __init__(self, storage: Store, keys: Iterable[Key], offsets: Offsets) -> None:
        super().__init__(storage.columns[schema.EPISODE])
        self.storage = storage
        by_depth = sorted(offsets, key=lambda group: len(schema.parts(group)))
        chosen = {key: _checked(group, offsets[group]) for group in by_depth for key in storage.leaves(group)}
        self.offsets, keys = chosen, list(keys)
        self.keys_by_offsets: dict[tuple[int, ...], list[Key]] = {}
        windowed = {schema.mask_key(key) for key in keys if key in chosen}
        for key in (key for key in keys if key not in windowed):
            self.keys_by_offsets.setdefault(chosen.get(key, ()), []).append(key)
        self.masks = {offsets: list(map(schema.mask_key, keys)) for offsets, keys in self.keys_by_offsets.items()}

    @property
    def keys(self) -> list[Key]:
        return [key for keys in self.keys_by_offsets.values() for key in keys]

    def reads(self, group: Key) -> bool:
        return any(schema.within(key, group) for key in self.keys)

    def over(self, storage: Storage) -> "Windows":
        """Return the same windows over another storage of the same rows."""
        return Windows(storage, self.keys, self.offsets)

    def __reduce__(self) -> tuple[Any, ...]:
        return Windows, (self.storage, self.keys, self.offsets)

    def items_at(self, index: Tensor) -> dict[Key, Tensor]:
        items: dict[Key, Tensor] = {}
        for offsets, keys in self.keys_by_offsets.items():
            if not offsets:
                items |= self.storage.gather(index, keys)
                continue
            shifted, exists = self.storage.shifted(index, offsets)
            items |= self.storage.gather(shifted, keys)
            # A mask each, since a compiled graph tells its inputs by identity.
            masks = exists.expand(len(keys), -1, -1).contiguous().unbind()
            items.update(zip(self.masks[offsets], masks, strict=True))
            if stored := [mask for mask in self.masks[offsets] if mask in self.storage.columns]:
                items |= {mask: exists & own for mask, own in self.storage.gather(shifted, stored).items()}
        return items


def windowed_rows(table: Table, offsets: Offsets) -> Windows[Table]:
    """Return whole rows, less the successors' frames where no window names them: they would double the reading."""
    named = {key for group in offsets for key in table.leaves(group)}
    unread = schema.next_key(schema.IMAGES)
    skipped = [key for key in table.keys if key not in named and schema.within(key, unread)]
    keys = [key for key in table.keys if key not in (*skipped, *map(schema.mask_key, skipped))]
    return Windows(table, [*keys, *named.intersection(table.on_request)], offsets)


def _checked(key: Key, offsets: Sequence[int]) -> tuple[int, ...]:
    try:
        steps = tuple(map(operator.index, offsets))
    except TypeError:
        steps = ()
    if not steps:
        raise DataError(f"the window of {key!r} must list whole numbers of steps, such as [-1, 0], not {offsets!r}")
    return steps
