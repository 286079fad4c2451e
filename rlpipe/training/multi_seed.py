"""Train runs that differ only in their seeds, with one stacked update. Between updates each is an ordinary run."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from tqdm import tqdm

from rlpipe.errors import RlpipeError
from rlpipe.progress import progress_bar
from rlpipe.training.compile.tracing import Untraceable, UpdateMetrics
from rlpipe.training.meter import Diverged
from rlpipe.training.stacked_update import Stack
from rlpipe.training.trainer import Trainer, try_compiling


class Member:
    """A trainer of one offline phase. It takes over the state of PyTorch's generator, as its own from now on."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.shared = trainer.precision.generator
        self.generator = torch.Generator(trainer.precision.device).set_state(self.shared.get_state())
        self.hooks = ExitStack()
        self.error: Diverged | None = None

    @property
    def ending(self) -> bool:
        return self.error is not None or self.trainer.ending

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Let its hooks find its own random numbers, and keep its divergence from the others."""
        self.shared.set_state(self.generator.get_state())
        try:
            yield
        except Diverged as error:
            self.error = error
        self.generator.set_state(self.shared.get_state())

    def end(self) -> None:
        with self.hooks, self.alone():
            if self.error is None:
                self.trainer.close()


def train_multi_seed(members: Sequence[Member]) -> Generator[Member, None, None]:
    """Yield each member as it ends: finished, interrupted, or with an `error`."""
    lead = members[0].trainer
    with ExitStack() as exits:
        for member in members:
            member.trainer.signals = lead.signals
            with member.alone():
                member.trainer.start(exits.enter_context(member.hooks))
        places = [member for member in members if not member.ending]
        stack = _stack(places) if places else None
        exits.enter_context(lead.signals)
        first = min(member.trainer.step for member in members)
        progress = exits.enter_context(progress_bar("Training", total=lead.steps, initial=first, unit="update"))
        waiting = list(members)
        while waiting:
            for member in [member for member in waiting if member.ending]:
                waiting.remove(member)
                member.end()
                yield member
            if stack:
                _advance(stack, places, progress)


def _stack(members: Sequence[Member]) -> Stack:
    trainers, generators = [member.trainer for member in members], [member.generator for member in members]
    try:
        stack = Stack([trainer.updater for trainer in trainers], generators, trainers[0].phase.batches.example())
    except Untraceable as reason:
        raise RlpipeError(f"these seeds cannot be stacked: {reason}. Train them one at a time") from reason
    compiled = trainers[0].compile and try_compiling(lambda: stack.compile(capture=trainers[0].capture))
    for trainer in trainers:
        trainer.compiled = compiled
    return stack


def _advance(stack: Stack, members: Sequence[Member], progress: tqdm) -> None:
    """Update until a hook is due. Members that resumed from an earlier step than others catch up first."""
    live = {place: member for place, member in enumerate(members) if not member.ending}
    if not (steps := sorted({member.trainer.step for member in live.values()})):
        return
    moving = {place: member for place, member in live.items() if member.trainer.step == steps[0]}
    lead = next(iter(moving.values())).trainer
    readings, started = list[dict[int, UpdateMetrics]](), time.perf_counter()
    for place in moving:
        stack.load(place)
    for step in range(steps[0], min([lead.next_pause, *steps[1:]])):
        readings.append(stack.update([member.trainer.phase.batch(step) for member in members], step, moving))
        progress.update(max(0, step + 1 - progress.n))
        if lead.signals.requested:
            break
    for place, member in moving.items():
        stack.store(place)
        member.trainer.step += len(readings)
        with member.alone():
            member.trainer.meter.add([each[place] for each in readings], steps[0] + 1)
    seconds = time.perf_counter() - started
    for member in moving.values():
        member.trainer.count_time(phase := member.trainer.phase, seconds)
        if member.error is None:
            with member.alone():
                member.trainer.visit_due(phase)
