"""Advantage-weighted actor-critic (Nair, Gupta, Dalal and Levine, 2020)."""

from collections.abc import Sequence

import torch
from pydantic import PositiveFloat, PositiveInt
from tensordict import TensorDictBase
from torch import Tensor

from rlpipe.networks.actors import ClippedActor
from rlpipe.networks.encoders import ObservationEncoder
from rlpipe.networks.mlp import TwinCritic
from rlpipe.objectives import losses
from rlpipe.objectives.base import Objective, frozen_copy
from rlpipe.objectives.losses import Share
from rlpipe.objectives.stages import Adam, Descend, Stage, Track
from rlpipe.policies.policy import Policy
from rlpipe.policies.profile import Profile
from rlpipe.schema import ACTION, NEXT_OBSERVATION, OBSERVATION, PRIORITY, REWARD, TERMINAL


class AWAC(Objective):
    """Imitates the recorded actions, with weights that grow with their advantage over the actor's own."""

    can_read_images = True
    stacks = True

    def __init__(
        self,
        profile: Profile,
        *,
        hidden: Sequence[PositiveInt],
        actor_lr: PositiveFloat,
        critic_lr: PositiveFloat,
        discount: Share,
        tau: Share,
        temperature: PositiveFloat,
        max_weight: PositiveFloat,
        return_span: PositiveFloat | None,
        reward_shift: float,
    ) -> None:
        super().__init__()
        losses.require_continuous_actions(profile, "awac")
        self.in_keys, self.out_keys = list(losses.TRANSITION_KEYS), [PRIORITY]
        self.actor = ClippedActor(inputs=ObservationEncoder(profile), hidden=hidden, outputs=profile.action_size)
        self.critic = TwinCritic(ObservationEncoder(profile), profile.action_size, hidden)
        self.critic_target = frozen_copy(self.critic)
        self.policy = Policy(profile, self.actor)
        self.scale_reward = losses.RewardScaling(profile, return_span=return_span, shift=reward_shift)
        self.actor_lr, self.critic_lr, self.discount, self.tau = actor_lr, critic_lr, discount, tau
        self.temperature, self.max_weight = temperature, max_weight

    def stages(self) -> list[Stage]:
        return [
            Descend(self.critic_loss, self.critic, Adam(self.critic_lr)),
            Descend(self.actor_loss, self.actor, Adam(self.actor_lr)),
            Track(self.critic, self.critic_target, self.tau),
        ]

    def explore(self, inputs: TensorDictBase) -> Tensor:
        return self.policy.from_unit(self.actor.sample(self.policy.preprocess(inputs[OBSERVATION])))

    def critic_loss(self, batch: TensorDictBase) -> dict[str, Tensor]:
        state, action = self.policy.preprocess(batch[OBSERVATION]), self.policy.to_unit(batch[ACTION])
        with torch.no_grad():
            next_state = self.policy.preprocess(batch[NEXT_OBSERVATION])
            next_q = self.critic_target(next_state, self.actor.sample(next_state)).amin(0)
            target = losses.td_target(self.scale_reward(batch[REWARD]), batch[TERMINAL], next_q, self.discount)
        return losses.twin_critic_loss(batch, self.critic(state, action), target)

    def actor_loss(self, batch: TensorDictBase) -> Tensor:
        state, action = self.policy.preprocess(batch[OBSERVATION]), self.policy.to_unit(batch[ACTION])
        with torch.no_grad():
            q, value = self.critic.of_candidates(state, torch.stack([action, self.actor.sample(state)])).amin(0)
            weights = losses.advantage_weights(q - value, 1 / self.temperature, self.max_weight)
        return losses.replay_mean(batch, weights * self.actor.imitation_loss(state, action))
