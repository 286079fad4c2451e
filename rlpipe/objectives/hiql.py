"""Hierarchical implicit Q-learning (Park, Ghosh, Eysenbach and Levine, 2023), as in OGBench."""

from collections.abc import Sequence

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlpipe.networks.encoders import ObservationEncoder
from rlpipe.networks.goals import HierarchicalActor, on_sphere, value_mlp
from rlpipe.objectives import losses
from rlpipe.objectives.base import Objective, frozen_copy
from rlpipe.objectives.losses import Share
from rlpipe.objectives.stages import Adam, Descend, Stage, Track
from rlpipe.policies.goals import GoalPolicy
from rlpipe.policies.profile import Profile
from rlpipe.schema import ACTION, GOALS, KNOWN, NEXT_OBSERVATION, OBSERVATION, Goals

_LARGEST_WEIGHT = 100.0
_READ = (
    *(OBSERVATION, NEXT_OBSERVATION, (GOALS, "value", OBSERVATION)),
    *((GOALS, "low", OBSERVATION), (GOALS, "high", OBSERVATION), (GOALS, "high", "subgoal")),
)


class _Value(nn.Module):
    """Two value functions, which see the goal only through a short representation of it and the state."""

    def __init__(self, profile: Profile, hidden: Sequence[int], goal_size: int) -> None:
        super().__init__()
        self.encode = ObservationEncoder(profile)
        self.representation = value_mlp(2 * self.encode.size, hidden, goal_size)
        self.twins = value_mlp(self.encode.size + goal_size, hidden, copies=2)

    def represent(self, state: Tensor, goal: Tensor) -> Tensor:
        return on_sphere(self.representation(state, goal))

    def forward(self, state: Tensor, goal: Tensor) -> Tensor:
        return self.twins(state, self.represent(state, goal))


class HIQL(Objective):
    """One value function trains two policies: the high level picks a subgoal, and the low level goes there."""

    can_read_images = stacks = True

    def __init__(
        self,
        profile: Profile,
        *,
        hidden: Sequence[PositiveInt],
        lr: PositiveFloat,
        discount: Share,
        tau: Share,
        expectile: Share,
        beta: NonNegativeFloat,
        subgoal_steps: PositiveInt,
        goal_size: PositiveInt,
        current_goals: Share,
        random_goals: Share,
        actor_random_goals: Share,
    ) -> None:
        super().__init__()
        self.in_keys = [OBSERVATION, ACTION, NEXT_OBSERVATION, KNOWN]
        self.goals = {
            "value": Goals(current=current_goals, random=random_goals, discount=discount),
            "low": Goals(steps=subgoal_steps),
            "high": Goals(random=actor_random_goals, subgoal_steps=subgoal_steps),
        }
        self.actor = HierarchicalActor(
            inputs=ObservationEncoder(profile),
            hidden=hidden,
            outputs=profile.action_size,
            discrete=bool(profile.action_count),
            goal_size=goal_size,
        )
        self.value = _Value(profile, hidden, goal_size)
        self.value_target = frozen_copy(self.value)
        self.policy = GoalPolicy(profile, self.actor)
        self.lr, self.discount, self.tau, self.expectile, self.beta = lr, discount, tau, expectile, beta

    def stages(self) -> list[Stage]:
        optimizers = {self.value: Adam(self.lr), self.actor: Adam(self.lr)}
        return [Descend(self.losses, optimizers), Track(self.value, self.value_target, self.tau)]

    def losses(self, batch: TensorDictBase) -> dict[str, Tensor]:
        seen = [self.policy.preprocess(batch[key]) for key in _READ]
        state, successor, goal, near_goal, far_goal, subgoal = map(self.value.encode, seen)
        with torch.no_grad():
            old_state, old_successor, old_goal = map(self.value_target.encode, seen[:3])
            reached = batch[GOALS, "value", "reached"]
            # Each network takes all of its inputs in one pass, which is faster than several.
            old = self.value_target(torch.cat([old_successor, old_state]), torch.cat([old_goal, old_goal]))
            next_values, old_values = old.chunk(2, dim=1)
            targets = losses.goal_target(reached, next_values, self.discount)
            # The sign comes from the target networks, and not from the error itself, which would bias it upwards.
            is_better = targets.amin(0) >= old_values.mean(0)
            starts = torch.cat([state, successor, state, subgoal, state])
            ends = self.value.represent(starts, torch.cat([near_goal, near_goal, far_goal, far_goal, subgoal]))
            near, *_, wanted = ends.chunk(5)
            compared = self.value.twins(starts[: -len(state)], ends[: -len(state)]).mean(0)
            low_before, low_after, high_before, high_after = compared.chunk(4)
            low_gain, high_gain = low_after - low_before, high_after - high_before

        values, features = self.value(state, goal), self.actor.encode(seen[0])
        errors = torch.where(is_better, self.expectile, 1 - self.expectile) * (targets - values).square().sum(0)
        low = self.actor.surprise(self.actor.net(features, near), self.policy.to_unit(batch[ACTION]))
        high = (self.actor.high(features, self.actor.encode(seen[4])) - wanted).square().sum(-1, keepdim=True) / 2
        per_row = {
            "loss_value": errors,
            "loss_low": losses.advantage_weights(low_gain, self.beta, _LARGEST_WEIGHT) * low,
            "loss_high": losses.advantage_weights(high_gain, self.beta, _LARGEST_WEIGHT) * high,
        }
        return {name: (batch[KNOWN] * each).mean() for name, each in per_row.items()} | {"v_mean": values.mean()}
