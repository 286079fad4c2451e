"""Conservative Q-learning (Kumar, Zhou, Tucker and Levine, 2020)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlpipe.networks.actors import SquashedActor
from rlpipe.networks.encoders import Observation, ObservationEncoder
from rlpipe.networks.mlp import TwinCritic, start_orthogonal
from rlpipe.objectives import losses
from rlpipe.objectives.base import Objective, frozen_copy
from rlpipe.objectives.losses import Share
from rlpipe.objectives.stages import Adam, Descend, Stage, Track
from rlpipe.policies.policy import Policy
from rlpipe.policies.profile import Profile
from rlpipe.schema import ACTION, NEXT_OBSERVATION, OBSERVATION, PRIORITY, REWARD, TERMINAL


class CQL(Objective):
    """SAC whose critics also close the gap between their soft maximum over actions and the recorded action's value."""

    can_read_images = True
    stacks = True

    def __init__(
        self,
        profile: Profile,
        *,
        actor_hidden: Sequence[PositiveInt],
        hidden: Sequence[PositiveInt],
        actor_lr: PositiveFloat,
        critic_lr: PositiveFloat,
        temperature: PositiveFloat,
        discount: Share,
        tau: Share,
        alpha: NonNegativeFloat,
        action_samples: PositiveInt,
        backup_samples: PositiveInt,
        target_gap: float | None,
        gap_floor: float | None,
        normalize: bool,
        return_span: PositiveFloat | None,
        reward_scale: PositiveFloat,
        reward_shift: float,
    ) -> None:
        super().__init__()
        losses.require_continuous_actions(profile, "cql")
        self.in_keys, self.out_keys = list(losses.TRANSITION_KEYS), [PRIORITY]
        self.actor = SquashedActor(inputs=ObservationEncoder(profile), hidden=actor_hidden, outputs=profile.action_size)
        self.critic = TwinCritic(ObservationEncoder(profile), profile.action_size, hidden)
        start_orthogonal(self.critic.net.hidden, gain=2**0.5)
        start_orthogonal(self.critic.net.head, gain=0.01)
        self.critic_target = frozen_copy(self.critic)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(temperature)))
        self.log_multiplier = nn.Parameter(torch.tensor(1.0), requires_grad=target_gap is not None)
        self.policy = Policy(profile if normalize else profile.unnormalized(), self.actor)
        self.scale_reward = losses.RewardScaling(
            profile, return_span=return_span, scale=reward_scale, shift=reward_shift
        )
        self.target_entropy = -profile.action_size
        self.actor_lr, self.critic_lr, self.discount, self.tau = actor_lr, critic_lr, discount, tau
        self.alpha, self.target_gap, self.gap_floor = alpha, target_gap, gap_floor
        self.action_samples, self.backup_samples = action_samples, backup_samples

    def stages(self) -> list[Stage]:
        critic_side: list[Any] = [self.critic] if self.target_gap is None else [self.critic, self.log_multiplier]
        return [
            Descend(self.critic_loss, dict.fromkeys(critic_side, Adam(self.critic_lr))),
            Descend(self.actor_loss, dict.fromkeys([self.actor, self.log_temperature], Adam(self.actor_lr))),
            Track(self.critic, self.critic_target, self.tau),
        ]

    def explore(self, inputs: TensorDictBase) -> Tensor:
        return self.policy.from_unit(self.actor.sample(self.policy.preprocess(inputs[OBSERVATION]))[0])

    def critic_loss(self, batch: TensorDictBase) -> dict[str, Tensor]:
        state, action = self.policy.preprocess(batch[OBSERVATION]), self.policy.to_unit(batch[ACTION])
        with torch.no_grad():
            next_state = self.policy.preprocess(batch[NEXT_OBSERVATION])
            next_actions, _ = self.actor.sample(next_state, self.backup_samples)
            next_q = self.critic_target.of_candidates(next_state, next_actions).amin(0).amax(0)
            target = losses.td_target(self.scale_reward(batch[REWARD]), batch[TERMINAL], next_q, self.discount)
            proposals, log_densities = self._proposals(state, next_state)
        values = self.critic.of_candidates(state, torch.cat([action[None], proposals]))
        q = values[:, 0]
        gaps = (values[:, 1:] - log_densities).logsumexp(1) - q
        gap = (gaps if self.gap_floor is None else gaps.clamp(min=self.gap_floor)).mean()
        return losses.twin_critic_loss(batch, q, target) | self._gap_losses(gap, critics=len(q)) | {"gap": gap}

    def actor_loss(self, batch: TensorDictBase) -> dict[str, Tensor]:
        state, temperature = self.policy.preprocess(batch[OBSERVATION]), self.log_temperature.exp().detach()
        action, log_density = self.actor.sample(state)
        entropy = -log_density.mean()
        return {
            "loss_actor": -temperature * entropy - self.critic(state, action).amin(0).mean(),
            "loss_temperature": self.log_temperature * (entropy.detach() - self.target_entropy),
            "entropy": entropy,
            "temperature": temperature,
        }

    def _proposals(self, state: Observation, next_state: Observation) -> tuple[Tensor, Tensor]:
        """Return (samples, B, A) actions that estimate the soft maximum, and their log-densities."""
        here, here_density = self.actor.sample(state, self.action_samples)
        there, there_density = self.actor.sample(next_state, self.action_samples)
        uniform = 2 * torch.rand(here.shape, device=here.device) - 1
        uniform_density = torch.full_like(here_density, here.shape[-1] * math.log(0.5))
        return torch.cat([here, there, uniform]), torch.cat([here_density, there_density, uniform_density])

    def _gap_losses(self, gap: Tensor, *, critics: int) -> dict[str, Tensor]:
        if self.target_gap is None:
            return {"loss_gap": critics * self.alpha * gap}
        multiplier, excess = self.log_multiplier.exp().clamp(max=1e6), self.alpha * (gap - self.target_gap)
        return {
            "loss_gap": critics * multiplier.detach() * excess,
            "loss_multiplier": -multiplier * excess.detach(),
            "multiplier": multiplier,
        }
