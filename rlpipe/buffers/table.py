"""Read-only TorchRL storages: the table of rows, and its episodes padded to one length."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import TensorStorage

from rlpipe import schema
from rlpipe.buffers.frame_cache import Frames
from rlpipe.buffers.frame_decoder import FrameDecoder, decode_frames
from rlpipe.buffers.storage import Storage
from rlpipe.schema import Key, Share
from rlpipe.torch_private import EmptiedThroughSet, unchecked_tensordict

_steps = cache(np.array)


class ReadOnlyStorage(EmptiedThroughSet, TensorStorage):
    """A storage that builds a fresh copy of the items asked for."""

    def __init__(self, storage: Any) -> None:
        super().__init__(storage, compilable=True)  # or its length is in shared memory, whose lock a kill would leak

    def items_at(self, index: Tensor) -> dict[Key, Tensor]:
        """Copy out the items at a flat tensor of positions, all within range."""
        raise NotImplementedError

    def take(self, index: Tensor) -> TensorDict:
        return nested(self.items_at(index), index.shape)

    def get(self, index: Any) -> TensorDict:
        positions = self._positions[index]
        items = self.take(positions.reshape(-1))
        return items if positions.ndim == 1 else items.reshape(*positions.shape, *items.shape[1:])

    @cached_property
    def _positions(self) -> Tensor:
        # Indexing this gives slices, masks, negative numbers and range errors their usual meaning.
        return torch.arange(len(self))

    def dumps(self, path: Any) -> None:
        TensorStorage(self[:]).dumps(path)

    def state_dict(self) -> dict[str, Any]:
        return TensorStorage(self[:]).state_dict()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("This buffer is read-only. To change rows, copy `buffer[:]` into a buffer of your own.")

    set = loads = load_state_dict = _refuse


def nested(items: Mapping[Key, Tensor], shape: torch.Size) -> TensorDict:
    """Return `TensorDict(items, shape)` without its checks, which take as long as the gathering."""
    tree: dict[str, Any] = {}
    for key, value in items.items():
        if isinstance(key, str):
            tree[key] = value
            continue
        branch = tree
        for name in key[:-1]:
            branch = branch.get(name) or branch.setdefault(name, {})
        branch[key[-1]] = value
    return unchecked_tensordict(tree, shape)


class Lookup(NamedTuple):
    """A column that is stored as its distinct `values`, and each row's place among them."""

    values: np.ndarray
    places: np.ndarray


class Table(ReadOnlyStorage, Storage):
    """Every row of a data set.

    Inside an episode a row's successor is the following row, so only each episode's final observation is
    stored apart. `last` marks the rows that lead to one. The columns of `cameras` may be on disk, or have
    no values until `gather` decodes them.
    """

    def __init__(
        self,
        columns: TensorDict,
        *,
        last: Tensor,
        final_observations: dict[Key, Tensor],
        cameras: dict[str, Frames],
        source: str,
        metadata: dict[str, Any],
        shares: Sequence[Share] = (),
    ) -> None:
        super().__init__(columns)
        self.columns = dict(columns.items(include_nested=True, leaves_only=True))
        self.last = last
        self.final_observations = final_observations
        self.cameras = cameras
        self.source = source
        self.metadata = metadata
        self.shares = shares
        self.ends = last.nonzero()[:, 0] + 1
        self.starts = torch.cat([self.ends.new_zeros(1), self.ends[:-1]])
        self._is_last, self._firsts, self._lasts = last.numpy(), self.starts.numpy(), self.ends.numpy() - 1
        self._arrays = {key: column.numpy() for key, column in self.columns.items() if not column.is_meta}
        self.decoders: dict[Key, FrameDecoder] = {
            schema.camera_key(name): each.decoder for name, each in cameras.items() if each.decoder
        }
        self.observed: dict[Key, Key] = {schema.next_key(key): key for key in final_observations}
        """The key of the observation that each successor's key follows."""
        self.keys = [*self.columns, *self.observed]
        narrow = [key for key in self.columns if key in (schema.EPISODE, schema.STEP) or key[0] == "next"]
        self._narrow = {key: schema.parts(key)[-1] for key in narrow}
        self.on_request = (schema.RETURN_TO_GO,) if schema.REWARD in self.columns else ()
        self.lookups: dict[Key, Lookup] = {}
        self.aliases: dict[Key, Key] = {}

    def extended(self, lookups: Mapping[Key, Lookup], aliases: Mapping[Key, Key] | None = None) -> "Table":
        """Return a view of the same rows that also gives `lookups`, and gives columns under the names in `aliases`."""
        view = object.__new__(Table)
        view.__dict__.update(
            self.__dict__, lookups=self.lookups | dict(lookups), aliases=self.aliases | dict(aliases or {})
        )
        view.on_request = (*self.on_request, *(key for key in (*lookups, *view.aliases) if key not in self.keys))
        return view

    def __reduce__(self) -> tuple[Any, ...]:
        # As arrays. Sending a tensor to another process would move it to shared memory, from under its NumPy view.
        frames = {schema.camera_key(name) for name in self.cameras}
        columns = {key: array for key, array in self._arrays.items() if key not in frames}
        finals = {key: final if final.is_meta else final.numpy() for key, final in self.final_observations.items()}
        rest = {"source": self.source, "metadata": self.metadata, "shares": self.shares}
        return _unpickled_table, (columns, self._is_last, finals, self.cameras, rest)

    @property
    def episodes(self) -> int:
        return len(self.ends)

    def gather(self, index: Tensor, keys: Iterable[Key]) -> dict[Key, Tensor]:
        # A batch is so small that the cost of each call counts, and NumPy's is half of PyTorch's.
        rows, keys = index.numpy(), list(keys)
        records = self._records.take(rows) if self._narrow.keys() <= set(keys) else None
        items, decoded = {}, self._decoded(rows, keys) if self.decoders else {}
        for name in keys:
            key = self.aliases.get(name, name)
            if lookup := self.lookups.get(key):
                values = lookup.values.take(lookup.places.take(rows), 0)
            elif records is not None and (field := self._narrow.get(key)):
                values = records[field].copy()
            elif key in decoded:
                values = decoded[key]
            else:
                values = self._successors(key, rows) if key in self.observed else self._array(key).take(rows, 0)
            items[name] = torch.from_numpy(values)
        return items

    def shifted(self, index: Tensor, offsets: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        here = index.numpy()[:, None]
        episode, wanted = self._lasts.searchsorted(here), here + _steps(offsets)
        rows = np.minimum(np.maximum(wanted, self._firsts.take(episode)), self._lasts.take(episode))
        return torch.from_numpy(rows), torch.from_numpy(rows == wanted)

    def items_at(self, index: Tensor) -> dict[Key, Tensor]:
        return self.gather(index, self.keys)

    def column(self, key: Key) -> Tensor:
        """Return any but a successor's, whole."""
        return self._returns_to_go if key == schema.RETURN_TO_GO else self.columns[key]

    @cached_property
    def _returns_to_go(self) -> Tensor:
        """Each row's reward and all that follow, up to its episode's end or the next terminal."""
        rewards = self.columns[schema.REWARD].double()
        stops = self.last | self.columns[schema.TERMINAL][:, 0]
        totals = rewards.cumsum(0)
        return (totals[stops][stops.cumsum(0) - stops.long()] - totals + rewards).float()

    @cached_property
    def _records(self) -> np.ndarray:
        """A copy of the ids, rewards and flags, side by side. A whole row then misses the cache once for all."""
        fields = {name: self._array(key) for key, name in self._narrow.items()}
        layout = np.dtype([(name, array.dtype, array.shape[1:]) for name, array in fields.items()], align=True)
        return np.rec.fromarrays(list(fields.values()), layout).view(layout, np.ndarray)

    def _array(self, key: Key) -> np.ndarray:
        return self._arrays[key] if key in self._arrays else self.column(key).numpy()

    def _successors(self, key: Key, rows: np.ndarray) -> np.ndarray:
        key = self.observed[key]
        successors = self._array(key).take(rows + 1, 0, mode="clip")
        if (at_end := self._is_last.take(rows)).any():
            successors[at_end] = self.final_observations[key].numpy().take(self._lasts.searchsorted(rows[at_end]), 0)
        return successors

    def _decoded(self, rows: np.ndarray, keys: list[Key]) -> dict[Key, np.ndarray]:
        """Decode those of `keys` that have a decoder, all at once, since a frame and its successor share the work."""
        wanted = {
            key: (decoder, self.following(rows) if key in self.observed else rows)
            for key in keys
            if (decoder := self.decoders.get(self.observed.get(key, key))) and key not in self.lookups
        }
        return dict(zip(wanted, decode_frames(list(wanted.values())), strict=True))

    def following(self, rows: np.ndarray) -> np.ndarray:
        """Return the places of the rows' successors, if the episodes' final observations stand below all others."""
        return np.where(self._is_last[rows], len(self) + self._lasts.searchsorted(rows), rows + 1)

    def td_rows(self) -> Tensor:
        """Return the rows that have a TD target: those that are terminal or whose successor is known."""
        return (self.columns[schema.KNOWN] | self.columns[schema.TERMINAL])[:, 0].nonzero()[:, 0]

    def returns(self, discount: float = 1.0) -> Tensor:
        """Return each episode's summed reward."""
        rewards = self.columns[schema.REWARD][:, 0].double() * discount ** self.columns[schema.STEP].double()
        return rewards.new_zeros(self.episodes).index_add_(0, self.columns[schema.EPISODE], rewards)

    def fingerprint(self) -> str:
        """Return a hash of all that training reads. Checkpoints store it, so its recipe is part of their format."""
        digest = hashlib.sha256()
        cached = {schema.camera_key(name): frames.digest for name, frames in self.cameras.items() if frames.digest}
        observed = [key for key in self.final_observations if key not in cached]
        keys = (*observed, schema.ACTION, schema.REWARD, schema.TERMINAL, schema.KNOWN)
        columns = [self.columns[key] for key in keys if key in self.columns]
        for tensor in (*columns, self.last, *(self.final_observations[key] for key in observed)):
            digest.update(tensor.contiguous().numpy().data)
        digest.update(b"".join(cached.values()))
        return digest.hexdigest()


def _unpickled_table(
    columns: dict[Key, Any], last: np.ndarray, finals: dict[Key, Any], cameras: dict[str, Frames], rest: Any
) -> Table:
    pixels = {schema.camera_key(name): frames.pixels for name, frames in cameras.items()}
    return Table(
        TensorDict(columns | pixels, [len(last)]),
        last=torch.from_numpy(last),
        final_observations={key: torch.as_tensor(final) for key, final in finals.items()},
        cameras=cameras,
        **rest,
    )


class PaddedEpisodes(ReadOnlyStorage):
    """A table's episodes, each padded with zeros to the longest. `mask` is true on recorded steps."""

    def __init__(self, table: Table) -> None:
        self.lengths = table.ends - table.starts
        self.steps = torch.arange(int(self.lengths.max()))
        self.table = table
        super().__init__(table.starts)

    def __reduce__(self) -> tuple[Any, ...]:
        return PaddedEpisodes, (self.table,)

    def take(self, index: Tensor) -> TensorDict:
        mask = self.steps < self.lengths[index, None]
        episodes = self.table.get((self.table.starts[index, None] + self.steps) * mask)
        return episodes.masked_fill_(~mask, 0).set(schema.MASK, mask)
