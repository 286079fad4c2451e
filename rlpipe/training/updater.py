"""Carries out an objective's stages. AMP, averaging over ranks, clipping and optimiser state live here, once."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, product
from typing import Any, TypeVar

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.fx import GraphModule

from rlpipe.buffers.storage import Batch
from rlpipe.objectives import Descend, Objective, Track, losses
from rlpipe.schema import PRIORITY, Key
from rlpipe.torch_private import foreach_lerp_, foreach_norm, has_python_hooks
from rlpipe.training.averaging import WeightAverage
from rlpipe.training.compile.compiler import Compiler
from rlpipe.training.compile.tracing import Untraceable, Update, UpdateMetrics, trace_update
from rlpipe.training.distributed import Ranks
from rlpipe.training.hook import Hook, Tensors, acts_inside_the_update
from rlpipe.training.optimizer import AdamState, flush
from rlpipe.training.precision import LossScaler, Precision

Due = tuple[int, ...]
Value = TypeVar("Value")

# The share of a schedule that a restart goes back through. At its full rate, an actor can lose what it has learned.
_REPEATED = 0.25


@dataclass(frozen=True)
class OptimizerOverrides:
    """Settings that, where given, replace those of every stage."""

    clip: float | None = None
    schedule: str | None = None
    warmup: int | None = None
    restart_at: int | None = None
    """The schedules end after this many updates. In the rest of the run, the rates rise a little and fall again."""
    ema: float | None = None
    """The decay of a moving average of all trained weights."""


class Updater:
    def __init__(
        self,
        objective: Objective,
        precision: Precision,
        *,
        steps: int,
        overrides: OptimizerOverrides = OptimizerOverrides(),
        hooks: Sequence[Hook] = (),
        ranks: Ranks = Ranks(),
    ) -> None:
        self.objective = objective.to(precision.device)
        self.precision = precision
        self.overrides = overrides
        self.ranks = ranks
        self.hooks = [hook for hook in hooks if acts_inside_the_update(hook)]
        self.stages = objective.stages()
        self.names = {id(item): name for name, item in (*objective.named_modules(), *objective.named_parameters())}
        self.optimizers = {
            number: self._optimizers(stage) for number, stage in enumerate(self.stages) if isinstance(stage, Descend)
        }
        self.moments = [moment for _, state in self._named_optimizers() for moment in (*state.means, *state.squares)]
        stepped = _unique([tensor for _, state in self._named_optimizers() for tensor in state.parameters])
        self.average = WeightAverage(stepped, overrides.ema) if overrides.ema else None
        self.scaler = LossScaler().to(precision.device) if precision.dtype == torch.float16 else None
        # Tensors, so that one graph serves every step and every length of run.
        self.done = torch.tensor(0, device=precision.device)
        self.total = torch.tensor(overrides.restart_at or steps, device=precision.device)
        self.steps = steps
        self.graphs: dict[Due, tuple[Update, tuple[str, ...]]] = {}
        self.keys: list[Key] = []

    def update(self, batch: Batch, step: int) -> UpdateMetrics:
        """Make the update that follows `step` earlier ones. The batch is on the device."""
        self.use_average(False)
        self.done.fill_(self._place_in_schedules(step))
        flush(self.moments, step)
        if not self.graphs:
            return self._run(self.due(step), batch)
        graph, names = self.graphs[self.due(step)]
        return UpdateMetrics(names, *graph([batch[key] for key in self.keys]))

    def use_average(self, wanted: bool) -> None:
        """Give the objective the averaged weights, if the run has any, or else the trained ones."""
        if self.average:
            self.average.use(wanted)

    def compile(self, batch: Batch, *, capture: bool = False) -> None:
        """Compile one graph per set of due stages, or raise `Untraceable` and stay eager."""
        state, inputs = [tensor.detach() for tensor in self.tensors()], list(batch.values())
        # `torch.compile` runs the update to compile it, and one rank alone would wait forever in the all-reduce.
        compiler = Compiler(capture=capture, fall_back=self.ranks.world_size == 1)
        traces = self.traces(batch)
        self.graphs = {due: (compiler(graph, state, inputs), names) for due, (graph, names) in traces.items()}
        self.keys = list(batch)

    def traces(self, batch: Batch) -> dict[Due, tuple[GraphModule, tuple[str, ...]]]:
        """Return the traced graph and its metrics' names, for each set of stages that are due together."""
        for hook in self.hooks:
            if not hook.pure:
                raise Untraceable(f"the hook {type(hook).__name__} acts inside the update and is not marked pure")
        for name, module in self.objective.named_modules():
            if has_python_hooks(module):
                raise Untraceable(f"the module {name!r} has a Python hook")
        period = math.lcm(*(stage.every for stage in self.stages))
        return {
            due: trace_update(partial(self._run, due), self.tensors(), batch)
            for due in sorted({self.due(step) for step in range(period)})
        }

    def tensors(self) -> list[Tensor]:
        """Return every tensor that an update reads or changes, except its batch. `done` comes first."""
        state = [self.done, self.total, *self.objective.parameters(), *self.objective.buffers(), *self._learned()]
        return _unique([*state, *(self.scaler.buffers() if self.scaler else ())])

    def state_dict(self) -> dict[str, Any]:
        scaler = self.scaler.state_dict() if self.scaler else None
        optimizers = {name: state.tensors() for name, state in self._named_optimizers()}
        return {"optimizers": optimizers, "scaler": scaler} | (
            {"average": self.average.state_dict()} if self.average else {}
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, optimizer in self._named_optimizers():
            for tensor, saved in zip(optimizer.tensors(), state["optimizers"][name], strict=True):
                tensor.copy_(saved)
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if self.average:
            self.average.load_state_dict(state["average"])

    def due(self, step: int) -> Due:
        return tuple(number for number, stage in enumerate(self.stages) if (step + 1) % stage.every == 0)

    def _place_in_schedules(self, step: int) -> int:
        """Return the update whose learning rates `step` gets. After a restart, that goes back and then forward."""
        if (restart := self.overrides.restart_at) is None or step < restart:
            return step
        warmup = max((state.settings.warmup for _, state in self._named_optimizers()), default=0)
        end, progress = max(restart or self.steps, warmup), (step - restart) / (self.steps - restart)
        return end - round(_REPEATED * (end - warmup) * (1 - abs(1 - 2 * progress)))

    def _run(self, due: Due, batch: Batch) -> UpdateMetrics:
        parts = max(stage.repeats for stage in self.stages)
        rows = [_part(batch, part, parts) for part in range(parts)]
        metrics: Tensors = {}
        priorities = self.done.new_empty(0)
        finite = torch.ones_like(self.done, dtype=torch.bool)
        before = [(tensor, tensor.detach().clone()) for tensor in self._learned()] if self.scaler else []
        for number, turn in self._turns(due):
            stage = self.stages[number]
            if isinstance(stage, Descend):
                own, finite = self._descend(stage, self.optimizers[number], rows[turn], finite)
                if turn < stage.repeats - 1:
                    continue  # the last turn's metrics stand for all
                priorities = own.pop(PRIORITY, priorities)
                metrics |= {f"{name}/{number}" if name in metrics else name: value for name, value in own.items()}
            else:
                with torch.no_grad():
                    foreach_lerp_(stage.targets, stage.sources, stage.tau)
        if self.average:
            self.average.track(self.done)
        with torch.no_grad():
            if self.scaler:
                # An overflow in any stage undoes the whole update: weights, moments and targets.
                for tensor, old in before:
                    tensor.copy_(tensor.where(finite, old))
                metrics |= {"amp/scale": self.scaler.scale.clone(), "amp/skipped": ~finite}
                self.scaler.update(finite)
            values = [value.float().reshape(()) for value in metrics.values()]
            return UpdateMetrics(tuple(metrics), torch.stack(values) if values else self.done.new_empty(0), priorities)

    def _turns(self, due: Due) -> Iterator[tuple[int, int]]:
        """Yield the stages' numbers in the order in which they run, each with the count of its earlier turns."""
        for repeats, group in groupby(due, lambda number: self.stages[number].repeats):
            yield from ((number, turn) for turn, number in product(range(repeats), list(group)))

    def _descend(
        self, stage: Descend, optimizers: dict[str, AdamState], batch: TensorDict, finite: Tensor
    ) -> tuple[Tensors, Tensor]:
        """Take one gradient step. Return its metrics, and whether all gradients so far are `finite`."""
        parameters = {self.names[id(tensor)]: tensor for state in optimizers.values() for tensor in state.parameters}
        batch = self._hooked("before_forward", stage, batch)
        with self.precision.autocast(), losses.averaging_with(self.ranks.mean):
            metrics = stage.evaluate(batch)
            per_row = {PRIORITY: metrics.pop(PRIORITY).detach().float().flatten()} if PRIORITY in metrics else {}
            metrics = self._hooked("after_forward", stage, metrics)
        terms = [value.float() for name, value in metrics.items() if name.startswith("loss")]
        if not terms:
            raise ValueError(f"{stage.name} returned {list(metrics)}, and none of those names starts with 'loss'")
        loss = torch.stack(terms).sum()
        found = torch.autograd.grad(
            loss * self.scaler.scale if self.scaler else loss, list(parameters.values()), materialize_grads=True
        )

        with torch.no_grad():
            # The metrics travel along, so that all ranks see a loss diverge in the same update.
            means = iter(self.ranks.mean([*found, *metrics.values()]))
            gradients, metrics = ({name: next(means) for name in names} for names in (parameters, list(metrics)))
            gradients = self._hooked("after_backward", stage, gradients)
            if self.scaler:
                gradients = {name: gradient / self.scaler.scale for name, gradient in gradients.items()}
            gradients = self._hooked("before_clip", stage, gradients)
            norms = {name: _norm(self._share(gradients, state)) for name, state in optimizers.items()}
            norm = _norm(list(norms.values()))
            if self.scaler:
                # Zeros keep this update's later stages finite. At the smallest scale the fault is no overflow,
                # so it is let through to stop the run.
                sound = norm.isfinite() | (self.scaler.scale <= LossScaler.SMALLEST)
                gradients = {name: gradient.where(sound, 0) for name, gradient in gradients.items()}
                norms = {name: value.where(sound, 0) for name, value in norms.items()}
                norm, finite = norm.where(sound, 0), finite & sound
            if clip := self.overrides.clip or stage.clip:
                factor = (clip / (norm + 1e-6)).clamp(max=1)
                gradients = {name: gradient * factor for name, gradient in gradients.items()}
            gradients = self._hooked("before_step", stage, gradients)
            for name, state in optimizers.items():
                lr = state.learning_rate(self.done, self.total)
                state.step(self._share(gradients, state), lr)
                metrics |= {f"grad_norm/{name}": norms[name], f"lr/{name}": lr}
            return self._hooked("after_step", stage, metrics) | per_row, finite

    def _hooked(self, point: str, stage: Descend, value: Value) -> Value:
        for hook in self.hooks:
            if (replacement := getattr(hook, point)(stage.name, value)) is not None:
                value = replacement
        return value

    def _share(self, gradients: Tensors, optimizer: AdamState) -> list[Tensor]:
        return [gradients[self.names[id(parameter)]] for parameter in optimizer.parameters]

    def _optimizers(self, stage: Descend) -> dict[str, AdamState]:
        changes: dict[str, Any] = {"schedule": self.overrides.schedule, "warmup": self.overrides.warmup}
        changes = {name: value for name, value in changes.items() if value is not None}
        optimizers, taken = {}, set()
        for owner, settings in stage.groups.items():
            parameters = list(owner.parameters()) if isinstance(owner, nn.Module) else [owner]
            parameters = [tensor for tensor in parameters if tensor.requires_grad and id(tensor) not in taken]
            if id(owner) not in self.names or not parameters:
                raise ValueError(f"what {stage.name} steps must be part of the objective and have trainable parameters")
            taken |= set(map(id, parameters))
            optimizers[self.names[id(owner)] or "all"] = AdamState(parameters, replace(settings, **changes))
        return optimizers

    def _named_optimizers(self) -> list[tuple[str, AdamState]]:
        return [
            (f"{number}/{name}", state) for number, group in self.optimizers.items() for name, state in group.items()
        ]

    def _learned(self) -> list[Tensor]:
        """Return every tensor that a stage moves."""
        stepped = [tensor for _, state in self._named_optimizers() for tensor in (*state.parameters, *state.tensors())]
        tracked = [tensor for stage in self.stages if isinstance(stage, Track) for tensor in stage.targets]
        return _unique(stepped + tracked + (self.average.others if self.average else []))


def _part(batch: Batch, part: int, parts: int) -> TensorDict:
    """Return every `parts`-th row, so that each part has the whole batch's share of recorded and collected rows."""
    rows = batch if parts == 1 else {key: value[part::parts] for key, value in batch.items()}
    return TensorDict(rows, next(iter(rows.values())).shape[:1])


def _norm(tensors: list[Tensor]) -> Tensor:
    return torch.linalg.vector_norm(torch.stack(foreach_norm(tensors)))


def _unique(tensors: Sequence[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())
