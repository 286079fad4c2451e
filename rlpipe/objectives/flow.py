"""Imitation of action chunks by flow matching (Lipman et al., 2023), as in pi0 (Black et al., 2024)."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlpipe.networks.encoders import ObservationEncoder
from rlpipe.networks.flow import FlowNetwork
from rlpipe.networks.image_encoders import Pretrained
from rlpipe.objectives import losses
from rlpipe.objectives.base import Objective
from rlpipe.objectives.stages import Adam, Descend, Stage
from rlpipe.policies.flow import FlowPolicy
from rlpipe.policies.profile import Profile
from rlpipe.schema import ACTION, MASK, OBSERVATION

_LARGEST_GRADIENT_NORM = 10


class Flow(Objective):
    """Learns the velocity that carries Gaussian noise along a straight line to the recorded chunk of actions."""

    reads_images = reads_instructions = stacks = True

    def __init__(
        self,
        profile: Profile,
        *,
        chunk: PositiveInt,
        execute: PositiveInt | None,
        realtime: bool,
        patch: PositiveInt,
        hidden: Sequence[PositiveInt],
        width: PositiveInt,
        heads: PositiveInt,
        feedforward: PositiveInt,
        layers: PositiveInt,
        sampling_steps: PositiveInt,
        lr: PositiveFloat,
        backbone_lr: NonNegativeFloat,
        weight_decay: NonNegativeFloat,
        warmup: NonNegativeInt,
    ) -> None:
        super().__init__()
        losses.require_continuous_actions(profile, "flow")
        self.actor = FlowNetwork(
            inputs=ObservationEncoder(profile),
            action_size=profile.action_size,
            chunk=chunk,
            patch=patch,
            hidden=hidden,
            width=width,
            heads=heads,
            feedforward=feedforward,
            layers=layers,
            sampling_steps=sampling_steps,
        )
        self.policy = FlowPolicy(profile, self.actor, execute=execute, realtime=realtime)
        self.in_keys = [OBSERVATION, ACTION, (MASK, ACTION)]
        self.windows = {**self.policy.chunk_spec.windows, ACTION: range(chunk)}
        self.adam = Adam(lr, betas=(0.9, 0.99), weight_decay=weight_decay, schedule="cosine", warmup=warmup)
        self.backbone_lr = backbone_lr

    def stages(self) -> list[Stage]:
        encoders = [each for each in self.actor.modules() if isinstance(each, Pretrained) and each.pretrained]
        slower = replace(self.adam, lr=self.backbone_lr)
        groups: dict[nn.Module, Adam] = {each.backbone: slower for each in encoders if not each.frozen}
        return [Descend(self.flow_loss, groups | {self.actor: self.adam}, clip=_LARGEST_GRADIENT_NORM)]

    def flow_loss(self, batch: TensorDictBase) -> Tensor:
        """Return the velocity's squared error, over the actions that lie inside the episode."""
        actions = self.policy.targets(batch)
        noise = torch.randn(actions.shape, device=actions.device)
        time = torch.rand(len(actions), 1, device=actions.device)
        condition = self.actor.condition(self.policy.preprocess(batch[OBSERVATION]))[:, 0]
        velocity = self.actor.velocity(noise + time[..., None] * (actions - noise), time, condition)
        return losses.masked_mean((velocity - (actions - noise)).square().mean(-1), batch[MASK, ACTION])
