"""Goal-conditioned implicit Q-learning, as in OGBench (Park et al., 2025)."""

from collections.abc import Sequence

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlpipe.networks.encoders import ObservationEncoder
from rlpipe.networks.goals import GoalActor, value_mlp
from rlpipe.objectives import losses
from rlpipe.objectives.base import Objective, frozen_copy
from rlpipe.objectives.losses import Share
from rlpipe.objectives.stages import Adam, Descend, Stage, Track
from rlpipe.policies.goals import GoalPolicy
from rlpipe.policies.profile import Profile
from rlpipe.schema import ACTION, GOALS, KNOWN, NEXT_OBSERVATION, OBSERVATION, Goals


class GCIQL(Objective):
    """Learns how far every goal is, with a reward of -1 for each step. The actor follows Q, and stays near the data."""

    can_read_images = stacks = True

    def __init__(
        self,
        profile: Profile,
        *,
        hidden: Sequence[PositiveInt],
        lr: PositiveFloat,
        discount: Share,
        tau: Share,
        expectile: Share,
        alpha: NonNegativeFloat,
        current_goals: Share,
        random_goals: Share,
        actor_random_goals: Share,
    ) -> None:
        super().__init__()
        losses.require_continuous_actions(profile, "gciql")
        self.in_keys = [OBSERVATION, ACTION, NEXT_OBSERVATION, KNOWN]
        self.goals = {
            "value": Goals(current=current_goals, random=random_goals, discount=discount),
            "actor": Goals(random=actor_random_goals),
        }
        self.actor = GoalActor(
            inputs=ObservationEncoder(profile), hidden=hidden, outputs=profile.action_size, discrete=False
        )
        encoder = ObservationEncoder(profile)
        twins = value_mlp(2 * encoder.size + profile.action_size, hidden, copies=2)
        self.critic = nn.ModuleDict({"encode": encoder, "q": twins})
        self.critic_target = frozen_copy(self.critic)
        self.value = value_mlp(2 * encoder.size, hidden)
        self.policy = GoalPolicy(profile, self.actor)
        self.lr, self.discount, self.tau, self.expectile, self.alpha = lr, discount, tau, expectile, alpha

    def stages(self) -> list[Stage]:
        return [
            Descend(self.critic_losses, {self.value: Adam(self.lr), self.critic: Adam(self.lr)}),
            Descend(self.actor_loss, self.actor, Adam(self.lr)),
            Track(self.critic, self.critic_target, self.tau),
        ]

    def critic_losses(self, batch: TensorDictBase) -> dict[str, Tensor]:
        seen = [self.policy.preprocess(batch[key]) for key in (OBSERVATION, (GOALS, "value", OBSERVATION))]
        (state, goal), action = map(self.critic["encode"], seen), self.policy.to_unit(batch[ACTION])
        with torch.no_grad():
            target_q = self.critic_target["q"](*map(self.critic_target["encode"], seen), action).amin(0)
            next_value = self.value(self.critic["encode"](self.policy.preprocess(batch[NEXT_OBSERVATION])), goal)
            target = losses.goal_target(batch[GOALS, "value", "reached"], next_value, self.discount)
        errors = losses.expectile_errors(target_q - self.value(state, goal), self.expectile)
        return {
            "loss_value": errors.mean(),
            "loss_critic": (batch[KNOWN] * (self.critic["q"](state, goal, action) - target).square().sum(0)).mean(),
            "q_mean": target_q.mean(),
        }

    def actor_loss(self, batch: TensorDictBase) -> Tensor:
        seen = [self.policy.preprocess(batch[key]) for key in (OBSERVATION, (GOALS, "actor", OBSERVATION))]
        mean = self.actor.net(*map(self.actor.encode, seen))
        q = self.critic["q"](*map(self.critic["encode"], seen), mean.clamp(-1, 1)).amin(0)
        imitation = self.actor.surprise(mean, self.policy.to_unit(batch[ACTION])).mean()
        return self.alpha * imitation - q.mean() / losses.value_scale(q)
