"""Divide agents into stacks, and update several stacks at once, each on cores of its own.

Cores that share one update wait for each other, and pass every tensor back and forth between their caches.
"""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from rlpipe.buffers.storage import Batch
from rlpipe.threads import using_threads
from rlpipe.training.compile.compiler import Compiler
from rlpipe.training.compile.tracing import UpdateMetrics
from rlpipe.training.stacked_update import MappedGraphs, StackedUpdate
from rlpipe.training.updater import Updater

_BYTES_PER_THREAD = 2**21
"""Weights and moments beyond this would not stay in a core's cache from one update to the next."""

Metrics = dict[int, list[UpdateMetrics]]


def division(agents: int, threads: int, agent_bytes: int) -> tuple[int, int]:
    """Return how many stacks should run at once on a CPU, and how many agents each should have."""
    workers = max(count for count in _divisors(agents) if threads % count <= threads / 4)  # few threads stay idle
    room = _BYTES_PER_THREAD * (threads // workers) // agent_bytes
    return workers, max(size for size in _divisors(agents // workers) if size <= max(room, 1))


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if not number % each]


class ParallelStacks:
    """Has stacks of `size` agents, and runs `workers` of them at once. An agent's number is its place in `updaters`."""

    def __init__(
        self, updaters: Sequence[Updater], generators: Sequence[torch.Generator], batch: Batch, workers: int, size: int
    ) -> None:
        mapped = MappedGraphs(updaters[0], batch, size)
        parts = [slice(start, start + size) for start in range(0, len(updaters), size)]
        self.stacks = [StackedUpdate(mapped, updaters[part], generators[part]) for part in parts]
        self.size, self.threads = size, torch.get_num_threads() // workers
        # Asking for the number of threads makes a new Python thread adopt it.
        self.pool = ThreadPoolExecutor(workers, initializer=torch.get_num_threads) if workers > 1 else None
        self.closed = False

    def compile(self, *, capture: bool) -> None:
        compiler = Compiler(capture=capture, threaded=self.pool is not None)
        with using_threads(self.threads):
            for stack in self.stacks:
                stack.compile(compiler)

    def update(
        self, agents: Collection[int], steps: range, batch: Callable[[int, int], Batch], goes_on: Callable[[], bool]
    ) -> Metrics:
        """Update `agents`, and return each one's metrics. `batch` takes an agent and a step.

        After each update of a stack, `goes_on` may end it early.
        """

        def advance(number: int) -> Metrics:
            stack, members = self.stacks[number], range(number * self.size, (number + 1) * self.size)
            moving = {place: agent for place, agent in enumerate(members) if agent in agents}
            metrics = []
            for place in moving:
                stack.load(place)
            for step in steps:
                metrics.append(stack.update([batch(agent, step) for agent in members], step, moving))
                if not goes_on() or self.closed:
                    break
            for place in moving:
                stack.store(place)
            return {agent: [each[place] for each in metrics] for place, agent in moving.items()}

        with using_threads(self.threads):
            found = (self.pool.map if self.pool else map)(advance, sorted({agent // self.size for agent in agents}))
            return {agent: metrics for each in found for agent, metrics in each.items()}

    def close(self) -> None:
        self.closed = True
        if self.pool:
            self.pool.shutdown(cancel_futures=True)
