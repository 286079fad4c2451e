"""Behaviour cloning."""

from collections.abc import Sequence

from pydantic import PositiveFloat, PositiveInt
from tensordict import TensorDictBase
from torch import Tensor

from rlpipe.networks.actors import CategoricalActor, DeterministicActor
from rlpipe.networks.encoders import ObservationEncoder
from rlpipe.objectives.base import Objective
from rlpipe.objectives.stages import Adam, Descend, Stage
from rlpipe.policies.policy import Policy
from rlpipe.policies.profile import Profile
from rlpipe.schema import ACTION, OBSERVATION


class BC(Objective):
    """Mean squared error on continuous actions, and cross-entropy on discrete ones."""

    can_read_images = True
    stacks = True

    def __init__(self, profile: Profile, *, hidden: Sequence[PositiveInt], lr: PositiveFloat) -> None:
        super().__init__()
        self.in_keys = [OBSERVATION, ACTION, *profile.mask_keys]
        self.mask_keys = profile.mask_keys
        actor_class = DeterministicActor if profile.action_count is None else CategoricalActor
        self.actor = actor_class(inputs=ObservationEncoder(profile), hidden=hidden, outputs=profile.action_size)
        self.policy = Policy(profile, self.actor)
        self.values_per_action = 1 if profile.action_count else profile.action_size
        self.lr = lr

    def stages(self) -> list[Stage]:
        return [Descend(self.actor_loss, self.actor, Adam(self.lr))]

    def actor_loss(self, batch: TensorDictBase) -> Tensor:
        state, action = self.policy.preprocess(batch[OBSERVATION]), self.policy.to_unit(batch[ACTION])
        masks = [batch[key] for key in self.mask_keys]
        return self.actor.imitation_loss(state, action, *masks).mean() / self.values_per_action
