"""Train runs that differ only in their seeds, with one stacked update. Between updates each is an ordinary run."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from tqdm import tqdm

from rlpipe.errors import RlpipeError
from rlpipe.progress import progress_bar
from rlpipe.training.compile.compiler import Compiler
from rlpipe.training.compile.tracing import Untraceable, UpdateMetrics
from rlpipe.training.meter import Diverged
from rlpipe.training.stacked_update import MappedGraphs, StackedUpdate
from rlpipe.training.trainer import Trainer, try_compiling


class SeedTrainer:
    """One seed's trainer, with its own random generator, which starts as a copy of PyTorch's global one."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, trainer.stacked = trainer, True
        self.shared = trainer.precision.generator
        self.generator = torch.Generator(trainer.precision.device).set_state(self.shared.get_state())
        self.hooks = ExitStack()
        self.error: Diverged | None = None

    @property
    def ending(self) -> bool:
        return self.error is not None or self.trainer.ending

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Run a block with this seed's random state. If the seed diverges, record that and let the others go on."""
        self.shared.set_state(self.generator.get_state())
        try:
            yield
        except Diverged as error:
            self.error = error
        self.generator.set_state(self.shared.get_state())

    def end(self) -> None:
        with self.hooks, self.isolated():
            if self.error is None:
                self.trainer.close()


def train_multi_seed(seeds: Sequence[SeedTrainer]) -> Generator[SeedTrainer, None, None]:
    """Yield each seed as it ends: finished, interrupted, or with an `error`."""
    first_trainer = seeds[0].trainer
    with ExitStack() as exits:
        for seed in seeds:
            seed.trainer.signals = first_trainer.signals
            with seed.isolated():
                seed.trainer.start(exits.enter_context(seed.hooks))
        places = [seed for seed in seeds if not seed.ending]
        stacks = _stacks(places) if places else []
        exits.enter_context(first_trainer.signals)
        first = min(seed.trainer.step for seed in seeds)
        progress = exits.enter_context(
            progress_bar("Training", total=first_trainer.steps, initial=first, unit="update")
        )
        waiting = list(seeds)
        while waiting:
            for seed in [seed for seed in waiting if seed.ending]:
                waiting.remove(seed)
                seed.end()
                yield seed
            for stack, group in stacks:
                _advance(stack, group, progress)


def _stacks(seeds: Sequence[SeedTrainer]) -> list[tuple[StackedUpdate, Sequence[SeedTrainer]]]:
    first = seeds[0].trainer
    import os
    size = int(os.environ["G"])
    try:
        mapped = MappedGraphs(first.updater, first.phase.batches.example(), size)
    except Untraceable as reason:
        raise RlpipeError(f"these seeds cannot be stacked: {reason}. Train them one at a time") from reason
    groups = [seeds[start : start + size] for start in range(0, len(seeds), size)]
    stacks = [StackedUpdate(mapped, [s.trainer.updater for s in group], [s.generator for s in group]) for group in groups]
    compiler = Compiler(capture=first.capture)
    compiled = first.compile and try_compiling(lambda: [stack.compile(compiler) for stack in stacks])
    for seed in seeds:
        seed.trainer.compiled = compiled
    return list(zip(stacks, groups, strict=True))


def _advance(stack: StackedUpdate, seeds: Sequence[SeedTrainer], progress: tqdm) -> None:
    """Update until a hook is due. Seeds that resumed from an earlier step than others catch up first."""
    live = {place: seed for place, seed in enumerate(seeds) if not seed.ending}
    if not (steps := sorted({seed.trainer.step for seed in live.values()})):
        return
    moving = {place: seed for place, seed in live.items() if seed.trainer.step == steps[0]}
    first_trainer = next(iter(moving.values())).trainer
    metrics, started = list[dict[int, UpdateMetrics]](), time.perf_counter()
    for place, seed in moving.items():
        seed.trainer.updater.use_average(False)
        stack.load(place)
    for step in range(steps[0], min([first_trainer.next_pause, *steps[1:]])):
        metrics.append(stack.update([seed.trainer.phase.batch(step) for seed in seeds], step, moving))
        progress.update(max(0, step + 1 - progress.n))
        if first_trainer.signals.requested:
            break
    for place, seed in moving.items():
        stack.store(place)
        seed.trainer.step += len(metrics)
        with seed.isolated():
            seed.trainer.meter.add([each[place] for each in metrics], steps[0] + 1)
    seconds = time.perf_counter() - started
    for seed in moving.values():
        seed.trainer.count_time(phase := seed.trainer.phase, seconds)
        if seed.error is None:
            with seed.isolated():
                seed.trainer.visit_due(phase)
