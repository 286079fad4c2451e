"""Soft actor-critic (Haarnoja et al., 2018), with a learned temperature."""

import math
from collections.abc import Sequence

import torch
from pydantic import PositiveFloat, PositiveInt
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlpipe.networks.actors import SquashedActor
from rlpipe.networks.encoders import ObservationEncoder
from rlpipe.networks.mlp import TwinCritic
from rlpipe.objectives import losses
from rlpipe.objectives.base import Objective, frozen_copy
from rlpipe.objectives.losses import Share
from rlpipe.objectives.stages import Adam, Descend, Stage, Track
from rlpipe.policies.policy import Policy
from rlpipe.policies.profile import Profile
from rlpipe.schema import ACTION, NEXT_OBSERVATION, OBSERVATION, PRIORITY, REWARD, TERMINAL


class SAC(Objective):
    """Maximises the return plus the policy's entropy, with twin critics."""

    can_read_images = True

    def __init__(
        self,
        profile: Profile,
        *,
        hidden: Sequence[PositiveInt],
        layer_norm: bool,
        actor_lr: PositiveFloat,
        critic_lr: PositiveFloat,
        temperature_lr: PositiveFloat,
        temperature: PositiveFloat,
        discount: Share,
        tau: Share,
    ) -> None:
        super().__init__()
        losses.require_continuous_actions(profile, "sac")
        self.in_keys, self.out_keys = list(losses.TRANSITION_KEYS), [PRIORITY]
        self.actor = SquashedActor(inputs=ObservationEncoder(profile), hidden=hidden, outputs=profile.action_size)
        self.critic = TwinCritic(ObservationEncoder(profile), profile.action_size, hidden, layer_norm=layer_norm)
        self.critic_target = frozen_copy(self.critic)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(temperature)))
        self.policy = Policy(profile, self.actor)
        self.target_entropy = -profile.action_size
        self.actor_lr, self.critic_lr, self.temperature_lr = actor_lr, critic_lr, temperature_lr
        self.discount, self.tau = discount, tau

    def stages(self) -> list[Stage]:
        return [
            Descend(self.critic_loss, self.critic, Adam(self.critic_lr)),
            Descend(
                self.actor_loss, {self.actor: Adam(self.actor_lr), self.log_temperature: Adam(self.temperature_lr)}
            ),
            Track(self.critic, self.critic_target, self.tau),
        ]

    def explore(self, inputs: TensorDictBase) -> Tensor:
        return self.policy.from_unit(self.actor.sample(self.policy.preprocess(inputs[OBSERVATION]))[0])

    def critic_loss(self, batch: TensorDictBase) -> dict[str, Tensor]:
        state, action = self.policy.preprocess(batch[OBSERVATION]), self.policy.to_unit(batch[ACTION])
        with torch.no_grad():
            next_state = self.policy.preprocess(batch[NEXT_OBSERVATION])
            next_action, log_density = self.actor.sample(next_state)
            next_value = self.critic_target(next_state, next_action).amin(0) - self.log_temperature.exp() * log_density
            target = losses.td_target(batch[REWARD], batch[TERMINAL], next_value, self.discount)
        return losses.twin_critic_loss(batch, self.critic(state, action), target)

    def actor_loss(self, batch: TensorDictBase) -> dict[str, Tensor]:
        state, temperature = self.policy.preprocess(batch[OBSERVATION]), self.log_temperature.exp()
        action, log_density = self.actor.sample(state)
        entropy = -log_density.mean()
        return {
            "loss_actor": -temperature.detach() * entropy - self.critic(state, action).amin(0).mean(),
            "loss_temperature": temperature * (entropy.detach() - self.target_entropy),
            "entropy": entropy,
            "temperature": temperature,
        }
