"""The training loop on one of several ranks. The updater averages the gradients; this keeps the ranks in step."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import numpy as np
import torch

from rlpipe.torch_private import foreach_copy_
from rlpipe.training.compile import cuda_graph
from rlpipe.training.compile.tracing import UpdateMetrics
from rlpipe.training.distributed import RankLost, detecting_lost_ranks
from rlpipe.training.phases import Phase
from rlpipe.training.trainer import Trainer

# A signal waits for the next synchronisation, and torchrun allows 30 s for saving.
_SECONDS_BETWEEN_SYNCS = 5


class DistributedTrainer(Trainer):
    lost = False

    @property
    def interrupted(self) -> bool:
        return super().interrupted or (self.lost and not self.finished)

    def start(self, exits: ExitStack) -> None:
        exits.callback(cuda_graph.free_all)
        super().start(exits)
        self._synchronise()
        self.ranks.broadcast_from_main(self.updater.tensors())

    def _compile(self) -> bool:
        if not (compiled := all(self.ranks.all_gather_object(super()._compile()))):
            self.updater.graphs = {}  # the two paths round differently, and the weights would drift apart
        return compiled

    def _train(self) -> None:
        try:
            while (last := self._synchronise()) > self.step:
                with self._rolling_back(), detecting_lost_ranks(in_graph=True) if self.compiled else nullcontext():
                    self._advance(phase := self.phase, last)
                self.visit_due(phase)
        except RankLost:
            self.lost = True
            if self.precision.device.type == "cpu":
                self.close()
            raise

    def _update(self, phase: Phase) -> UpdateMetrics:
        if not self.ranks.is_main:
            # Noise that follows from the step needs no place in the main rank's checkpoint.
            seed = np.random.SeedSequence((self.seed, self.ranks.rank, self.step)).generate_state(1)[0]
            self.precision.generator.manual_seed(int(seed))
        return super()._update(phase)

    def _breaks_off(self) -> bool:
        return False

    def _synchronise(self) -> int:
        """Share any stop or signal, and return the step to pause at next. It is this one if the run ends."""
        rate = self.step / self.seconds_updating if self.seconds_updating else 0
        pause = min(self.next_pause, self.step + max(1, int(rate * _SECONDS_BETWEEN_SYNCS)))
        reports = self.ranks.all_gather_object(
            (self.step if self.ending else pause, self.stopped, self.signals.received[:1])
        )
        for _, stopped, signals in reports:
            self.stopped |= stopped
            if signals and not self.signals.requested:
                self.signals(signals[0], None)
        return min(pause for pause, _, _ in reports)

    @contextmanager
    def _rolling_back(self) -> Iterator[None]:
        """Roll the main rank back to the last synchronisation if a rank is lost, since that update is half done.

        On a GPU it waits in NCCL until it is killed, and there is nothing to save.
        """
        if not self.ranks.is_main or self.precision.device.type != "cpu":
            yield
            return
        tensors = [tensor.detach() for tensor in self.updater.tensors()]
        saved, step, rng = [tensor.clone() for tensor in tensors], self.step, torch.get_rng_state()
        phase = copy.deepcopy(self.phase.state_dict())
        try:
            yield
        except RankLost:
            foreach_copy_(tensors, saved)
            torch.set_rng_state(rng)
            self.step = step
            self.phase.load_state_dict(phase)
            self.meter.read()  # it holds updates that are undone
            raise
