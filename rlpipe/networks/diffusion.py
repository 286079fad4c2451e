"""Diffusion Policy's denoiser and its sampling loop (Chi et al., 2023), on the schedulers of diffusers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from rlpipe.errors import RlpipeError
from rlpipe.images import is_present
from rlpipe.networks.planner import Planner, sinusoids
from rlpipe.networks.registry import register, settings_from
from rlpipe.networks.unet import GROUPS, UNet
from rlpipe.networks.vision import Backbone, KeypointEncoder, crop


@register
class DiffusionNetwork(Planner):
    """Denoises `horizon` actions, which start at the oldest observation's step."""

    acting_names = ("sampler", "sampling_steps")
    noise_shape: tuple[int, int]
    alphas_cumprod: Tensor

    def __init__(
        self,
        *,
        state_size: int,
        action_size: int,
        cameras: int,
        history: int,
        horizon: int,
        widths: Sequence[int],
        kernel: int,
        step_size: int,
        condition_hidden: Sequence[int],
        blocks: Sequence[int],
        imagenet: bool,
        keypoints: int,
        crop_share: float,
        noise_steps: int,
        prediction: str,
        sampler: str,
        sampling_steps: int,
        optional: Sequence[int] = (),
    ) -> None:
        """`optional` has the places of the cameras that may be absent. An absent one's features are zeros."""
        super().__init__()
        self.settings = settings_from(locals())
        if horizon % (factor := 2 ** (len(widths) - 1)) or horizon < history:
            raise RlpipeError(f"algo.horizon={horizon} must be a multiple of {factor}, and at least algo.history")
        if any(width % GROUPS for width in widths) or kernel % 2 == 0:
            raise RlpipeError(f"algo.widths must be multiples of {GROUPS}, and algo.kernel odd")
        self.history, self.chunk = history, horizon - history + 1
        self.noise_shape, self.step_size, self.crop_share = (horizon, action_size), step_size, crop_share
        self.scheduler = _scheduler(sampler, noise_steps, sampling_steps, prediction)
        self.steps: list[int] = self.scheduler.timesteps.tolist()
        # The scheduler keeps its own on the CPU, where a CUDA graph cannot read it.
        self.register_buffer("alphas_cumprod", self.scheduler.alphas_cumprod.clone(), persistent=False)
        if sampler == "ddpm":
            advice = "Add algo.sampler=ddim algo.sampling_steps=10"
            self.export_obstacle = f"DDPM draws fresh noise at every denoising step. {advice}"

        self.backbone = Backbone(blocks, imagenet=imagenet) if cameras else None
        self.optional = optional
        self.keypoints = KeypointEncoder(self.backbone.channels, keypoints) if self.backbone else None
        sizes = [history * (state_size + cameras * 2 * keypoints), *condition_hidden]
        layers = [layer for before, after in pairwise(sizes) for layer in (nn.Linear(before, after), nn.Mish())]
        self.mix = nn.Sequential(*layers[:-1])  # the U-Net applies the last Mish
        self.embed_step = nn.Sequential(
            nn.Linear(step_size, 4 * step_size), nn.Mish(), nn.Linear(4 * step_size, step_size)
        )
        self.unet = UNet(action_size, sizes[-1] + step_size, widths, kernel)

    def forward(self, state: Tensor | None, images: list[Tensor], noise: Tensor | None = None) -> Tensor:
        condition = self.condition(state, images)
        actions = torch.randn(len(condition), *self.noise_shape, device=condition.device) if noise is None else noise
        for step in self.steps:
            predicted = self.denoise(actions, torch.full(actions.shape[:1], step, device=actions.device), condition)
            actions = self.scheduler.step(predicted, step, actions).prev_sample
        return actions[:, self.history - 1 :]

    def condition(self, state: Tensor | None, images: list[Tensor]) -> Tensor:
        features = [] if state is None else [state]
        for camera, frames in enumerate(images):
            assert self.backbone and self.keypoints
            maps = self.backbone(crop(frames.flatten(0, 1), self.crop_share, at_random=self.training))
            points = self.keypoints(maps).float().unflatten(0, frames.shape[:2])
            features.append(points.where(is_present(frames)[..., None], 0) if camera in self.optional else points)
        return self.mix(torch.cat(features, dim=-1).flatten(1))

    def add_noise(self, actions: Tensor, noise: Tensor, steps: Tensor) -> Tensor:
        kept = self.alphas_cumprod[steps, None, None]
        return kept**0.5 * actions + (1 - kept) ** 0.5 * noise

    def denoise(self, noisy: Tensor, steps: Tensor, condition: Tensor) -> Tensor:
        """Predict the noise or the clean actions, as `prediction` says."""
        code = self.embed_step(sinusoids(steps, self.step_size))
        return self.unet(noisy, torch.cat([code.float(), condition.float()], dim=-1))


def _scheduler(sampler: str, noise_steps: int, sampling_steps: int, prediction: str) -> Any:
    if sampler not in ("ddpm", "ddim"):
        raise RlpipeError(f"algo.sampler={sampler} must be ddpm or ddim")
    if not (isinstance(sampling_steps, int) and 1 <= sampling_steps <= noise_steps):
        raise RlpipeError(f"algo.sampling_steps={sampling_steps} must be from 1 to the {noise_steps} noise steps")
    from diffusers import DDIMScheduler, DDPMScheduler  # slow to import

    scheduler: Any = (DDPMScheduler if sampler == "ddpm" else DDIMScheduler)(
        noise_steps, beta_schedule="squaredcos_cap_v2", clip_sample=True, prediction_type=prediction
    )
    scheduler.set_timesteps(sampling_steps)
    return scheduler
