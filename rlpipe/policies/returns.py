"""Decision Transformer's policy, which aims at a target return."""

import logging
import math
from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlpipe import schema
from rlpipe.errors import DataError, RlpipeError
from rlpipe.networks.decision import DecisionNetwork
from rlpipe.networks.encoders import Observation
from rlpipe.policies.policy import REMEMBERS, ChunkSpec, Policy, policy_for, resets_in
from rlpipe.policies.profile import Profile

log = logging.getLogger(__name__)


@dataclass
class _History:
    """The latest steps of B environments. Step i lies at i modulo the context."""

    age: Tensor
    """(B,) steps since the reset."""
    return_to_go: Tensor
    returns: Tensor
    states: Tensor
    actions: Tensor


@policy_for(DecisionNetwork)
class ReturnPolicy(Policy):
    """Acts on the latest steps and the return-to-go. It needs the previous action's `reward` in each later step."""

    acting_names = ("target_return",)

    def __init__(self, profile: Profile, actor: DecisionNetwork, *, target_return: float) -> None:
        super().__init__(profile, actor)
        if not (isinstance(target_return, int | float) and math.isfinite(target_return)):
            raise RlpipeError(f"algo.target_return={target_return} must be a number")
        self.acting = {"target_return": float(target_return)}
        self.context = actor.context
        self.memory: _History | None = None
        self.warned = False
        self.optional_keys.append(schema.LAST_REWARD)
        keys = (schema.RETURN_TO_GO, schema.OBSERVATION, schema.ACTION, schema.STEP)
        self.chunk_spec = ChunkSpec(
            length=self.context,
            windows=dict.fromkeys(keys, range(self.context)),
            recorded_keys=[key for key in keys if key != schema.OBSERVATION],
            export_obstacle=REMEMBERS,
        )

    def predict_chunk(self, inputs: TensorDictBase) -> Tensor:
        return self.from_unit(self.replay(inputs))

    def replay(self, batch: TensorDictBase) -> Tensor:
        """Return the actor's actions along recorded windows, each given the recorded past. It keeps nothing."""
        states, actions = self.preprocess(batch[schema.OBSERVATION]), self.to_unit(batch[schema.ACTION])
        return self.module.actor(batch[schema.RETURN_TO_GO], states, actions, batch[schema.STEP])

    @torch.no_grad()
    def _act(self, observation: Observation, tensordict: TensorDictBase) -> Tensor:
        state = self.module.actor.observation_encoder(observation)
        batch, state = state.shape[:-1], state.reshape(-1, state.shape[-1])
        memory = self._recall(state, resets_in(tensordict, len(state)))
        remaining = memory.return_to_go - self._reward(tensordict, memory.age)
        memory.return_to_go = remaining.masked_fill(memory.age == 0, self.acting["target_return"])
        rows, slot = torch.arange(len(state), device=state.device), memory.age % self.context
        memory.returns[rows, slot, 0], memory.states[rows, slot] = memory.return_to_go.float(), state
        # Early in an episode the window reaches past the present, where the causal network does not look.
        first = (memory.age + 1 - self.context).clamp(min=0)
        steps = first[:, None] + torch.arange(self.context, device=state.device)
        seen = (
            values[rows[:, None], steps % self.context] for values in (memory.returns, memory.states, memory.actions)
        )
        memory.actions[rows, slot] = action = self.module.actor(*seen, steps)[rows, memory.age - first]
        memory.age = memory.age + 1
        return action.reshape(*batch, -1)

    def _recall(self, state: Tensor, resets: Tensor) -> _History:
        count = len(state)
        if self.memory is None or len(self.memory.age) != count:
            sizes = (1, state.shape[-1], math.prod(self.action_shape))
            self.memory = _History(
                state.new_zeros(count, dtype=torch.int64),
                state.new_zeros(count, dtype=torch.float32 if state.device.type == "mps" else torch.float64),
                *(state.new_zeros(count, self.context, size) for size in sizes),
            )
        self.memory.age = self.memory.age.masked_fill(resets.to(state.device), 0)
        return self.memory

    def _reward(self, tensordict: TensorDictBase, age: Tensor) -> Tensor | float:
        reward = tensordict.get(schema.LAST_REWARD, None)
        if reward is None:
            if not self.warned and age.any():
                self.warned = True
                log.warning("The policy got no %r for its last action, so it counts it as 0", schema.LAST_REWARD)
            return 0.0
        if reward.numel() != len(age):
            raise DataError(
                f"the policy needs one {schema.LAST_REWARD!r} per observation, but got {tuple(reward.shape)}"
            )
        reward = reward.reshape(-1)
        if not (reward.isfinite() | (age == 0)).all():
            raise DataError(f"the {schema.LAST_REWARD!r} that comes with an observation must be finite")
        return reward
