"""A policy that works through a list of skills."""

from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlpipe import comde_keys
from rlpipe.comde_keys import NON_FUNCTIONALITY, PARAMETER, PARAMETERS, REQUIREMENT, SKILL, SOURCE_SKILLS
from rlpipe.errors import DataError
from rlpipe.networks.encoders import Observation
from rlpipe.networks.skills import SkillNetwork
from rlpipe.policies.policy import REMEMBERS, ChunkSpec, Policy, policy_for, resets_in
from rlpipe.policies.profile import Profile
from rlpipe.schema import Key


@dataclass
class _Progress:
    """The plan and the current skill of each of B environments."""

    plan: Tensor
    """(B, skills) padded with -1."""
    place: Tensor
    age: Tensor
    """Steps of the current skill."""
    first_state: Tensor


@policy_for(SkillNetwork)
class SkillPolicy(Policy):
    """Plans a list of skills at a reset, and moves on when a skill ends. Each call needs the `reset_infos`.

    Given `GUIDANCE` instead, as recorded rows have it, it performs that skill and keeps nothing.

    Args:
        shortest_skill: The steps of a skill until the termination model is first asked.
        ask_every: The steps between two such questions.
    """

    GUIDANCE = (SKILL, PARAMETER, NON_FUNCTIONALITY)

    def __init__(self, profile: Profile, actor: SkillNetwork, *, shortest_skill: int, ask_every: int) -> None:
        super().__init__(profile, actor)
        self.acting = {"shortest_skill": shortest_skill, "ask_every": ask_every}
        task = [comde_keys.TARGET_SKILLS] if actor.seq2seq is None else [SOURCE_SKILLS, REQUIREMENT]
        self.reset_infos = [*task, NON_FUNCTIONALITY, PARAMETERS]
        self.memory: _Progress | None = None
        self.chunk_spec = ChunkSpec(recorded_keys=self.GUIDANCE, export_obstacle=REMEMBERS)

    @torch.no_grad()
    def _act(self, observation: Observation, tensordict: TensorDictBase) -> Tensor:
        state = self.module.actor.low_policy.observation_encoder(observation)
        actor, batch, state = self.module.actor, state.shape[:-1], state.reshape(-1, state.shape[-1])
        guided = tensordict.get(SKILL, None) is not None
        infos = self._read_infos(tensordict, list(self.GUIDANCE) if guided else self.reset_infos, len(state))
        if guided:
            skill, parameter = infos[SKILL][:, 0], infos[PARAMETER][:, 0]
        else:
            skill = self._advance(state, infos, resets_in(tensordict, len(state)))
            if skill.max() >= infos[PARAMETERS].shape[1]:
                raise DataError(f"the policy needs {PARAMETERS!r} by skill id, and got none for skill {skill.max()}")
            parameter = infos[PARAMETERS].gather(1, skill[:, None])[:, 0]
        return actor(state, skill, infos[NON_FUNCTIONALITY][:, 0], parameter).clamp(-1, 1).reshape(*batch, -1)

    def _read_infos(self, tensordict: TensorDictBase, keys: list[Key], count: int) -> dict[Key, Tensor]:
        if missing := [key for key in keys if tensordict.get(key, None) is None]:
            raise DataError(f"the policy needs {', '.join(map(repr, missing))}")
        infos, actor = {key: tensordict.get(key).reshape(count, -1) for key in keys}, self.module.actor
        for key in infos.keys() & {SKILL, SOURCE_SKILLS, comde_keys.TARGET_SKILLS}:
            if infos[key].max() >= actor.skills or infos[key][:, 0].min() < 0:
                found = infos[key].unique().tolist()
                raise DataError(f"{key!r} must hold skills from 0 to {actor.skills - 1}, but has {found}")
        if SOURCE_SKILLS in infos and (infos[SOURCE_SKILLS][:, actor.longest :] >= 0).any():
            raise DataError(
                f"the planner has learned on at most {actor.longest} skills, but {SOURCE_SKILLS!r} has more"
            )
        return infos

    def _advance(self, state: Tensor, infos: dict[Key, Tensor], fresh: Tensor) -> Tensor:
        """Return the skill for this step. If this step is its last, the next call has the following one."""
        actor, memory = self.module.actor, self.memory
        if memory is None or len(memory.plan) != len(state) or fresh.all():
            start = torch.zeros(len(state), dtype=torch.int64, device=state.device)
            memory = self.memory = _Progress(self._plan(infos), start, start, state)
        elif (fresh := fresh.to(state.device)).any():
            memory.plan = self._plan(infos).where(fresh[:, None], memory.plan)
            memory.place, memory.age = memory.place.masked_fill(fresh, 0), memory.age.masked_fill(fresh, 0)
        memory.first_state = state.where(memory.age[:, None] == 0, memory.first_state)
        skill = memory.plan.gather(1, memory.place[:, None])[:, 0]
        memory.age = memory.age + 1
        if actor.termination is not None:
            waited = memory.age - self.acting["shortest_skill"]
            asked = (waited >= 0) & (waited % self.acting["ask_every"] == 0)
            has_next = memory.place + 1 < (memory.plan >= 0).sum(1)
            first_state = memory.first_state[:, : actor.state_size]  # the cameras' features follow it
            moves = asked & has_next & (actor.ending(state, first_state, skill).argmax(-1) == 1)
            memory.place, memory.age = memory.place + moves, memory.age.masked_fill(moves, 0)
        return skill

    def _plan(self, infos: dict[Key, Tensor]) -> Tensor:
        if comde_keys.TARGET_SKILLS in infos:
            return infos[comde_keys.TARGET_SKILLS].long()
        return self.module.actor.plan(infos[SOURCE_SKILLS], infos[REQUIREMENT])
