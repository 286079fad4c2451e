"""Train runs that differ only in their seeds, with one stacked update. Between updates each is an ordinary run."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import count

import torch
from tqdm import tqdm

from rlpipe.buffers.storage import Batch
from rlpipe.errors import RlpipeError
from rlpipe.progress import progress_bar
from rlpipe.training.compile.tracing import Untraceable
from rlpipe.training.meter import Diverged
from rlpipe.training.parallel_stacks import ParallelStacks, division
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
        stacks = None if all(seed.ending for seed in seeds) else exits.enter_context(closing(_stacks(seeds)))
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
            if stacks:
                _advance(stacks, seeds, progress)


def _stacks(seeds: Sequence[SeedTrainer]) -> ParallelStacks:
    """Stack the seeds that have ended too, so that a resumed group is divided, and rounds, as it did before."""
    live = [seed.trainer for seed in seeds if not seed.ending]
    first = live[0]
    updaters, generators = [seed.trainer.updater for seed in seeds], [seed.generator for seed in seeds]
    workers, size = 1, len(seeds)
    # An eager update spends much of its time in Python, and a sampler with state may be shared between the seeds.
    independent = first.phase.sampler.stateless and not first.phase.batches.uses_torch_rng
    if first.compile and first.updater.done.is_cpu and independent:
        workers, size = division(size, torch.get_num_threads(), sum(each.nbytes for each in first.updater.tensors()))
    try:
        stacks = ParallelStacks(updaters, generators, first.phase.batches.example(), workers, size)
    except Untraceable as reason:
        raise RlpipeError(f"these seeds cannot be stacked: {reason}. Train them one at a time") from reason
    compiled = first.compile and try_compiling(lambda: stacks.compile(capture=first.capture))
    for trainer in live:
        trainer.compiled = compiled
    return stacks


def _advance(stacks: ParallelStacks, seeds: Sequence[SeedTrainer], progress: tqdm) -> None:
    """Update until a hook is due. Seeds that resumed from an earlier step than others catch up first."""
    live = {place: seed for place, seed in enumerate(seeds) if not seed.ending}
    if not (steps := sorted({seed.trainer.step for seed in live.values()})):
        return
    moving = {place: seed for place, seed in live.items() if seed.trainer.step == steps[0]}
    first_trainer, started = next(iter(moving.values())).trainer, time.perf_counter()
    stretch, made = range(steps[0], min([first_trainer.next_pause, *steps[1:]])), count(1)

    def batch(place: int, step: int) -> Batch:
        return seeds[place].trainer.phase.batch(step)

    def goes_on() -> bool:
        progress.update(max(0, stretch.start + next(made) * stacks.size // len(seeds) - progress.n))
        return not first_trainer.signals.requested

    for seed in moving.values():
        seed.trainer.updater.use_average(False)
    for place, metrics in stacks.update(moving, stretch, batch, goes_on).items():
        progress.update(max(0, stretch.start + len(metrics) - progress.n))
        seeds[place].trainer.step += len(metrics)
        with seeds[place].isolated():
            seeds[place].trainer.meter.add(metrics, steps[0] + 1)
    seconds = time.perf_counter() - started
    for seed in moving.values():
        seed.trainer.count_time(phase := seed.trainer.phase, seconds)
        if seed.error is None:
            with seed.isolated():
                seed.trainer.visit_due(phase)
