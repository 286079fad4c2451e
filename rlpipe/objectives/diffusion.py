"""Diffusion Policy (Chi et al., 2023), with the convolutional denoiser."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from tensordict import TensorDictBase
from torch import Tensor

from rlpipe.networks.diffusion import DiffusionNetwork
from rlpipe.objectives import losses, planning
from rlpipe.objectives.stages import Adam, Stage
from rlpipe.policies.chunks import ChunkPolicy
from rlpipe.policies.profile import Profile
from rlpipe.schema import ACTION, OBSERVATION


class Diffusion(planning.ChunkImitation):
    """Imitates chunks of actions by learning to remove noise from them."""

    actor: DiffusionNetwork

    def __init__(
        self,
        profile: Profile,
        *,
        history: PositiveInt,
        horizon: PositiveInt,
        execute: PositiveInt | None,
        widths: Annotated[Sequence[PositiveInt], Field(min_length=1)],
        kernel: PositiveInt,
        step_size: PositiveInt,
        condition_hidden: Sequence[PositiveInt],
        blocks: planning.Blocks,
        pretrained: str | None,
        keypoints: PositiveInt,
        crop_share: Annotated[float, Field(gt=0, le=1)],
        noise_steps: PositiveInt,
        prediction: Literal["epsilon", "sample"],
        sampler: Literal["ddpm", "ddim"],
        sampling_steps: PositiveInt,
        lr: PositiveFloat,
        backbone_lr: NonNegativeFloat,
        weight_decay: NonNegativeFloat,
        warmup: NonNegativeInt,
    ) -> None:
        super().__init__(pretrained, backbone_lr)
        losses.require_continuous_actions(profile, "diffusion")
        losses.refuse_encoder_settings(profile, "diffusion")
        self.actor = DiffusionNetwork(
            state_size=profile.observation_size + profile.text_size,
            action_size=profile.action_size,
            cameras=len(profile.cameras),
            optional=profile.optional_places,
            history=history,
            horizon=horizon,
            widths=widths,
            kernel=kernel,
            step_size=step_size,
            condition_hidden=condition_hidden,
            blocks=blocks,
            imagenet=pretrained is not None,
            keypoints=keypoints,
            crop_share=crop_share,
            noise_steps=noise_steps,
            prediction=prediction,
            sampler=sampler,
            sampling_steps=sampling_steps,
        )
        if (low := profile.observation_low) is not None and (high := profile.observation_high) is not None:
            profile = replace(profile, observation_mean=(high + low) / 2, observation_std=(high - low) / 2)
        self.policy = ChunkPolicy(profile, self.actor, execute=execute, ensemble=None)
        self.in_keys = [OBSERVATION, ACTION]
        self.windows = {**self.policy.chunk_spec.windows, ACTION: range(1 - history, 1 - history + horizon)}
        self.noise_steps, self.prediction = noise_steps, prediction
        self.adam = Adam(lr, betas=(0.95, 0.999), weight_decay=weight_decay, schedule="cosine", warmup=warmup)

    def stages(self) -> list[Stage]:
        return [self.descend(self.denoising_loss, self.adam)]

    def denoising_loss(self, batch: TensorDictBase) -> Tensor:
        """Return the squared error. As published, it includes the repeated actions that pad an episode's edges."""
        actions = self.policy.targets(batch)
        noise = torch.randn(actions.shape, device=actions.device)
        steps = torch.randint(self.noise_steps, actions.shape[:1], device=actions.device)
        noisy = self.actor.add_noise(actions, noise, steps)
        predicted = self.actor.denoise(
            noisy, steps, self.actor.condition(*self.policy.state_and_frames(batch[OBSERVATION]))
        )
        return (predicted - (noise if self.prediction == "epsilon" else actions)).square().mean()
