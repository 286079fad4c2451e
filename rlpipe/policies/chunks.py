"""A policy that plans several actions at once, and plays them out over the following calls."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor

from rlpipe import schema
from rlpipe.errors import DataError, RlpipeError
from rlpipe.networks.planner import Planner
from rlpipe.policies.policy import NOISE, ChunkSpec, Policy, greedy_mode, policy_for, require_finite_action, resets_in
from rlpipe.policies.profile import Profile
from rlpipe.schema import Key


@dataclass
class _Memory:
    """The latest observations and the planned actions of B environments."""

    age: Tensor
    """(B,) steps since its reset."""
    seen: dict[Key, Tensor]
    """(B, history, ...) the latest inputs, oldest first."""
    total: Tensor
    """(B, chunk, A) the weighted sum of the planned actions for each coming step."""
    weight: Tensor
    count: Tensor


@policy_for(Planner)
class ChunkPolicy(Policy):
    """Plans a chunk of actions from the latest observations, and returns one of them in each call.

    Args:
        execute: The number of steps between two plans. By default a whole chunk, or 1 under `ensemble`.
        ensemble: Average all plans that cover a step, with the weight exp(-ensemble * i) for the i-th oldest.
            With None, a new plan replaces the old one.
    """

    reads_images = reads_instructions = True
    acting_names: ClassVar[tuple[str, ...]] = ("execute", "ensemble")

    def __init__(self, profile: Profile, actor: Planner, *, execute: int | None, ensemble: float | None) -> None:
        super().__init__(profile, actor)
        if execute is not None and not (isinstance(execute, int) and 1 <= execute <= actor.chunk):
            raise RlpipeError(f"algo.execute={execute} must be from 1 to {actor.chunk}, the length of a plan")
        if ensemble is not None and not (isinstance(ensemble, int | float) and abs(ensemble) * actor.chunk < 80):
            raise RlpipeError(f"algo.ensemble={ensemble} must be a small number, such as 0.01, or null")
        self.history, self.chunk = actor.history, actor.chunk
        self.acting = {"execute": execute, "ensemble": ensemble}
        self.execute = execute or (actor.chunk if ensemble is None else 1)
        self.ensemble = ensemble
        self.delay = 0
        self.relative_to = None if profile.relative_to is None else list(profile.relative_to)
        if self.relative_to:  # a product with this picks each action's value from the state
            picks = [[place == own for own in self.relative_to] for place in range(profile.observation_size)]
            self.register_buffer("picks", torch.tensor(picks).float(), persistent=False)
        self.memory: _Memory | None = None
        self.chunk_spec = ChunkSpec(
            length=self.chunk,
            windows={schema.OBSERVATION: range(1 - self.history, 1)},
            noise_shape=actor.noise_shape,
            expensive=True,
            export_metadata={name: getattr(self, name) for name in ("chunk", "execute", "ensemble", "history")},
            export_obstacle=actor.export_obstacle,
        )

    @property
    def needs_images(self) -> bool:
        return self.memory is None or bool((-self.memory.age % self.execute < self.history).any())

    @property
    def chunk_length(self) -> int:
        return self.chunk if self.history == 1 and self.ensemble is None else 1

    def simulate_delay(self, steps: int) -> None:
        """Let each plan but an episode's first arrive `steps` after its observation. The old one runs until then."""
        if not steps <= self.execute <= self.chunk - steps:
            raise RlpipeError(
                f"a delay of {steps} steps needs algo.execute from {steps} to {self.chunk - steps}, since a plan has "
                f"{self.chunk} actions. It is {self.execute}"
            )
        self.delay = steps

    def targets(self, batch: TensorDictBase) -> Tensor:
        """Return a batch's windows of actions in the actor's units."""
        return self.to_unit(batch[schema.ACTION] - self._origin(batch[schema.OBSERVATION]))

    def predict_chunk(self, inputs: TensorDictBase) -> Tensor:
        return self._plan(inputs)

    @torch.no_grad()
    def predict_action_chunk(self, observation: Any, *, previous: Any = None, delay: int = 0) -> np.ndarray:
        if self.chunk_length < self.chunk or self.history > 1:
            return super().predict_action_chunk(observation, previous=previous, delay=delay)
        self._require_one(found := self._find(observation))
        rest = self._checked_rest(previous, delay)
        inputs, _ = self._read_rows(TensorDict({**found, schema.IS_INIT: torch.tensor(True)}, device=rest.device))
        with greedy_mode(self):
            seen = TensorDict({key: value[:, None] for key, value in inputs.items()})
            plan = self._plan(seen, rest[None] if len(rest) else None, delay)[0]
        return require_finite_action(torch.cat([rest[:delay], plan[delay:]])).cpu().numpy()

    @dispatch(auto_batch_size=False)
    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        inputs, batch = self._read_rows(tensordict)
        memory = self._remember(inputs, resets_in(tensordict, batch.numel()).cpu())
        due = memory.age % self.execute == 0
        if len(rows := due.nonzero()[:, 0]):
            seen = TensorDict({key: values[rows] for key, values in memory.seen.items()})
            # At an episode's start there is no plan to join, and NaN says so.
            rest = (memory.total[rows] / memory.weight[rows])[:, : self.chunk - self.execute]
            rest = rest.masked_fill((memory.age[rows] == 0).to(rest.device)[:, None, None], torch.nan)
            joins = self.execute < self.chunk and memory.age[rows].any()
            plan = self._plan(seen, rest.unflatten(-1, self.action_shape) if joins else None, self.delay)
            self._add(memory, rows, plan.flatten(2))
        action = memory.total[:, 0] / memory.weight[:, 0]
        memory.total, memory.weight, memory.count = map(_advanced, (memory.total, memory.weight, memory.count))
        memory.age = memory.age + 1
        return tensordict.set(schema.ACTION, action.reshape(*batch, *self.action_shape))

    def _plan(self, inputs: TensorDictBase, previous: Tensor | None = None, delay: int = 0) -> Tensor:
        """Return (B, chunk, *action) actions in the environment's units. `previous` has what is left of the last."""
        origin = self._origin(inputs[schema.OBSERVATION])
        unit = self._unit_plan(inputs, None if previous is None else self.to_unit(previous - origin), delay).float()
        if self.module.action_range is None:
            return self.from_unit(unit.clamp(-1, 1))
        return (self.from_unit(unit) + origin).clamp(self.module.action_low, self.module.action_high)

    def _unit_plan(self, inputs: TensorDictBase, previous: Tensor | None, delay: int) -> Tensor:
        noise = [inputs[NOISE]] if NOISE in inputs else []
        return self.module.actor(*self.state_and_frames(inputs[schema.OBSERVATION]), *noise)

    def _origin(self, observation: Tensor | TensorDictBase) -> Tensor | int:
        """Return what the actions are relative to, given observations with a time axis."""
        if not self.relative_to:
            return 0
        state = self._joined(observation)[:, -1:].flatten(2)
        return (state[..., None] * self.get_buffer("picks")).sum(-2)  # not a matmul, which AMP would round

    def _checked_rest(self, previous: Any, delay: int) -> Tensor:
        empty = np.empty((0, *self.action_shape))
        rest = torch.tensor(np.array(empty if previous is None or not len(previous) else previous, np.float32))
        if rest.shape[1:] != self.action_shape or len(rest) > self.chunk or not rest.isfinite().all():
            raise DataError(f"previous must hold up to {self.chunk} finite actions of the shape {self.action_shape}")
        if isinstance(delay, bool) or not isinstance(delay, int | np.integer) or not 0 <= delay <= len(rest):
            raise DataError(f"delay must be a whole number from 0 to {len(rest)}, the previous actions that are left")
        return rest.to(self.module.mean.device)

    def _remember(self, inputs: dict[Key, Tensor], resets: Tensor) -> _Memory:
        count = len(resets)
        if self.memory is None or len(self.memory.age) != count:
            if missing := [key for key in self.inputs if key not in inputs]:
                raise DataError(f"the policy needs {missing[0]!r} whenever the number of environments changes")
            zeros = self.module.mean.new_zeros(count, self.chunk, 1)
            seen = {key: value[:, None].expand(-1, self.history, *value.shape[1:]) for key, value in inputs.items()}
            total = zeros.expand(-1, -1, self.module.action_low.numel())
            self.memory = _Memory(torch.zeros(count, dtype=torch.int64), seen, total, zeros, zeros)
        memory = self.memory
        memory.age = memory.age.masked_fill(resets, 0)
        for key, value in inputs.items():
            memory.seen[key] = torch.cat([memory.seen[key][:, 1:], value[:, None]], dim=1)
            memory.seen[key][memory.age == 0] = value[memory.age == 0, None]  # the first observation fills the history
        return memory

    def _add(self, memory: _Memory, rows: Tensor, plan: Tensor) -> None:
        running = (memory.age[rows] > 0).to(plan.device)[:, None, None]
        late = running & (torch.arange(self.chunk, device=plan.device) < self.delay)[:, None]
        keep = late | (running & (self.ensemble is not None))
        total, weight, count = (values[rows].where(keep, 0) for values in (memory.total, memory.weight, memory.count))
        share = torch.exp(-(self.ensemble or 0) * count) * ~late
        rows = rows.to(plan.device)
        memory.total = memory.total.index_copy(0, rows, total + share * plan)
        memory.weight = memory.weight.index_copy(0, rows, weight + share)
        memory.count = memory.count.index_copy(0, rows, count + ~late)


def _advanced(values: Tensor) -> Tensor:
    return torch.nn.functional.pad(values[:, 1:], (0, 0, 0, 1))
