"""The base of the objectives that imitate chunks of actions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, PositiveInt
from tensordict import TensorDictBase
from torch import nn

from rlpipe.networks.planner import Planner
from rlpipe.objectives.base import Objective
from rlpipe.objectives.stages import Adam, Descend

Blocks = Annotated[Sequence[PositiveInt], Field(min_length=1, max_length=4)]

_LARGEST_GRADIENT_NORM = 10


class ChunkImitation(Objective):
    """Trains an actor whose image backbone, if it has one, may be pretrained and has its own learning rate."""

    reads_images = True
    actor: Planner

    def __init__(self, pretrained: str | None, backbone_lr: float) -> None:
        super().__init__()
        self.pretrained, self.backbone_lr = pretrained, backbone_lr

    def load_pretrained(self) -> None:
        if self.actor.backbone and self.pretrained is not None:
            self.actor.backbone.load_pretrained(self.pretrained)

    def descend(self, loss: Callable[[TensorDictBase], Any], adam: Adam) -> Descend:
        groups: dict[nn.Module, Adam] = {}
        if self.actor.backbone:
            groups[self.actor.backbone] = replace(adam, lr=self.backbone_lr)
        return Descend(loss, groups | {self.actor: adam}, clip=_LARGEST_GRADIENT_NORM)
