"""Decision Transformer (Chen et al., 2021)."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from tensordict import TensorDictBase
from torch import Tensor

from rlpipe.errors import DataError
from rlpipe.networks.decision import DecisionNetwork
from rlpipe.networks.encoders import ObservationEncoder
from rlpipe.objectives import losses
from rlpipe.objectives.base import Objective
from rlpipe.objectives.stages import Adam, Descend, Stage
from rlpipe.policies.profile import Profile
from rlpipe.policies.returns import ReturnPolicy
from rlpipe.schema import ACTION, MASK


class DecisionTransformer(Objective):
    """Imitates each action, given the steps before it and the return that was still to come."""

    can_read_images = True
    stacks = True

    def __init__(
        self,
        profile: Profile,
        *,
        context: PositiveInt,
        width: PositiveInt,
        layers: PositiveInt,
        heads: PositiveInt,
        feedforward: PositiveInt,
        dropout: Annotated[float, Field(ge=0, lt=1)],
        longest_episode: PositiveInt,
        lr: PositiveFloat,
        weight_decay: NonNegativeFloat,
        warmup: NonNegativeInt,
        clip: PositiveFloat,
        reward_scale: PositiveFloat | None,
        target_return: float | None,
    ) -> None:
        super().__init__()
        losses.require_continuous_actions(profile, "dt")
        if profile.best_return is None or profile.return_span is None:
            raise DataError("dt needs recorded episodes with rewards. Without rewards, try algo=bc or algo=act")
        largest = max(abs(profile.best_return), abs(profile.best_return - profile.return_span))
        self.transformer = DecisionNetwork(
            inputs=ObservationEncoder(profile),
            outputs=profile.action_size,
            context=context,
            width=width,
            layers=layers,
            heads=heads,
            feedforward=feedforward,
            dropout=dropout,
            longest_episode=longest_episode,
        )
        self.transformer.reward_scale.fill_(reward_scale or 1 / (largest or 1))
        target_return = profile.best_return if target_return is None else target_return
        self.policy: ReturnPolicy = ReturnPolicy(profile, self.transformer, target_return=target_return)
        self.windows = self.policy.chunk_spec.windows
        self.in_keys = [*self.windows, (MASK, ACTION)]
        self.optimizer, self.clip = Adam(lr, weight_decay=weight_decay, warmup=warmup), clip

    def stages(self) -> list[Stage]:
        return [Descend(self.actor_loss, self.transformer, self.optimizer, clip=self.clip)]

    def actor_loss(self, batch: TensorDictBase) -> Tensor:
        errors = (self.policy.replay(batch) - self.policy.to_unit(batch[ACTION])).square().mean(-1)
        return losses.masked_mean(errors, batch[MASK, ACTION])
