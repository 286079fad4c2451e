"""Trace a whole update, with its backward passes and optimiser steps, into one graph, and compile that."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from rlpipe.schema import Key
from rlpipe.torch_private import sharing_one_fake_mode

Update = Callable[[list[Tensor]], Sequence[Tensor]]
"""Maps a graph's inputs, other than the state, to its results."""


class UpdateMetrics(NamedTuple):
    """One update's metrics, still on the device."""

    names: tuple[str, ...]
    values: Tensor
    priorities: Tensor
    """One per row of the batch, or none at all."""


class Untraceable(Exception):
    """The update must run eagerly. The message says why."""


def trace_update(
    update: Callable[[dict[Key, Tensor]], UpdateMetrics], state: list[Tensor], batch: dict[Key, Tensor]
) -> tuple[GraphModule, tuple[str, ...]]:
    """Return a graph from `state` and the batch to the metrics and priorities, and the metrics' names."""
    names: tuple[str, ...] = ()

    # The tracer knows its inputs by identity, so modules reach `state` through their own attributes.
    def flat(*tensors: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal names
        names, values, priorities = update(dict(zip(batch, tensors[len(state) :], strict=True)))
        return values, priorities

    return traced(flat, state, list(batch.values())), names


def traced(function: Callable[..., Any], state: list[Tensor], inputs: list[Tensor]) -> GraphModule:
    """Trace `function(*state, *inputs)`, which may change the tensors in `state`. They are left as they were."""
    with restoring(state), _as_untraceable("it cannot be traced"), sharing_one_fake_mode():
        graph = make_fx(function)(*state, *inputs)
        graph.graph.eliminate_dead_code()
        graph.recompile()
    _refuse_stale_views(graph, state)
    return graph


def lowered(graph: GraphModule, state: list[Tensor], inputs: list[Tensor], lower: Callable[..., Any]) -> Update:
    """Compile a traced graph, for the detached tensors in `state`."""
    with restoring(state), _as_untraceable("Inductor failed"), torch.no_grad():
        compiled = lower(graph, [*state, *inputs])
    return lambda batch: compiled(state + batch)


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0][:200]


def _refuse_stale_views(graph: GraphModule, state: list[Tensor]) -> None:
    """Refuse views of weights that were made before tracing. They enter the graph as constants, and go stale."""
    storages = {tensor.untyped_storage().data_ptr() for tensor in state}
    for node in graph.graph.find_nodes(op="get_attr"):
        constant = getattr(graph, node.target)
        if isinstance(constant, Tensor) and constant.untyped_storage().data_ptr() in storages:
            raise Untraceable("the loss keeps views of its weights, which a graph would freeze")


@contextmanager
def restoring(tensors: list[Tensor]) -> Iterator[None]:
    """Restore `tensors` and the random state afterwards, since tracing runs the update for real."""
    tensors = [tensor.detach() for tensor in tensors]
    saved = [tensor.clone() for tensor in tensors]
    try:
        with torch.random.fork_rng({tensor.device for tensor in tensors if tensor.is_cuda}):
            yield
    finally:
        for tensor, old in zip(tensors, saved, strict=True):
            tensor.copy_(old)


@contextmanager
def _as_untraceable(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # an error of the loss's own comes up again in the first eager update
        raise Untraceable(f"{what} ({first_line(error)})") from error
