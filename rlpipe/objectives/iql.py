"""Implicit Q-learning (Kostrikov, Nair and Levine, 2021)."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from tensordict import TensorDictBase
from torch import Tensor

from rlpipe.networks.actors import DeterministicActor, GaussianActor, with_noise
from rlpipe.networks.encoders import ObservationEncoder
from rlpipe.networks.mlp import MLP, TwinCritic
from rlpipe.objectives import losses
from rlpipe.objectives.base import Objective, frozen_copy
from rlpipe.objectives.losses import Share
from rlpipe.objectives.stages import Adam, Descend, Stage, Track
from rlpipe.policies.policy import Policy
from rlpipe.policies.profile import Profile
from rlpipe.schema import ACTION, NEXT_OBSERVATION, OBSERVATION, PRIORITY, REWARD, TERMINAL


class IQL(Objective):
    """Fits V to an upper expectile of Q, and imitates the recorded actions with weights from their advantages.

    All three losses use V as it was before the update, as in CORL. They train one shared observation encoder, at the
    critics' rate: where the recorded actions are poor, the actor's loss alone is too noisy to learn features from.
    """

    can_read_images = True
    stacks = True

    def __init__(
        self,
        profile: Profile,
        *,
        hidden: Sequence[PositiveInt],
        actor_lr: PositiveFloat,
        critic_lr: PositiveFloat,
        value_lr: PositiveFloat,
        discount: Share,
        tau: Share,
        expectile: Share,
        beta: NonNegativeFloat,
        max_weight: PositiveFloat,
        deterministic: bool,
        return_span: PositiveFloat | None,
        reward_shift: float,
        exploration_noise: NonNegativeFloat,
        actor_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0,  # earlier releases stored none
    ) -> None:
        super().__init__()
        losses.require_continuous_actions(profile, "iql")
        self.in_keys, self.out_keys = list(losses.TRANSITION_KEYS), [PRIORITY]
        actor_class = DeterministicActor if deterministic else GaussianActor
        encoder = ObservationEncoder(profile)
        self.actor = actor_class(inputs=encoder, hidden=hidden, outputs=profile.action_size)
        self.actor.net.dropout = actor_dropout
        self.critic = TwinCritic(encoder, profile.action_size, hidden)
        self.critic_target = frozen_copy(self.critic)
        self.value = MLP(encoder.size, hidden, 1)
        self.policy = Policy(profile, self.actor)
        self.scale_reward = losses.RewardScaling(profile, return_span=return_span, shift=reward_shift)
        self.actor_lr, self.critic_lr, self.value_lr = actor_lr, critic_lr, value_lr
        self.discount, self.tau, self.exploration_noise = discount, tau, exploration_noise
        self.expectile, self.beta, self.max_weight = expectile, beta, max_weight

    def stages(self) -> list[Stage]:
        optimizers = {
            self.value: Adam(self.value_lr),
            self.critic: Adam(self.critic_lr),
            self.actor: Adam(self.actor_lr, schedule="cosine"),
        }
        return [Descend(self.losses, optimizers), Track(self.critic, self.critic_target, self.tau)]

    def explore(self, inputs: TensorDictBase) -> Tensor:
        action = self.actor(self.policy.preprocess(inputs[OBSERVATION]))
        spread = self.actor.spread() if isinstance(self.actor, GaussianActor) else self.exploration_noise
        return self.policy.from_unit(with_noise(action, spread))

    def losses(self, batch: TensorDictBase) -> dict[str, Tensor]:
        state, action = self.policy.preprocess(batch[OBSERVATION]), self.policy.to_unit(batch[ACTION])
        features = self.critic.encode(state)
        with torch.no_grad():
            target_q = self.critic_target(state, action).amin(0)
            next_value = self.value(self.critic.encode(self.policy.preprocess(batch[NEXT_OBSERVATION])))
            target = losses.td_target(self.scale_reward(batch[REWARD]), batch[TERMINAL], next_value, self.discount)
        advantage = target_q - self.value(features)
        weights = losses.advantage_weights(advantage, self.beta, self.max_weight)
        td_error = self.critic(features, action) - target
        return {
            "loss_value": losses.replay_mean(batch, losses.expectile_errors(advantage, self.expectile)),
            "loss_critic": losses.replay_mean(batch, td_error.square().mean(0)),
            "loss_actor": losses.replay_mean(batch, weights * self.actor.imitation_loss(features, action)),
            "q_mean": target_q.mean(),
            **losses.priorities(batch, td_error.abs().mean(0)),
        }
