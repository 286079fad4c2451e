"""The interface of every storage of rows: in memory, on a device, or collected online."""

from collections.abc import Iterable

from torch import Tensor

from rlpipe import schema
from rlpipe.errors import DataError
from rlpipe.schema import Key

Batch = dict[Key, Tensor]


class Storage:
    """Rows that can be gathered by their numbers."""

    source: str
    """Names the rows in error messages."""
    columns: dict[Key, Tensor]
    keys: list[Key]
    """Those of `columns`, and any that are worked out when read."""
    on_request: tuple[Key, ...] = ()
    """Keys that can be read, but are no part of a whole row."""

    def __len__(self) -> int:
        raise NotImplementedError

    def leaves(self, group: Key) -> list[Key]:
        """Return the keys that `group` is or holds."""
        if not (keys := [key for key in (*self.keys, *self.on_request) if schema.within(key, group)]):
            raise DataError(f"{self.source}: {group!r} is needed, but the data lacks it")
        return keys

    def gather(self, index: Tensor, keys: Iterable[Key]) -> dict[Key, Tensor]:
        """Copy out only `keys`, without the cost of a TensorDict. `index` may have any shape."""
        raise NotImplementedError

    def shifted(self, index: Tensor, offsets: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """Return the rows that lie `offsets` steps from each of `index`, and which of them exist.

        Where an episode has no such step, its nearest row stands in.
        """
        raise NotImplementedError
