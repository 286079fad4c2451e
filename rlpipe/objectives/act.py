"""Action Chunking with Transformers (Zhao, Kumar, Levine and Finn, 2023)."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from tensordict import TensorDictBase
from torch import Tensor

from rlpipe.networks.act import ACTNetwork
from rlpipe.objectives import losses, planning
from rlpipe.objectives.losses import Share
from rlpipe.objectives.stages import Adam, Stage
from rlpipe.policies.chunks import ChunkPolicy
from rlpipe.policies.profile import Profile
from rlpipe.schema import ACTION, MASK, OBSERVATION

_SMALLEST_SPREAD = 0.01  # of half the action's range, so that a joint that hardly moves does not fill the loss


class ACT(planning.ChunkImitation):
    """Imitates chunks of actions with a conditional VAE."""

    actor: ACTNetwork

    def __init__(
        self,
        profile: Profile,
        *,
        chunk: PositiveInt,
        execute: PositiveInt | None,
        ensemble: float | None,
        width: PositiveInt,
        heads: PositiveInt,
        feedforward: PositiveInt,
        dropout: Share,
        latent_size: PositiveInt,
        latent_layers: PositiveInt,
        encoder_layers: PositiveInt,
        decoder_layers: PositiveInt,
        distinct_queries: bool,
        blocks: planning.Blocks,
        pretrained: str | None,
        kl_weight: NonNegativeFloat,
        lr: PositiveFloat,
        backbone_lr: NonNegativeFloat,
        weight_decay: NonNegativeFloat,
    ) -> None:
        super().__init__(pretrained, backbone_lr)
        losses.require_continuous_actions(profile, "act")
        losses.refuse_encoder_settings(profile, "act")
        self.actor = ACTNetwork(
            state_size=profile.observation_size + profile.text_size,
            action_size=profile.action_size,
            cameras=len(profile.cameras),
            optional=profile.optional_places,
            chunk=chunk,
            width=width,
            heads=heads,
            feedforward=feedforward,
            dropout=dropout,
            latent_size=latent_size,
            latent_layers=latent_layers,
            encoder_layers=encoder_layers,
            decoder_layers=decoder_layers,
            distinct_queries=distinct_queries,
            blocks=blocks,
            imagenet=pretrained is not None,
        )
        self.policy = ChunkPolicy(profile, self.actor, execute=execute, ensemble=ensemble)
        if profile.action_mean is not None and profile.action_std is not None:
            mean = self.policy.to_unit(profile.action_mean)
            self.actor.action_mean = mean
            self.actor.action_std = (self.policy.to_unit(profile.action_mean + profile.action_std) - mean).clamp(
                min=_SMALLEST_SPREAD
            )
        self.in_keys = [OBSERVATION, ACTION, (MASK, ACTION)]
        self.windows = {**self.policy.chunk_spec.windows, ACTION: range(chunk)}
        self.kl_weight = kl_weight
        self.adam = Adam(lr, weight_decay=weight_decay)

    def stages(self) -> list[Stage]:
        return [self.descend(self.losses, self.adam)]

    def losses(self, batch: TensorDictBase) -> dict[str, Tensor]:
        state, images = self.policy.state_and_frames(batch[OBSERVATION])
        actions, mask = self.actor.standardize(self.policy.targets(batch)), batch[MASK, ACTION]
        mean, log_variance = self.actor.posterior(state, actions, mask)
        latent = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        errors = (self.actor.decode(state, images, latent) - actions).abs().mean(-1)
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(-1).mean() / 2
        return {"loss_l1": losses.masked_mean(errors, mask), "loss_kl": self.kl_weight * divergence}
