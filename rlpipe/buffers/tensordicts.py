"""Read TensorDicts and replay buffers that have TorchRL's layout."""

import logging
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase, pad_sequence
from torch import Tensor
from torchrl.data import ReplayBuffer, TensorStorage

from rlpipe import schema
from rlpipe.buffers.storage import Batch
from rlpipe.data.episodes import PartialRecording
from rlpipe.errors import DataError
from rlpipe.formats import flat
from rlpipe.schema import Key, Recording
from rlpipe.torch_private import collated, oldest_position

log = logging.getLogger(__name__)

_EPISODE_KEYS = (schema.EPISODE, ("collector", "traj_ids"), "traj_ids", "traj_count")
_FLAGS = (schema.DONE, schema.TERMINATED, schema.TRUNCATED, schema.TERMINAL, schema.TIMEOUT, schema.KNOWN)
# These stand both at the root and under "next", as observations do.
_NOT_OBSERVED = {"done", "terminated", "truncated", "reward", "episode_reward", "success", "action_mask"}
_NOT_OBSERVED |= {"is_init", "step_count", "traj_count"}


class Steps(NamedTuple):
    """A TensorDict's steps along one axis, with each episode's together."""

    data: TensorDictBase
    positions: Tensor
    """Where each step stands in the flattened TensorDict."""
    starts: Tensor | None
    """Marks each episode's first step, where more than the done flags tell it."""


def steps_of(data: TensorDictBase, positions: Tensor | None = None) -> Steps:
    """Drop padding and group the steps by episode. The last axis of `positions` is time."""
    if -1 in data.shape:  # a lazy stack of episodes that differ in length
        data = pad_sequence([each.exclude(schema.MASK) for each in data.unbind(0)], return_mask="masks")
        data = data.set(schema.MASK, next(iter(data.pop("masks").values(True, True))))
    if not data.ndim or not data.numel():
        raise DataError(f"a TensorDict needs rows, but this has the batch size {list(data.batch_size)}. Set batch_size")
    positions = torch.arange(data.numel()).view(data.shape) if positions is None else positions
    steps = data.reshape(-1)
    lines = torch.arange(data.numel()) // positions.shape[-1] if data.ndim > 1 else None
    ids, positions = _per_step(steps, *_EPISODE_KEYS), positions.flatten()
    ids = lines if ids is None else ids[positions]
    if data.ndim > 1 and (recorded := _per_step(steps, schema.MASK, ("collector", "mask"))) is not None:
        ids, positions = ids[kept := recorded[positions].bool()], positions[kept]  # type: ignore[index]
    starts = None
    if ids is not None:
        _, firsts, inverse = np.unique(ids.numpy(), return_index=True, return_inverse=True)
        order = torch.from_numpy(firsts[inverse].argsort(kind="stable"))
        ids, positions = ids[order], positions[order]
        starts = ids.diff(prepend=ids[:1] - 1) != 0
    steps = steps[positions.to(steps.device or "cpu")]
    if (step := _per_step(steps, schema.STEP, "step_count")) is not None:
        starts = (step.diff(prepend=step[:1]) != 1) | (False if starts is None else starts)
    if (is_init := _per_step(steps, schema.IS_INIT)) is not None:
        starts = is_init.bool() | (False if starts is None else starts)
    return Steps(steps, positions, starts)


def steps_in(buffer: ReplayBuffer) -> Steps:
    """Return a buffer's stored steps from the oldest on, without its transform."""
    storage = buffer.storage
    if not len(buffer):
        raise DataError("the replay buffer is empty")
    data = storage[:] if isinstance(storage, TensorStorage) else collated(buffer, storage[: len(storage)])
    if not isinstance(data, TensorDictBase):
        raise DataError(f"the replay buffer must hold TensorDicts, but it holds a {type(data).__name__}")
    positions = torch.arange(data.numel()).view(data.shape).roll(-oldest_position(buffer), 0)
    return steps_of(data, positions.movedim(0, storage.ndim - 1))  # in a storage, time comes first


def row_columns(data: TensorDictBase) -> Batch:
    """Return steps under rlpipe's keys. A one-hot action becomes an index, and any other entry becomes an info."""
    leaves = {key: _on_host(value) for key, value in data.items(True, True) if isinstance(value, Tensor)}
    leaves = _outcomes_under_next(leaves)
    observed = [key for key in leaves if schema.within(key, schema.OBSERVATION) or key == "pixels"]
    if observed in ([], ["pixels"]):
        observed = [key for key in leaves if schema.next_key(key) in leaves and key not in _NOT_OBSERVED] or observed
    if missing := ["observation"] * (not observed) + [schema.ACTION] * (schema.ACTION not in leaves):
        raise DataError(f"the TensorDict has no {missing[0]!r}. It has: {', '.join(map(schema.name_of, leaves))}")
    columns: Batch = {}
    for key in observed:
        name = _observation_key(key, leaves[key], alone=len(observed) == 1)
        for here, there in ((key, name), (schema.next_key(key), schema.next_key(name))):
            if (value := leaves.pop(here, None)) is not None:
                columns[there] = _as_frames(value) if schema.within(name, schema.IMAGES) else value
    columns[schema.ACTION] = _as_action(leaves.pop(schema.ACTION))
    for key, value in leaves.items():
        if key in (schema.REWARD, schema.SUCCESS, schema.EPISODE, schema.STEP, *_FLAGS) or schema.within(key, "info"):
            columns[key] = value
        elif schema.next_key(key) not in (schema.SUCCESS, *_FLAGS) and key != "index":
            columns[(schema.INFO, *schema.parts(key))] = value
    if schema.TERMINATED in columns:
        columns.setdefault(schema.TERMINAL, columns[schema.TERMINATED])
    return columns


def recording_of(steps: Steps, metadata: dict[str, Any] | None = None) -> Recording:
    columns = {key: value.numpy() for key, value in row_columns(steps.data).items()}

    def group(prefix: Key) -> Any:
        depth = len(schema.parts(prefix))
        named = {"/".join(key[depth:]): columns[key] for key in columns if schema.within(key, prefix)}
        return columns.get(prefix, named or None)

    terminals, done = columns.get(schema.TERMINAL), columns.get(schema.DONE)
    timeouts = columns.get(schema.TIMEOUT, columns.get(schema.TRUNCATED))
    if done is not None and (terminals is not None or timeouts is not None):
        if terminals is None:
            terminals = np.logical_and(done, np.logical_not(timeouts))  # type: ignore[arg-type]
        unexplained = np.logical_and(done, np.logical_not(terminals))
        timeouts, done = unexplained if timeouts is None else np.logical_or(timeouts, unexplained), None
    lengths = None
    if steps.starts is not None:
        lengths = np.diff([0, *(np.flatnonzero(steps.starts[1:].numpy()) + 1), len(steps.data)]).tolist()
    own_rows = steps.data.get(schema.TERMINAL, None) is not None and schema.EPISODE in columns
    return PartialRecording(
        source="the given TensorDict",
        observations=group(schema.OBSERVATION),
        actions=columns[schema.ACTION],
        rewards=columns.get(schema.REWARD),
        terminals=terminals,
        timeouts=timeouts,
        dones=done,
        successes=columns.get(schema.SUCCESS),
        next_observations=group(schema.NEXT_OBSERVATION),
        known=columns.get(schema.KNOWN),
        infos={} if (infos := group(schema.INFO)) is None else infos,
        metadata=metadata or {},
        episode_lengths=lengths,
        terminal_resets=not own_rows,  # those may have a terminal inside an episode
    )


def readable(source: Any) -> Any:
    """Return a source, or a list of them, with each TensorDict and replay buffer turned into a `Recording`."""
    if isinstance(source, list | tuple):
        return [readable(each) for each in source]
    if isinstance(source, ReplayBuffer):
        if len(source.transform):
            log.warning("The replay buffer's stored rows are read without its transform")
        return recording_of(steps_in(source), getattr(source, "metadata", None))
    if isinstance(source, TensorDictBase) and _is_dict_of_arrays(source):
        return source.detach().cpu().numpy()
    return recording_of(steps_of(source)) if isinstance(source, TensorDictBase) else source


def _is_dict_of_arrays(data: TensorDictBase) -> bool:
    """Tell whether a TensorDict has all that a plain dict of arrays needs, under the names that such a dict may use."""
    keys = set(data.keys())
    has = {field for field, others in flat.NAMES.items() if keys & {field, *others}}
    complete = {"observations", "actions", "rewards"} <= has and bool(has & {"terminals", "dones"})
    return "next" not in keys and (complete and data.ndim < 2 or {"observations", "actions"} <= keys)  # noqa: RUF021


def _outcomes_under_next(leaves: Batch) -> Batch:
    """Move what a flat TensorDict says of a step's outcome. Beside one under "next", it describes the step before."""
    roots = ["reward"] * (schema.REWARD not in leaves)
    roots += [key[-1] for key in _FLAGS] * leaves.keys().isdisjoint(_FLAGS)

    def moved(key: Key) -> Key:
        if schema.within(key, "next_observation"):
            return (*schema.NEXT_OBSERVATION, *schema.parts(key)[1:])
        return schema.next_key(key) if key in roots else key

    return {moved(key): value for key, value in leaves.items()}


def _per_step(data: TensorDictBase, *keys: Key) -> Tensor | None:
    """Return the first of `keys` that holds one whole number per step."""
    found = (data.get(key, None) for key in keys)
    usable = (each for each in found if isinstance(each, Tensor) and each.numel() == len(data))
    return next((each.flatten().long().cpu() for each in usable), None)


def _on_host(value: Tensor) -> Tensor:
    return (value.float() if value.dtype == torch.bfloat16 else value).detach().cpu()


def _observation_key(key: Key, value: Tensor, *, alone: bool) -> Key:
    if key == "pixels" and value.ndim == 4 and 3 in (value.shape[1], value.shape[3]):
        return schema.camera_key("pixels")
    if key == schema.OBSERVATION:
        return key if alone else schema.STATE
    return key if schema.within(key, schema.OBSERVATION) else (schema.OBSERVATION, *schema.parts(key))


def _as_frames(frames: Tensor) -> Tensor:
    if frames.is_floating_point():  # as TorchRL's ToTensorImage gives them
        if frames.min() < 0 or frames.max() > 1:
            raise DataError("frames must be uint8, or floats from 0 to 1. A policy normalises them itself")
        frames = (frames * 255).round().to(torch.uint8)
    return frames if frames.shape[1] == 3 else frames.movedim(-1, 1)


def _as_action(action: Tensor) -> Tensor:
    whole = not action.is_floating_point() and action.ndim == 2 and action.shape[1] > 1
    one_hot = whole and action.min() == 0 and (action.sum(1) == 1).all()
    return action.long().argmax(1) if one_hot else action
