"""Deep Q-learning (Mnih et al., 2015), with double Q, dueling heads and n-step returns."""

from collections.abc import Sequence

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from tensordict import TensorDictBase
from torch import Tensor

from rlpipe.networks.encoders import ObservationEncoder
from rlpipe.networks.q import QNetwork
from rlpipe.objectives import losses
from rlpipe.objectives.base import Objective, frozen_copy
from rlpipe.objectives.losses import Share
from rlpipe.objectives.stages import Adam, Descend, Stage, Track
from rlpipe.policies.heads import HeadPolicy
from rlpipe.policies.profile import Profile
from rlpipe.schema import (
    ACTION,
    ACTION_MASK,
    ENV_INDEX,
    KNOWN,
    NEXT_OBSERVATION,
    OBSERVATION,
    PRIORITY,
    REWARD,
    TERMINAL,
)
from rlpipe.torch_private import tree_map


class DQN(Objective):
    """Q-learning with a target network. With several environments, each has its own head on shared layers."""

    can_read_images = True

    def __init__(
        self,
        profile: Profile,
        *,
        hidden: Sequence[PositiveInt],
        head_hidden: Sequence[PositiveInt],
        dueling: bool,
        double: bool,
        n_step: PositiveInt,
        discount: Share,
        lr: PositiveFloat,
        target_every: PositiveInt,
        epsilon_start: Share,
        epsilon_end: Share,
        epsilon_steps: NonNegativeInt,
    ) -> None:
        super().__init__()
        losses.require_discrete_actions(profile, "dqn")
        self.critic = QNetwork(
            inputs=ObservationEncoder(profile),
            hidden=hidden,
            head_hidden=head_hidden,
            outputs=profile.action_size,
            dueling=dueling,
            envs=profile.envs,
        )
        self.critic_target = frozen_copy(self.critic)
        self.policy = HeadPolicy(profile, self.critic)
        self.in_keys = [*losses.MULTI_STEP_KEYS, *([ENV_INDEX] if self.critic.heads > 1 else []), *profile.mask_keys]
        self.out_keys = [PRIORITY]
        # Only the window's last successor is read. Past an episode's end, that is its last row's.
        self.windows = {
            OBSERVATION: (0, n_step - 1),
            NEXT_OBSERVATION: (n_step - 1,),
            **dict.fromkeys((REWARD, TERMINAL, KNOWN), range(n_step)),
            **dict.fromkeys(profile.mask_keys, (n_step,)),
        }
        self.double, self.discount, self.lr, self.target_every = double, discount, lr, target_every
        self.epsilon_start, self.epsilon_end, self.epsilon_steps = epsilon_start, epsilon_end, epsilon_steps

    def stages(self) -> list[Stage]:
        return [
            Descend(self.critic_loss, self.critic, Adam(self.lr, eps=1.5e-4), clip=10),
            Track(self.critic, self.critic_target, tau=1.0, every=self.target_every),
        ]

    def epsilon(self, env_steps: int) -> float:
        left = 1 - env_steps / self.epsilon_steps if env_steps < self.epsilon_steps else 0
        return self.epsilon_end + left * (self.epsilon_start - self.epsilon_end)

    def explore(self, inputs: TensorDictBase) -> Tensor:
        return self.critic(self.policy.preprocess(inputs[OBSERVATION]), inputs.get(ENV_INDEX, None))

    def critic_loss(self, batch: TensorDictBase) -> dict[str, Tensor]:
        states, head = self.policy.preprocess(batch[OBSERVATION]), batch.get(ENV_INDEX, None)
        with torch.no_grad():
            # A last row with no recorded successor gives no step, but its own observation to bootstrap from.
            last = tree_map(
                lambda after, own: after[:, 0].where(_per_row(batch[KNOWN][:, -1], after.ndim - 1), own[:, 1]),
                self.policy.preprocess(batch[NEXT_OBSERVATION]),
                states,
            )
            values = self.critic_target.values(last, head)
            allowed = _last_mask(batch)
            best = self.critic.greedy(self.critic.values(last, head) if self.double else values, allowed, keepdim=True)
            target = losses.MultiStep.of(batch, self.discount).target(values.gather(-1, best), self.discount)
        first = tree_map(lambda values: values[:, 0], states)
        q = self.critic.values(first, head).gather(-1, self.policy.to_unit(batch[ACTION])[:, None])
        return {
            "loss_critic": losses.replay_mean(batch, torch.nn.functional.huber_loss(q, target, reduction="none")),
            "q_mean": q.mean(),
            **losses.priorities(batch, (q - target).abs()),
        }


def _last_mask(batch: TensorDictBase) -> Tensor | None:
    """Return the actions that are allowed where the target bootstraps: n steps on, or in an episode's last row."""
    if (allowed := losses.action_mask_at(batch, 0)) is None:
        return None
    return allowed.where(batch[KNOWN][:, -1], batch[ACTION_MASK][:, 0])


def _per_row(flags: Tensor, axes: int) -> Tensor:
    """Give (B, 1) flags as many axes as the values that they choose between."""
    return flags if flags.ndim == axes else _per_row(flags[..., None], axes)
