"""Reinforcement learning with prior data (Ball, Smith, Kostrikov and Levine, 2023)."""

import math
from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlpipe.errors import RlpipeError
from rlpipe.networks.actors import SquashedActor
from rlpipe.networks.encoders import ObservationEncoder
from rlpipe.networks.mlp import MLP
from rlpipe.objectives import losses
from rlpipe.objectives.base import Objective, frozen_copy
from rlpipe.objectives.losses import Share
from rlpipe.objectives.stages import Adam, Descend, Stage, Track
from rlpipe.policies.policy import Policy
from rlpipe.policies.profile import Profile
from rlpipe.schema import ACTION, NEXT_OBSERVATION, OBSERVATION, REWARD, TERMINAL


class RLPD(Objective):
    """SAC with an ensemble of layer-normalised critics, which take `critic_updates` steps for each of the actor's."""

    can_read_images = stacks = True

    def __init__(
        self,
        profile: Profile,
        *,
        hidden: Sequence[PositiveInt],
        critics: Annotated[int, Field(ge=1, le=1000)],
        target_critics: PositiveInt,
        critic_updates: Annotated[int, Field(ge=1, le=100)],
        lr: PositiveFloat,
        temperature: PositiveFloat,
        entropy_backup: bool,
        discount: Share,
        tau: Share,
        reward_shift: float,
    ) -> None:
        super().__init__()
        losses.require_continuous_actions(profile, "rlpd")
        if target_critics > critics:
            raise RlpipeError(f"algo.target_critics={target_critics} is more than algo.critics={critics}")
        self.in_keys, size = list(losses.TRANSITION_KEYS), profile.action_size
        self.actor = SquashedActor(inputs=ObservationEncoder(profile), hidden=hidden, outputs=size)
        self.critic = MLP(ObservationEncoder(profile), hidden, 1, extra_inputs=size, copies=critics, layer_norm=True)
        self.critic_target = frozen_copy(self.critic)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(temperature)))
        self.policy = Policy(profile, self.actor)
        self.critics, self.target_critics, self.critic_updates = critics, target_critics, critic_updates
        self.target_entropy, self.entropy_backup = -size / 2, entropy_backup
        self.lr, self.discount, self.tau, self.reward_shift = lr, discount, tau, reward_shift

    def stages(self) -> list[Stage]:
        return [
            Descend(self.critic_loss, self.critic, Adam(self.lr), repeats=self.critic_updates),
            Track(self.critic, self.critic_target, self.tau, repeats=self.critic_updates),
            Descend(self.actor_loss, {self.actor: Adam(self.lr), self.log_temperature: Adam(self.lr)}),
        ]

    def explore(self, inputs: TensorDictBase) -> Tensor:
        return self.policy.from_unit(self.actor.sample(self.policy.preprocess(inputs[OBSERVATION]))[0])

    def critic_loss(self, batch: TensorDictBase) -> dict[str, Tensor]:
        state, action = self.policy.preprocess(batch[OBSERVATION]), self.policy.to_unit(batch[ACTION])
        with torch.no_grad():
            next_state = self.policy.preprocess(batch[NEXT_OBSERVATION])
            next_action, log_density = self.actor.sample(next_state)
            members = torch.rand(self.critics, device=action.device).topk(self.target_critics).indices
            next_value = self.critic_target(next_state, next_action, members=members).amin(0)
            if self.entropy_backup:
                next_value = next_value - self.log_temperature.exp() * log_density
            target = losses.td_target(batch[REWARD] + self.reward_shift, batch[TERMINAL], next_value, self.discount)
        q = self.critic(state, action)
        return {"loss_critic": (q - target).square().mean(), "q_mean": q.mean()}

    def actor_loss(self, batch: TensorDictBase) -> dict[str, Tensor]:
        state, temperature = self.policy.preprocess(batch[OBSERVATION]), self.log_temperature.exp()
        action, log_density = self.actor.sample(state)
        entropy = -log_density.mean()
        return {
            "loss_actor": -temperature.detach() * entropy - self.critic(state, action).mean(),
            "loss_temperature": temperature * (entropy.detach() - self.target_entropy),
            "entropy": entropy,
            "temperature": temperature,
        }
