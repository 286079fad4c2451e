"""TD3+BC (Fujimoto and Gu, 2021)."""

from collections.abc import Sequence

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from tensordict import TensorDictBase
from torch import Tensor

from rlpipe.networks.actors import DeterministicActor, with_noise
from rlpipe.networks.encoders import ObservationEncoder
from rlpipe.networks.mlp import TwinCritic
from rlpipe.objectives import losses
from rlpipe.objectives.base import Objective, frozen_copy
from rlpipe.objectives.losses import Share
from rlpipe.objectives.stages import Adam, Descend, Stage, Track
from rlpipe.policies.policy import Policy
from rlpipe.policies.profile import Profile
from rlpipe.schema import ACTION, NEXT_OBSERVATION, OBSERVATION, PRIORITY, REWARD, TERMINAL


class TD3BC(Objective):
    """TD3 with a behaviour cloning term in the actor's loss."""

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
        alpha: NonNegativeFloat,
        policy_noise: NonNegativeFloat,
        noise_clip: NonNegativeFloat,
        policy_delay: PositiveInt,
        return_span: PositiveFloat | None,
        reward_shift: float,
        exploration_noise: NonNegativeFloat,
    ) -> None:
        super().__init__()
        losses.require_continuous_actions(profile, "td3_bc")
        self.in_keys, self.out_keys = list(losses.TRANSITION_KEYS), [PRIORITY]
        self.actor = DeterministicActor(inputs=ObservationEncoder(profile), hidden=hidden, outputs=profile.action_size)
        self.critic = TwinCritic(ObservationEncoder(profile), profile.action_size, hidden)
        self.actor_target, self.critic_target = frozen_copy(self.actor), frozen_copy(self.critic)
        self.policy = Policy(profile, self.actor)
        self.scale_reward = losses.RewardScaling(profile, return_span=return_span, shift=reward_shift)
        self.actor_lr, self.critic_lr = actor_lr, critic_lr
        self.discount, self.tau, self.alpha = discount, tau, alpha
        self.policy_noise, self.noise_clip, self.policy_delay = policy_noise, noise_clip, policy_delay
        self.exploration_noise = exploration_noise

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
        state, action = self.policy.preprocess(batch[OBSERVATION]), self.policy.to_unit(batch[ACTION])
        with torch.no_grad():
            next_state = self.policy.preprocess(batch[NEXT_OBSERVATION])
            next_action = with_noise(self.actor_target(next_state), self.policy_noise, self.noise_clip)
            next_q = self.critic_target(next_state, next_action).amin(0)
            target = losses.td_target(self.scale_reward(batch[REWARD]), batch[TERMINAL], next_q, self.discount)
        return losses.twin_critic_loss(batch, self.critic(state, action), target)

    def actor_loss(self, batch: TensorDictBase) -> Tensor:
        state, action = self.policy.preprocess(batch[OBSERVATION]), self.policy.to_unit(batch[ACTION])
        chosen = self.actor(state)
        q = self.critic.first(state, chosen)
        return -self.alpha * q.mean() / losses.divisor(q.abs().mean()) + (chosen - action).square().mean()
