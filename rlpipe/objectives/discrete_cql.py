"""Conservative Q-learning for discrete actions (Kumar, Zhou, Tucker and Levine, 2020), on double DQN."""

from collections.abc import Sequence

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlpipe.networks.actors import CategoricalActor, masked
from rlpipe.networks.encoders import ObservationEncoder
from rlpipe.objectives import losses
from rlpipe.objectives.base import Objective, frozen_copy
from rlpipe.objectives.losses import Share
from rlpipe.objectives.stages import Adam, Descend, Stage, Track
from rlpipe.policies.policy import Policy
from rlpipe.policies.profile import Profile
from rlpipe.schema import ACTION, NEXT_OBSERVATION, OBSERVATION, PRIORITY, REWARD, TERMINAL


class DiscreteCQL(Objective):
    """Double DQN with a penalty on the values of actions other than the recorded one."""

    can_read_images = True
    stacks = True

    def __init__(
        self,
        profile: Profile,
        *,
        hidden: Sequence[PositiveInt],
        lr: PositiveFloat,
        discount: Share,
        tau: Share,
        alpha: NonNegativeFloat,
        exploration_epsilon: Share,
    ) -> None:
        super().__init__()
        losses.require_discrete_actions(profile, "discrete_cql")
        self.in_keys, self.out_keys = [*losses.TRANSITION_KEYS, *profile.mask_keys], [PRIORITY]
        self.windows = dict.fromkeys(profile.mask_keys, (0, 1))
        # Its outputs are the actions' values here, and it chooses the highest.
        self.critic = CategoricalActor(inputs=ObservationEncoder(profile), hidden=hidden, outputs=profile.action_size)
        self.critic_target = frozen_copy(self.critic)
        self.policy = Policy(profile, self.critic)
        self.lr, self.discount, self.tau, self.alpha = lr, discount, tau, alpha
        self.exploration_epsilon = exploration_epsilon

    def stages(self) -> list[Stage]:
        return [Descend(self.critic_loss, self.critic, Adam(self.lr)), Track(self.critic, self.critic_target, self.tau)]

    def epsilon(self, env_steps: int) -> float:
        return self.exploration_epsilon

    def critic_loss(self, batch: TensorDictBase) -> dict[str, Tensor]:
        with torch.no_grad():
            next_state = self.policy.preprocess(batch[NEXT_OBSERVATION])
            best = self.critic(next_state, losses.action_mask_at(batch, 1))
            next_q = self.critic_target.net(next_state).gather(-1, best[:, None])
            target = losses.td_target(batch[REWARD], batch[TERMINAL], next_q, self.discount)
        values = self.critic.net(self.policy.preprocess(batch[OBSERVATION]))
        q = values.gather(-1, self.policy.to_unit(batch[ACTION])[:, None])
        gap = (masked(values, losses.action_mask_at(batch, 0)).logsumexp(-1, keepdim=True) - q).mean()
        return {
            "loss_critic": losses.replay_mean(batch, nn.functional.smooth_l1_loss(q, target, reduction="none")),
            "loss_gap": self.alpha * gap,
            "q_mean": q.mean(),
            **losses.priorities(batch, (q - target).abs()),
        }
