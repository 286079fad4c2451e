"""Implicit Q-learning (Kostrikov, Nair and Levine, 2021) for discrete actions."""

from collections.abc import Sequence
from functools import partial

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from tensordict import TensorDictBase
from torch import Tensor

from rlpipe.networks.actors import CategoricalActor
from rlpipe.networks.encoders import ObservationEncoder
from rlpipe.networks.mlp import MLP
from rlpipe.objectives import losses
from rlpipe.objectives.base import Objective, frozen_copy
from rlpipe.objectives.losses import Share
from rlpipe.objectives.stages import Adam, Descend, Stage, Track
from rlpipe.policies.policy import Policy
from rlpipe.policies.profile import Profile
from rlpipe.schema import ACTION, ACTION_MASK, NEXT_OBSERVATION, OBSERVATION, PRIORITY, REWARD, TERMINAL


class DiscreteIQL(Objective):
    """Fits V to an upper expectile of Q, and imitates the recorded actions with weights from their advantages.

    Advantages count in units of their spread over the batch, so one `beta` suits choices that matter much and little.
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
        weight_decay: NonNegativeFloat,
        discount: Share,
        tau: Share,
        expectile: Share,
        beta: NonNegativeFloat,
        max_weight: PositiveFloat,
        exploration_epsilon: Share,
    ) -> None:
        super().__init__()
        losses.require_discrete_actions(profile, "discrete_iql")
        self.in_keys, self.out_keys = [*losses.TRANSITION_KEYS, *profile.mask_keys], [PRIORITY]
        encoder = ObservationEncoder(profile)
        self.actor = CategoricalActor(inputs=encoder, hidden=hidden, outputs=profile.action_size)
        self.critic = MLP(encoder, hidden, 1 + profile.action_size, copies=2)
        self.critic_target = frozen_copy(self.critic)
        self.value = MLP(encoder.size, hidden, 1)
        self.policy = Policy(profile, self.actor)
        self.actor_lr, self.critic_lr, self.value_lr = actor_lr, critic_lr, value_lr
        self.weight_decay = weight_decay
        self.discount, self.tau, self.exploration_epsilon = discount, tau, exploration_epsilon
        self.expectile, self.beta, self.max_weight = expectile, beta, max_weight

    def stages(self) -> list[Stage]:
        adam = partial(Adam, weight_decay=self.weight_decay)
        optimizers = {
            self.value: adam(self.value_lr),
            self.critic: adam(self.critic_lr),
            self.actor: adam(self.actor_lr, schedule="cosine"),
        }
        return [Descend(self.losses, optimizers), Track(self.critic, self.critic_target, self.tau)]

    def epsilon(self, env_steps: int) -> float:
        return self.exploration_epsilon

    def losses(self, batch: TensorDictBase) -> dict[str, Tensor]:
        state, action = self.policy.preprocess(batch[OBSERVATION]), self.policy.to_unit(batch[ACTION])
        features = (encode := self.critic.observation_encoder)(state)
        with torch.no_grad():
            target_q = _q(self.critic_target(state), action).amin(0)
            next_value = self.value(encode(self.policy.preprocess(batch[NEXT_OBSERVATION])))
            target = losses.td_target(batch[REWARD], batch[TERMINAL], next_value, self.discount)
        advantage = target_q - self.value(features)
        weights = losses.advantage_weights(advantage / losses.spread(advantage), self.beta, self.max_weight)
        td_error = _q(self.critic(features), action) - target
        imitation = self.actor.imitation_loss(features, action, batch.get(ACTION_MASK, None))
        return {
            "loss_value": losses.replay_mean(batch, losses.expectile_errors(advantage, self.expectile)),
            "loss_critic": losses.replay_mean(batch, td_error.square().mean(0)),
            "loss_actor": losses.replay_mean(batch, weights * imitation),
            "q_mean": target_q.mean(),
            **losses.priorities(batch, td_error.abs().mean(0)),
        }


def _q(outputs: Tensor, action: Tensor) -> Tensor:
    """Return both critics' values of the action. The first output is shared by all actions, so rare ones keep up."""
    return outputs[..., :1] + outputs[..., 1:].gather(-1, action[None, :, None].expand(2, -1, -1))
