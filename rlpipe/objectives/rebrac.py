"""Revisited behaviour-regularised actor-critic (Tarasov, Kurenkov, Nikulin and Kolesnikov, 2023)."""

from collections.abc import Sequence

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from tensordict import TensorDictBase
from torch import Tensor

from rlpipe.networks.actors import DeterministicActor, with_noise
from rlpipe.networks.encoders import ObservationEncoder
from rlpipe.networks.mlp import TwinCritic, start_near_zero
from rlpipe.objectives import losses
from rlpipe.objectives.base import Objective, frozen_copy
from rlpipe.objectives.losses import Share
from rlpipe.objectives.stages import Adam, Descend, Stage, Track
from rlpipe.policies.policy import Policy
from rlpipe.policies.profile import Profile
from rlpipe.schema import ACTION, MASK, NEXT_OBSERVATION, OBSERVATION, PRIORITY, REWARD, TERMINAL


class ReBRAC(Objective):
    """TD3 with a penalty on the distance to the recorded action, in the actor's loss and in the critics' target."""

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
        actor_beta: NonNegativeFloat,
        critic_beta: NonNegativeFloat,
        policy_noise: NonNegativeFloat,
        noise_clip: NonNegativeFloat,
        policy_delay: PositiveInt,
        normalize: bool,
        reward_scale: PositiveFloat,
        exploration_noise: NonNegativeFloat,
    ) -> None:
        super().__init__()
        losses.require_continuous_actions(profile, "rebrac")
        self.in_keys, self.out_keys = [*losses.TRANSITION_KEYS, (MASK, ACTION)], [PRIORITY]
        self.windows = {ACTION: (0, 1)}
        self.actor = DeterministicActor(inputs=ObservationEncoder(profile), hidden=hidden, outputs=profile.action_size)
        self.critic = TwinCritic(ObservationEncoder(profile), profile.action_size, hidden, layer_norm="after")
        start_near_zero(self.actor.net, 1e-3)
        start_near_zero(self.critic.net, 3e-3)
        self.actor_target, self.critic_target = frozen_copy(self.actor), frozen_copy(self.critic)
        self.policy = Policy(profile if normalize else profile.unnormalized(), self.actor)
        self.scale_reward = losses.RewardScaling(profile, scale=reward_scale)
        self.actor_lr, self.critic_lr, self.discount, self.tau = actor_lr, critic_lr, discount, tau
        self.actor_beta, self.critic_beta, self.exploration_noise = actor_beta, critic_beta, exploration_noise
        self.policy_noise, self.noise_clip, self.policy_delay = policy_noise, noise_clip, policy_delay

    def stages(self) -> list[Stage]:
        return [
            Descend(self.critic_loss, self.critic, Adam(self.critic_lr)),
            Descend(self.actor_loss, self.actor, Adam(self.actor_lr), every=self.policy_delay),
            Track(self.critic, self.critic_target, self.tau, every=self.policy_delay),
            Track(self.actor, self.actor_target, self.tau, every=self.policy_delay),
        ]

    def explore(self, inputs: TensorDictBase) -> Tensor:
        action = self.actor(self.policy.preprocess(inputs[OBSERVATION]))
        return self.policy.from_unit(with_noise(action, self.exploration_noise))

    def critic_loss(self, batch: TensorDictBase) -> dict[str, Tensor]:
        state = self.policy.preprocess(batch[OBSERVATION])
        action, recorded_next = self.policy.to_unit(batch[ACTION]).unbind(1)
        with torch.no_grad():
            next_state = self.policy.preprocess(batch[NEXT_OBSERVATION])
            next_action = with_noise(self.actor_target(next_state), self.policy_noise, self.noise_clip)
            # An episode's last row has no recorded next action.
            distance = (next_action - recorded_next).square().sum(-1, keepdim=True) * batch[MASK, ACTION][:, 1:]
            next_value = self.critic_target(next_state, next_action).amin(0) - self.critic_beta * distance
            target = losses.td_target(self.scale_reward(batch[REWARD]), batch[TERMINAL], next_value, self.discount)
        return losses.twin_critic_loss(batch, self.critic(state, action), target)

    def actor_loss(self, batch: TensorDictBase) -> Tensor:
        state, action = self.policy.preprocess(batch[OBSERVATION]), self.policy.to_unit(batch[ACTION][:, 0])
        chosen = self.actor(state)
        q = self.critic(state, chosen).amin(0)
        return self.actor_beta * (chosen - action).square().sum(-1).mean() - q.mean() / losses.divisor(q.abs().mean())
