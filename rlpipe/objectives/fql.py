"""Flow Q-learning (Park, Li and Levine, 2025). With chunks, it is Q-chunking (Li, Zhou and Levine, 2025)."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from tensordict import TensorDictBase
from torch import Tensor

from rlpipe.networks.encoders import ObservationEncoder
from rlpipe.networks.mlp import MLP, start_glorot
from rlpipe.networks.one_step import OneStepActor
from rlpipe.objectives import losses
from rlpipe.objectives.base import Objective, frozen_copy
from rlpipe.objectives.losses import Share
from rlpipe.objectives.stages import Adam, Descend, Stage, Track
from rlpipe.policies.flow import OneStepPolicy
from rlpipe.policies.profile import Profile
from rlpipe.schema import ACTION, KNOWN, MASK, NEXT_OBSERVATION, OBSERVATION, PRIORITY, REWARD, TERMINAL


class FQL(Objective):
    """A flow imitates the data. The policy is distilled from it into one step, and also maximises Q.

    A chunk of actions counts as one action, whose reward is the discounted sum of its steps'.
    """

    can_read_images = stacks = True

    def __init__(
        self,
        profile: Profile,
        *,
        hidden: Sequence[PositiveInt],
        alpha: NonNegativeFloat,
        chunk: PositiveInt,
        flow_steps: PositiveInt,
        lr: PositiveFloat,
        discount: Share,
        tau: Share,
        aggregate: Literal["mean", "min"],
        normalize_q: bool,
        reward_shift: float,
    ) -> None:
        super().__init__()
        losses.require_continuous_actions(profile, "fql")
        self.in_keys, self.out_keys = [*losses.MULTI_STEP_KEYS, (MASK, ACTION)], [PRIORITY]
        self.windows = {**dict.fromkeys((ACTION, REWARD, TERMINAL, KNOWN), range(chunk)), NEXT_OBSERVATION: [chunk - 1]}
        encoders, size = [ObservationEncoder(profile) for _ in range(3)], chunk * profile.action_size
        self.actor = OneStepActor(inputs=encoders[0], hidden=hidden, action_size=profile.action_size, chunk=chunk)
        self.flow = MLP(encoders[1], hidden, size, extra_inputs=size + 1, gelu=True)
        self.critic = MLP(encoders[2], hidden, 1, extra_inputs=size, copies=2, layer_norm="after", gelu=True)
        start_glorot(self)
        self.critic_target = frozen_copy(self.critic)
        self.policy = OneStepPolicy(profile, self.actor)
        self.alpha, self.chunk, self.flow_steps, self.lr, self.tau = alpha, chunk, flow_steps, lr, tau
        self.discount, self.aggregate, self.normalize_q, self.reward_shift = (
            discount,
            aggregate,
            normalize_q,
            reward_shift,
        )

    def stages(self) -> list[Stage]:
        return [
            Descend(self.critic_loss, self.critic, Adam(self.lr)),
            Descend(self.actor_losses, {self.flow: Adam(self.lr), self.actor: Adam(self.lr)}),
            Track(self.critic, self.critic_target, self.tau),
        ]

    def critic_loss(self, batch: TensorDictBase) -> dict[str, Tensor]:
        state, action = self.policy.preprocess(batch[OBSERVATION]), self.policy.to_unit(batch[ACTION]).flatten(1)
        with torch.no_grad():
            last = self.policy.preprocess(batch[NEXT_OBSERVATION])
            following = self.actor(last).flatten(1).clamp(-1, 1)
            values = self.critic_target(self.critic_target.observation_encoder(last)[:, 0], following)
            steps = losses.MultiStep.of(batch.copy().set(REWARD, batch[REWARD] + self.reward_shift), self.discount)
            target = steps.target(values.mean(0) if self.aggregate == "mean" else values.amin(0), self.discount)
        q = self.critic(state, action)
        # A chunk that a timeout cuts short was never run to its end, so it has no target.
        errors = (q - target) * (steps.terminal | (steps.steps == self.chunk))
        return {
            "loss_critic": losses.replay_mean(batch, errors.square().mean(0)),
            "q_mean": q.mean(),
            **losses.priorities(batch, errors.abs().mean(0)),
        }

    def actor_losses(self, batch: TensorDictBase) -> dict[str, Tensor]:
        state, actions = self.policy.preprocess(batch[OBSERVATION]), self.policy.to_unit(batch[ACTION])
        features, action = self.flow.observation_encoder(state), actions.flatten(1)
        start, time = torch.randn(action.shape, device=action.device), torch.rand(len(action), 1, device=action.device)
        error = self.flow(features, start + time * (action - start), time) - (action - start)

        noise = imitated = torch.randn(action.shape, device=action.device)
        with torch.no_grad():
            for step in range(self.flow_steps):
                velocity = self.flow(features, imitated, torch.full_like(time, step / self.flow_steps))
                imitated = imitated + velocity / self.flow_steps
        chosen = self.actor.net(state, noise)
        q = self.critic(state, chosen.clamp(-1, 1)).mean(0)
        return {
            "loss_flow": (error.view_as(actions).square().mean(-1) * batch[MASK, ACTION]).mean(),
            "loss_distillation": self.alpha * (chosen - imitated.clamp(-1, 1)).square().mean(),
            "loss_q": -q.mean() / (losses.value_scale(q) if self.normalize_q else 1),
        }
