"""Goal-conditioned behaviour cloning (Lynch et al., 2019), as in OGBench (Park et al., 2025)."""

from collections.abc import Sequence

from pydantic import PositiveFloat, PositiveInt
from tensordict import TensorDictBase
from torch import Tensor

from rlpipe.networks.encoders import ObservationEncoder
from rlpipe.networks.goals import GoalActor
from rlpipe.objectives.base import Objective
from rlpipe.objectives.stages import Adam, Descend, Stage
from rlpipe.policies.goals import GoalPolicy
from rlpipe.policies.profile import Profile
from rlpipe.schema import ACTION, GOALS, OBSERVATION, Goals


class GCBC(Objective):
    """Imitates each action, given an observation from later in its episode as the goal."""

    can_read_images = stacks = True

    def __init__(self, profile: Profile, *, hidden: Sequence[PositiveInt], lr: PositiveFloat) -> None:
        super().__init__()
        self.in_keys, self.goals = [OBSERVATION, ACTION], {"actor": Goals()}
        self.actor = GoalActor(
            inputs=ObservationEncoder(profile),
            hidden=hidden,
            outputs=profile.action_size,
            discrete=bool(profile.action_count),
        )
        self.policy = GoalPolicy(profile, self.actor)
        self.lr = lr

    def stages(self) -> list[Stage]:
        return [Descend(self.actor_loss, self.actor, Adam(self.lr))]

    def actor_loss(self, batch: TensorDictBase) -> Tensor:
        keys = (OBSERVATION, (GOALS, "actor", OBSERVATION))
        state, goal = (self.actor.encode(self.policy.preprocess(batch[key])) for key in keys)
        return self.actor.surprise(self.actor.net(state, goal), self.policy.to_unit(batch[ACTION])).mean()
