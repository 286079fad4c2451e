"""A policy that plans several actions at once, and plays them out over the following calls."""

from dataclasses import dataclass

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor

from rlpipe import schema
from rlpipe.errors import DataError, RlpipeError
from rlpipe.networks.planner import Planner
from rlpipe.policies.policy import NOISE, ChunkSpec, Policy, policy_for, resets_in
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
    """(B, chunk, A) the weighted sum of the predictions for each coming step."""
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

    reads_images = True
    acting_names = ("execute", "ensemble")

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

    def predict_chunk(self, inputs: TensorDictBase) -> Tensor:
        return self.from_unit(self._unit_plan(inputs))

    @dispatch(auto_batch_size=False)
    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        inputs, batch = self._read_rows(tensordict)
        memory = self._remember(inputs, resets_in(tensordict, batch.numel()).cpu())
        if len(due := (memory.age % self.execute == 0).nonzero()[:, 0]):
            seen = TensorDict({key: values[due] for key, values in memory.seen.items()})
            self._add(memory, due, self._unit_plan(seen))
        action = memory.total[:, 0] / memory.weight[:, 0]
        memory.total, memory.weight, memory.count = map(_advanced, (memory.total, memory.weight, memory.count))
        memory.age = memory.age + 1
        return tensordict.set(schema.ACTION, self.from_unit(action.reshape(*batch, -1)))

    def _unit_plan(self, inputs: TensorDictBase) -> Tensor:
        noise = [inputs[NOISE]] if NOISE in inputs else []
        return self.module.actor(*self.state_and_frames(inputs[schema.OBSERVATION]), *noise).float().clamp(-1, 1)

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
        keep = ((memory.age[rows] > 0) & (self.ensemble is not None)).to(plan.device)[:, None, None]
        total, weight, count = (values[rows].where(keep, 0) for values in (memory.total, memory.weight, memory.count))
        share = torch.exp(-(self.ensemble or 0) * count)
        rows = rows.to(plan.device)
        memory.total = memory.total.index_copy(0, rows, total + share * plan)
        memory.weight = memory.weight.index_copy(0, rows, weight + share)
        memory.count = memory.count.index_copy(0, rows, count + 1)


def _advanced(values: Tensor) -> Tensor:
    return torch.nn.functional.pad(values[:, 1:], (0, 0, 0, 1))
