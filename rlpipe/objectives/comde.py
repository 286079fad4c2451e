"""ComDe: imitation of tasks that are lists of skills, after the training code of SemTra (jsw7460/SemTra)."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from rlpipe import comde_keys, schema
from rlpipe.comde_keys import REQUIREMENT, SKILL, SKILL_DONE, SKILL_START, SOURCE_SKILLS, TARGET_SKILLS
from rlpipe.errors import DataError, RlpipeError
from rlpipe.formats.npz import arrays_in
from rlpipe.networks.encoders import ObservationEncoder
from rlpipe.networks.skills import PHRASES, SkillNetwork
from rlpipe.objectives import losses
from rlpipe.objectives.base import Objective
from rlpipe.objectives.stages import Adam, Descend, Stage
from rlpipe.policies.profile import Profile
from rlpipe.policies.skills import SkillPolicy
from rlpipe.schema import ACTION, MASK, OBSERVATION

_READS: dict[str, list[schema.Key]] = {
    "low_policy": [OBSERVATION, ACTION, *SkillPolicy.GUIDANCE],
    "termination": [SKILL_START, SKILL_DONE, (MASK, *SKILL_DONE)],
    "seq2seq": [SOURCE_SKILLS, REQUIREMENT, TARGET_SKILLS],
}


class ComDe(Objective):
    """Trains a policy for each skill, a model of when a skill ends, and a planner that orders the skills."""

    can_read_images = True

    def __init__(
        self,
        profile: Profile,
        *,
        modules: Sequence[Literal["low_policy", "termination", "seq2seq"]],
        table: str | None,
        hidden: Sequence[PositiveInt],
        policy_lr: PositiveFloat,
        termination_lr: PositiveFloat,
        termination_clip: PositiveFloat,
        widen: NonNegativeInt,
        shortest_skill: PositiveInt,
        ask_every: PositiveInt,
        planner_lr: PositiveFloat,
        planner_width: PositiveInt,
        heads: PositiveInt,
        dropout: losses.Share,
    ) -> None:
        super().__init__()
        losses.require_continuous_actions(profile, "comde")
        ranges = profile.info_ranges
        if missing := [key for key in (SKILL, comde_keys.PARAMETER, SOURCE_SKILLS, TARGET_SKILLS) if key not in ranges]:
            raise DataError(f"comde needs data in ComDe's layout, and this lacks {missing[0]!r}. Try task=skills-demo")
        if "low_policy" not in modules:
            raise RlpipeError("algo.modules must list low_policy, or the run would have no policy")
        if planner_width % heads:
            raise RlpipeError(f"algo.planner_width={planner_width} must be a multiple of algo.heads={heads}")
        highest = torch.maximum(ranges[SOURCE_SKILLS][1], ranges[TARGET_SKILLS][1])
        replaced = ranges[REQUIREMENT][1, 1:].max() if REQUIREMENT in ranges else 0
        vectors = _vectors(table, skills=int(max(highest.max(), ranges[SKILL][1], replaced)) + 1)
        self.actor = SkillNetwork(
            modules=modules,
            state_size=ObservationEncoder(profile),
            action_size=profile.action_size,
            skills=len(vectors) - len(PHRASES),
            vector_size=vectors.shape[1],
            longest=int((highest >= 0).sum()),
            hidden=hidden,
            planner_width=planner_width,
            heads=heads,
            dropout=dropout,
        )
        self.actor.table[:-1], self.actor.parameter_range[:] = vectors, ranges[comde_keys.PARAMETER]
        self.policy = SkillPolicy(profile, self.actor, shortest_skill=shortest_skill, ask_every=ask_every)
        self.in_keys = [key for name, keys in _READS.items() if name in modules for key in keys]
        if not profile.observation_size:
            self.in_keys = [key for key in self.in_keys if key != SKILL_START]
        if SKILL_START in self.in_keys and SKILL_START in ranges:
            found, wanted = tuple(ranges[SKILL_START].shape[1:]), tuple(profile.observation_mean.shape)
            if found != wanted:
                raise DataError(f"{SKILL_START!r} must hold a state of shape {wanted}, not {found}")
        self.windows = {SKILL_DONE: range(widen + 1)} if "termination" in modules else {}
        self.policy_lr, self.termination_lr, self.planner_lr = policy_lr, termination_lr, planner_lr
        self.termination_clip = termination_clip

    def stages(self) -> list[Stage]:
        termination, planner = self.actor.termination, self.actor.seq2seq
        stages: list[Stage] = [Descend(self.low_policy_loss, self.actor.low_policy, Adam(self.policy_lr))]
        if termination is not None:
            adam = Adam(self.termination_lr)
            stages.append(Descend(self.termination_loss, termination, adam, clip=self.termination_clip))
        if planner is not None:
            stages.append(Descend(self.seq2seq_loss, planner, Adam(self.planner_lr)))
        return stages

    def low_policy_loss(self, batch: TensorDictBase) -> Tensor:
        state = self.policy.preprocess(batch[OBSERVATION])
        action = self.actor(state, batch[SKILL], batch[comde_keys.NON_FUNCTIONALITY], batch[comde_keys.PARAMETER])
        return (action - self.policy.to_unit(batch[ACTION])).square().mean()

    def termination_loss(self, batch: TensorDictBase) -> Tensor:
        logits, ends = self._endings(batch)
        return cross_entropy(logits, ends.long())

    def seq2seq_loss(self, batch: TensorDictBase) -> Tensor:
        logits = self.actor.next_skills(batch[SOURCE_SKILLS], batch[REQUIREMENT], batch[TARGET_SKILLS])
        tokens, counted = self._tokens(batch[TARGET_SKILLS])
        return losses.masked_mean(cross_entropy(logits.transpose(1, 2), tokens, reduction="none"), counted)

    def tallies(self, batch: TensorDictBase) -> dict[str, tuple[Tensor, Tensor]]:
        tallies = {}
        if self.actor.termination is not None:
            logits, ends = self._endings(batch)
            said = logits.argmax(-1) == 1
            tallies["termination_accuracy"] = (said == ends).sum(), torch.ones_like(ends).sum()
            tallies["termination_precision"] = (said & ends).sum(), said.sum()
            tallies["termination_recall"] = (said & ends).sum(), ends.sum()
        if self.actor.seq2seq is not None:
            tokens, counted = self._tokens(batch[TARGET_SKILLS])
            planned, _ = self._tokens(self.actor.plan(batch[SOURCE_SKILLS], batch[REQUIREMENT]))
            tallies["token_accuracy"] = ((planned == tokens) & counted).sum(), counted.sum()
        return tallies

    def _endings(self, batch: TensorDictBase) -> tuple[Tensor, Tensor]:
        """Return the logits, and whether the skill ends in this step or one of the next `widen`."""
        state = self.policy.preprocess(batch[OBSERVATION])
        first_state = self.policy.normalize(batch[SKILL_START]) if self.actor.state_size else None
        ends = (batch[SKILL_DONE].bool() & batch[(MASK, *SKILL_DONE)]).any(1)
        return self.actor.ending(state, first_state, batch[SKILL]), ends

    def _tokens(self, skills: Tensor) -> tuple[Tensor, Tensor]:
        """Return the skills followed by end tokens, and a mask that takes in the first of those."""
        skills = pad(self.actor.fitted(skills), (0, 1), value=-1)
        return skills.where(skills >= 0, self.actor.skills), pad(skills[:, :-1], (1, 0)) >= 0


def _vectors(table: str | None, *, skills: int) -> Tensor:
    """Return the phrases' vectors and then the skills'. A phrase that the file lacks gets a fixed random one."""
    if table is None:
        return torch.eye(len(PHRASES) + skills)
    if not (path := Path(table).expanduser()).is_file():
        raise DataError(f"algo.table={table}: no such file")
    arrays = arrays_in(path)
    given = arrays.pop("skills", np.empty(0))
    if given.ndim != 2 or len(given) < skills or not given.size:
        raise DataError(
            f"{path} needs 'skills', with a row for each of the data's {skills} skills. It has {given.shape}"
        )
    if wrong := [name for name, vector in arrays.items() if name not in PHRASES or vector.shape != given.shape[1:]]:
        raise DataError(f"{path}: {wrong[0]!r} must be one of {', '.join(PHRASES)}, with {given.shape[1]} values")
    if not all(array.dtype.kind in "biuf" and np.isfinite(array).all() for array in (given, *arrays.values())):
        raise DataError(f"{path} must hold finite numbers")
    spare = np.random.RandomState(0).normal(0, given.std() or 1, (len(PHRASES), given.shape[1]))
    return torch.tensor(np.vstack([*(arrays.get(name, spare[row]) for row, name in enumerate(PHRASES)), given])).float()
