"""TD-MPC (Hansen, Wang and Su, 2022), in the offline-to-online form of FOWM (Feng et al., 2023)."""

from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from tensordict import TensorDictBase
from torch import Tensor

from rlpipe.networks.mlp import start_orthogonal
from rlpipe.networks.vision import shift
from rlpipe.networks.world import ValueNetworks, WorldModel, lower_of_two
from rlpipe.objectives import losses
from rlpipe.objectives.base import Objective, frozen_copy
from rlpipe.objectives.losses import Share
from rlpipe.objectives.stages import Adam, Descend, Stage, Track
from rlpipe.policies.mppi import PlanningPolicy
from rlpipe.policies.profile import Profile
from rlpipe.schema import ACTION, KNOWN, NEXT_OBSERVATION, OBSERVATION, PRIORITY, REWARD, TERMINAL

_COEFFICIENTS = {"consistency": 20.0, "reward": 0.5, "critic": 0.1, "value": 0.1, "actor": 0.5}
_STEP_DECAY = 0.5
_LARGEST_WEIGHT, _LARGEST_PRIORITY = 100.0, 1e4


class TDMPC(Objective):
    """Learns a latent model of dynamics, rewards and values, in which its policy plans."""

    reads_images = True

    def __init__(
        self,
        profile: Profile,
        *,
        latent_size: PositiveInt,
        width: PositiveInt,
        channels: PositiveInt,
        critics: Annotated[int, Field(ge=2)],
        horizon: PositiveInt,
        discount: Share,
        expectile: Share,
        beta: NonNegativeFloat,
        lr: PositiveFloat,
        tau: Share,
        target_every: PositiveInt,
        max_shift: NonNegativeInt,
        plan: bool,
        iterations: PositiveInt,
        samples: PositiveInt,
        elites: PositiveInt,
        temperature: NonNegativeFloat,
        uncertainty: NonNegativeFloat,
        prior: NonNegativeFloat = 0.0,  # earlier releases stored none
    ) -> None:
        super().__init__()
        losses.require_continuous_actions(profile, "tdmpc")
        losses.refuse_encoder_settings(profile, "tdmpc")
        self.in_keys, self.out_keys = list(losses.MULTI_STEP_KEYS), [PRIORITY]
        self.windows = dict.fromkeys((ACTION, NEXT_OBSERVATION, REWARD, TERMINAL, KNOWN), range(horizon))
        self.model = WorldModel(
            state_size=profile.observation_size,
            frame_sizes=[camera.size for camera in profile.cameras.values()],
            optional=profile.optional_places,
            action_size=profile.action_size,
            latent_size=latent_size,
            width=width,
            channels=channels,
            critics=critics,
        )
        self.value = ValueNetworks(latent_size, width, 1)
        start_orthogonal(self.value)
        self.encoder_target, self.critic_target = frozen_copy(self.model.encoder), frozen_copy(self.model.critic)
        self.policy = PlanningPolicy(
            profile,
            self.model,
            plan=plan,
            horizon=horizon,
            discount=discount,
            iterations=iterations,
            samples=samples,
            elites=elites,
            temperature=temperature,
            uncertainty=uncertainty,
            prior=prior,
        )
        self.discount, self.expectile, self.beta = discount, expectile, beta
        self.lr, self.tau, self.target_every, self.max_shift = lr, tau, target_every, max_shift

    def stages(self) -> list[Stage]:
        return [
            Descend(self.losses, {self.model: Adam(self.lr), self.value: Adam(self.lr)}, clip=10),
            Track(self.model.encoder, self.encoder_target, self.tau, every=self.target_every),
            Track(self.model.critic, self.critic_target, self.tau, every=self.target_every),
        ]

    def explore(self, inputs: TensorDictBase) -> Tensor:
        return self.policy.choose(inputs, explore=True)

    def losses(self, batch: TensorDictBase) -> dict[str, Tensor]:
        """Roll the model out from the first observation, and compare it with the window's steps."""
        actions = self.policy.to_unit(batch[ACTION])
        size, horizon = actions.shape[:2]
        rollout = [self.model.encoder(*self._features(batch[OBSERVATION], 0))]
        for action in actions.unbind(1):
            rollout.append(self.model.step(rollout[-1], action))
        latent, predicted = (torch.stack(part, dim=1).flatten(0, 1) for part in (rollout[:-1], rollout[1:]))
        action, reward, terminal, known = (
            x.flatten(0, 1) for x in (actions, batch[REWARD], batch[TERMINAL], batch[KNOWN])
        )

        with torch.no_grad():
            successors = self._features(batch[NEXT_OBSERVATION], 1)
            next_latent = self.encoder_target(*successors)
            target = losses.td_target(reward, terminal, self.value(self.model.encoder(*successors))[0], self.discount)
            target_q = lower_of_two(self.critic_target(latent, action))
        td_error = self.model.critic(latent, action) - target
        advantage = target_q - self.value(latent)[0]
        weights = losses.advantage_weights(advantage, self.beta, _LARGEST_WEIGHT)
        per_step = {
            "consistency": known * (predicted - next_latent).square().mean(-1, keepdim=True),
            "reward": (self.model.reward(latent, action) - reward).square(),
            "critic": td_error.square().sum(0),
            "value": losses.expectile_errors(advantage, self.expectile),
            "actor": weights * (self.model(latent.detach()) - action).square().sum(-1, keepdim=True) / horizon,
        }

        decay = losses.usable_steps(batch) * _STEP_DECAY ** torch.arange(horizon, device=action.device)[:, None]

        def per_row(values: Tensor) -> Tensor:
            return (decay * values.view(size, horizon, 1)).sum(1)

        return {
            **{
                f"loss_{name}": _COEFFICIENTS[name] * losses.replay_mean(batch, per_row(per_step[name]))
                for name in per_step
            },
            "q_mean": target_q.mean(),
            **losses.priorities(batch, per_row(td_error.abs().sum(0)).clamp(max=_LARGEST_PRIORITY)),
        }

    def _features(
        self, observation: Tensor | TensorDictBase, last_batch_axis: int
    ) -> tuple[Tensor | None, list[Tensor]]:
        state, images = self.policy.state_and_frames(observation)
        shifted = [shift(frames.flatten(0, last_batch_axis), self.max_shift) for frames in images]
        return None if state is None else state.flatten(0, last_batch_axis), shifted
