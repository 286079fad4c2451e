"""Update several agents at once, by mapping one agent's traced update over their stacked tensors.

Everything in that update is thereby per agent: clipping, optimiser state, metrics and pure hooks.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from rlpipe.buffers.storage import Batch
from rlpipe.torch_private import FOREACH_PREFIX, foreach_copy_
from rlpipe.training.compile.compiler import Compiler
from rlpipe.training.compile.tracing import Untraceable, Update, UpdateMetrics, traced
from rlpipe.training.optimizer import flush
from rlpipe.training.updater import Due, Updater

aten = torch.ops.aten

_DRAWS = {
    aten.rand: Tensor.uniform_,
    aten.rand_like: Tensor.uniform_,
    aten.randn: Tensor.normal_,
    aten.randn_like: Tensor.normal_,
}


class MappedGraphs:
    """An updater's traced graphs, mapped over a group of agents. Every group of that size can use them.

    Args:
        batch: An example for one agent.
    """

    def __init__(self, updater: Updater, batch: Batch, agents: int) -> None:
        self.keys = list(batch)
        self.names: dict[Due, tuple[str, ...]] = {}
        self.draws: dict[Due, list[Callable[..., Any]]] = {}
        self.examples: dict[Due, list[Tensor]] = {}
        """The stacked batch, and then the stacked random numbers."""
        self.graphs: dict[Due, fx.GraphModule] = {}
        state, rows = (
            [torch.stack([each.detach()] * agents) for each in own] for own in (updater.tensors(), batch.values())
        )
        for due, (graph, self.names[due]) in updater.traces(batch).items():
            self.draws[due] = [_DRAWS[node.target.overloadpacket] for node in _random_nodes(graph)]
            noises = [node.meta["val"] for node in _random_nodes(graph)]
            self.examples[due] = rows + [state[0].new_zeros(agents, *each.shape, dtype=each.dtype) for each in noises]
            self.graphs[due] = traced(_mapped(graph), state, self.examples[due])


class StackedUpdate:
    """Updates stacked copies of the agents' tensors. `load` an agent before its updates, and `store` it afterwards.

    Args:
        generators: One per agent, so that each gets the noise that it would get if it trained alone.
    """

    def __init__(
        self, mapped: MappedGraphs, updaters: Sequence[Updater], generators: Sequence[torch.Generator]
    ) -> None:
        self.mapped = mapped
        self.first = updaters[0]
        self.generators = generators
        self.own = [[tensor.detach() for tensor in updater.tensors()] for updater in updaters]
        self.state = [torch.stack(tensors) for tensors in zip(*self.own, strict=True)]
        self.done = self.state[0]
        stacked = dict(zip(map(id, self.first.tensors()), self.state, strict=True))
        self.moments = [stacked[id(moment)] for moment in self.first.moments]
        self.noises = {due: [each.clone() for each in own[len(mapped.keys) :]] for due, own in mapped.examples.items()}
        self.compiled: dict[Due, Update] = {}

    def compile(self, compiler: Compiler) -> None:
        """Compile the update. If Inductor fails, raise `Untraceable` and stay uncompiled."""
        graphs, examples = self.mapped.graphs, self.mapped.examples
        self.compiled = {due: compiler(graph, self.state, examples[due]) for due, graph in graphs.items()}

    def load(self, agent: int) -> None:
        foreach_copy_([tensor[agent] for tensor in self.state], self.own[agent])

    def store(self, agent: int) -> None:
        foreach_copy_(self.own[agent], [tensor[agent] for tensor in self.state])

    @torch.no_grad()
    def update(self, batches: Sequence[Batch], step: int, agents: Iterable[int]) -> dict[int, UpdateMetrics]:
        """Make the update that follows `step` earlier ones. Results other than those of `agents` are discarded."""
        due, agents, mapped = self.first.due(step), list(agents), self.mapped
        self.done.fill_(step)
        flush(self.moments, step)
        noises = self.noises[due]
        for draw, noise in zip(mapped.draws[due], noises, strict=True):
            for agent in agents:
                draw(noise[agent], generator=self.generators[agent])
        inputs = [*(torch.stack([batch[key] for batch in batches]) for key in mapped.keys), *noises]
        results = self.compiled[due](inputs) if self.compiled else mapped.graphs[due](*self.state, *inputs)
        values, priorities = (stacked.unbind() for stacked in results)
        return {agent: UpdateMetrics(mapped.names[due], values[agent], priorities[agent]) for agent in agents}


def _random_nodes(graph: fx.GraphModule) -> list[Any]:
    seeded = torch.Tag.nondeterministic_seeded
    nodes: list[Any] = [node for node in graph.graph.nodes if seeded in getattr(node.target, "tags", ())]
    if others := [node.target for node in nodes if node.target.overloadpacket not in _DRAWS]:
        raise Untraceable(f"it draws noise with {others[0]}, not with torch.rand or torch.randn")
    return nodes


def _mapped(graph: fx.GraphModule) -> Callable[..., Any]:
    """Return `graph` as a function of its stacked inputs, and then of its stacked random numbers."""
    inputs = [*graph.graph.find_nodes(op="placeholder"), *_random_nodes(graph)]
    return torch.vmap(lambda *tensors: _Mappable(graph).run(initial_env=dict(zip(inputs, tensors, strict=True))))


class _Mappable(fx.Interpreter):
    """Spells out the operators on lists of tensors, for which `vmap` has no rule."""

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (name := target.__name__.partition(".")[0]).startswith(FOREACH_PREFIX):
            return target(*args, **kwargs)
        single = name.removeprefix(FOREACH_PREFIX).removesuffix("_")
        function = _addcmul if single == "addcmul" else getattr(torch, single)
        results = [
            function(*(part[place] if isinstance(part, list) else part for part in args), **kwargs)
            for place in range(len(args[0]))
        ]
        return [old.copy_(new) for old, new in zip(args[0], results, strict=True)] if name.endswith("_") else results


def _addcmul(base: Tensor, first: Tensor, second: Tensor, value: float = 1) -> Tensor:
    return torch.addcmul(base, first, second, value=value)
