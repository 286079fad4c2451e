"""The training loop. It knows no algorithm and no format; logging, evaluation and checkpoints are hooks."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torchrl.checkpoint import GlobalRNGState

from rlpipe.objectives import Objective
from rlpipe.policies.profile import Profile
from rlpipe.progress import progress_bar
from rlpipe.training.compile.tracing import Untraceable, UpdateMetrics
from rlpipe.training.distributed import Ranks
from rlpipe.training.hook import ClosingHook, Hook
from rlpipe.training.meter import Meter
from rlpipe.training.phases import Phase
from rlpipe.training.precision import Precision
from rlpipe.training.signals import Signals
from rlpipe.training.updater import OptimizerOverrides, Updater

log = logging.getLogger(__name__)

# The most updates between two checks of the losses, each of which waits for the device.
_LONGEST_STRETCH = 100


class Trainer:
    def __init__(
        self,
        objective: Objective,
        phases: Sequence[Phase],
        precision: Precision,
        *,
        profile: Profile | None = None,
        seed: int = 0,
        overrides: OptimizerOverrides = OptimizerOverrides(),
        compile: bool = False,
        capture: bool = False,
        hooks: Sequence[Hook] = (),
        ranks: Ranks = Ranks(),
    ) -> None:
        self.objective = objective
        self.profile = profile
        self.seed = seed
        self.stacked = False
        self.phases = phases
        self.batch_size = phases[0].batches.size
        self.precision = precision
        self.steps = phases[-1].end
        self.compile = compile
        self.capture = capture
        self.ranks, self.rank = ranks, ranks.rank
        self.hooks = list(hooks)
        self.updater = Updater(objective, precision, steps=self.steps, overrides=overrides, hooks=hooks, ranks=ranks)
        self.visited: list[Hook] = []
        self.meter = Meter()
        self.step = 0
        self.seconds_updating = 0.0
        self.compiled = False
        self.stopped = False
        self.signals = Signals()

    def stop(self) -> None:
        """Finish the run at this step: evaluate, log and save as after the last one."""
        self.stopped = True

    @property
    def phase(self) -> Phase:
        """The phase that the next update belongs to."""
        return next((phase for phase in self.phases if self.step < phase.end), self.phases[-1])

    @property
    def finished(self) -> bool:
        return self.stopped or self.step >= self.steps

    @property
    def interrupted(self) -> bool:
        """SIGTERM or Ctrl-C came before the end. Hooks get one more call, and should be quick."""
        return self.signals.requested and not self.finished

    @property
    def ending(self) -> bool:
        return self.finished or self.signals.requested

    @property
    def position(self) -> str:
        """The start of a message about this step."""
        return f"Seed {self.seed}, step {self.step:,}" if self.stacked else f"Step {self.step:,}"

    @property
    def next_pause(self) -> int:
        """The next step at which a hook is due, the phase ends or the losses are checked."""
        waits = [hook.every - self.step % hook.every for hook in self.hooks if hook.every]
        return self.step + min(_LONGEST_STRETCH, self.phase.end - self.step, *waits)

    def run(self) -> None:
        with ExitStack() as exits:
            self.start(exits)
            if not self.finished:
                self.compiled = self.compile and self._compile()
            exits.enter_context(self.signals)
            bar = progress_bar("Training", total=self.steps, initial=self.step, unit="update", disable=self.rank > 0)
            with bar as self.progress:
                self._train()
            self.close()

    def start(self, exits: ExitStack) -> None:
        if self.updater.average and not self.step:  # pretrained weights come after the updater is made
            self.updater.average.restart()
        for hook in self.hooks:
            hook.on_start(self)
            exits.callback(hook.on_end, self)
        self.objective.train()

    def visit_due(self, phase: Phase) -> None:
        """Call the hooks that are due after updates in `phase`. At the run's end, `close` does."""
        due = [hook for hook in self.hooks if hook.every and (self.step % hook.every == 0 or self.step == phase.end)]
        self.visited = [] if self.ending else due
        self._visit(self.visited)

    def close(self) -> None:
        # A stop or a signal may have come while hooks were running. Those have already run at this step.
        self._visit([hook for hook in self.hooks if hook not in self.visited or isinstance(hook, ClosingHook)])

    def count_time(self, phase: Phase, seconds: float, *, preparing: float = 0.0) -> None:
        phase.seconds += seconds
        self.meter.seconds += seconds - preparing
        self.seconds_updating += seconds - preparing

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "seconds_updating": self.seconds_updating,
            "compiled": self.compiled,
            "objective": self.objective.state_dict(),
            "updater": self.updater.state_dict(),
            "meter": self.meter.state_dict(),
            "phases": {phase.name: phase.state_dict() for phase in self.phases if phase.begun},
            "rng": GlobalRNGState().state_dict(),
            "hooks": {name: hook.state_dict() for name, hook in self._named_hooks().items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.seconds_updating, self.compiled = state["step"], state["seconds_updating"], state["compiled"]
        self.objective.load_state_dict(state["objective"])
        self.updater.load_state_dict(state["updater"])
        if "meter" in state:  # earlier releases kept none
            self.meter.load_state_dict(state["meter"])
        for phase in self.phases:
            if phase.name in state["phases"]:
                phase.load_state_dict(state["phases"][phase.name])
        rng = dict(state["rng"])
        for kind in {"cuda", "mps", "xpu"} - {self.precision.device.type}:  # the run may have moved to another machine
            rng.pop(f"torch_{kind}", None)
        if "torch_cuda" in rng:
            rng["torch_cuda"] = rng["torch_cuda"][: torch.cuda.device_count()]
        GlobalRNGState().load_state_dict(rng)
        for name, hook in self._named_hooks().items():
            if name in state["hooks"]:
                hook.load_state_dict(state["hooks"][name])

    def _compile(self) -> bool:
        return try_compiling(lambda: self.updater.compile(self.phase.batches.example(), capture=self.capture))

    def _train(self) -> None:
        while not self.ending:
            self._advance(phase := self.phase, self.next_pause)
            self.visit_due(phase)

    def _advance(self, phase: Phase, last: int) -> None:
        first = self.step + 1
        metrics, preparing, started = [], 0.0, time.perf_counter()
        try:
            while self.step < last and not self._breaks_off():
                if not phase.ready(self.step):
                    preparing -= time.perf_counter()
                    phase.prepare()
                    preparing += time.perf_counter()
                    continue
                metrics.append(self._update(phase))
                self.step += 1
                self.progress.update()
        finally:  # a loss that diverged is the better explanation of an action that did
            if metrics:
                self.meter.add(metrics, first)
        self.count_time(phase, time.perf_counter() - started, preparing=preparing)

    def _update(self, phase: Phase) -> UpdateMetrics:
        metrics = self.updater.update(phase.batch(self.step), self.step)
        if len(metrics.priorities):
            phase.batches.update_priorities(self.ranks.joined(metrics.priorities))
        return metrics

    def _breaks_off(self) -> bool:
        return self.signals.requested

    def _visit(self, due: Sequence[Hook]) -> None:
        if due or self.ending:
            self.updater.use_average(True)
        if metrics := {name: value for hook in due for name, value in hook.measure(self).items()}:
            for hook in self.hooks:
                hook.on_metrics(self, {"step": self.step, **metrics})
        for hook in due:
            hook.after_updates(self)

    def _named_hooks(self) -> dict[str, Hook]:
        named: dict[str, Hook] = {}
        for hook in self.hooks:
            name = type(hook).__name__
            while name in named:
                name += "+"
            named[name] = hook
        return named


def try_compiling(compile: Callable[[], None]) -> bool:
    started = time.perf_counter()
    try:
        compile()
    except Untraceable as reason:
        log.warning("Running eager instead: %s", reason)
        return False
    log.info("The compiled update is ready after %.0f s", time.perf_counter() - started)
    return True
