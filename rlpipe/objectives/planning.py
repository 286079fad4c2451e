"""What the objectives that imitate chunks of actions share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import Field, PositiveInt
from torch import nn

from rlpipe.networks.planner import Planner
from rlpipe.objectives.stages import Adam

Blocks = Annotated[Sequence[PositiveInt], Field(min_length=1, max_length=4)]


def optimizers(actor: Planner, adam: Adam, backbone_lr: float) -> dict[nn.Module, Adam]:
    """The image backbone, where there is one, has a learning rate of its own."""
    return {**({actor.backbone: replace(adam, lr=backbone_lr)} if actor.backbone else {}), actor: adam}
