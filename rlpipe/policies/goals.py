"""A policy that is told which observation to reach."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlpipe import schema
from rlpipe.errors import DataError, RlpipeError
from rlpipe.networks.goals import GoalActor
from rlpipe.policies.policy import Policy, policy_for
from rlpipe.policies.profile import Profile
from rlpipe.schema import Key

_BESIDE = "the observation beside the goal"


@policy_for(GoalActor)
class GoalPolicy(Policy):
    """Takes a `goal` beside the `observation`, with the same parts. Its actor is called with both, preprocessed."""

    def __init__(self, profile: Profile, actor: nn.Module) -> None:
        super().__init__(profile, actor)
        if self.language:
            raise RlpipeError("a goal-conditioned policy reads no instructions, so encoder.language must be false")
        self.goal_keys = {key: _goal_key(key) for key in self.inputs}
        self.in_keys = [*self.inputs, *self.goal_keys.values()]

    def act(self, observation: Any, *, reward: Any = None, goal: Any = None) -> Any:
        """As `Policy.act`. The goal is an observation too, given as `goal` or under that key of a dict."""
        if goal is not None:
            observation = {_BESIDE: observation, schema.GOAL: goal}
        return super().act(observation, reward=reward)

    def goal_inputs(self, goal: Any) -> dict[Key, Tensor]:
        """Return the checked inputs in a goal, which may be anything that `act` takes as an observation."""
        try:
            found = super()._find(goal)
        except DataError as error:
            raise DataError(f"in the goal, {error}") from error
        return {own: found[key] for key, own in self.goal_keys.items() if key in found}

    def extra_examples(self, count: int) -> dict[Key, Tensor]:
        rng, examples = torch.Generator().manual_seed(count), super().extra_examples(count)
        for key, shape in self.inputs.items():
            frames = torch.randint(256, (count, *shape), dtype=torch.uint8, generator=rng)
            examples[self.goal_keys[key]] = frames if key in self.encoded_inputs else frames / 255
        return examples

    def _find(self, observation: Any) -> dict[Key, Tensor]:
        given = dict(observation.items()) if isinstance(observation, Mapping | TensorDictBase) else {}
        parts = {name[5:]: given.pop(name) for name in list(given) if str(name)[:5] in ("goal.", "goal/")}
        if (goal := given.pop(schema.GOAL, parts or None)) is None:
            raise DataError("this policy needs a goal: act(observation, goal=...), or a dict with the key 'goal'")
        inputs = super()._find(given.get(_BESIDE, given))
        first = next(key for key in self.inputs if key in inputs)
        batch = inputs[first].shape[: -len(self.inputs[first])]
        for key, value in (goals := self.goal_inputs(goal)).items():  # one goal serves a batch
            if value.ndim == len(self.inputs[_observation_key(key)]):
                goals[key] = value.expand(*batch, *value.shape)
        return inputs | goals

    def _act(self, observation: Any, tensordict: TensorDictBase) -> Tensor:
        if (goal := tensordict.get(schema.GOAL, None)) is None:
            raise DataError(f"the policy needs {schema.GOAL!r} beside {schema.OBSERVATION!r}")
        goals, batch = self._read(TensorDict({schema.OBSERVATION: goal}))
        first = next(iter(observation.values())) if isinstance(observation, dict) else observation
        if first.shape[: len(batch)] != batch:
            raise DataError(f"the policy needs one goal for each observation, but got {tuple(batch)} goals")
        return self.module.actor(observation, self.preprocess(TensorDict(goals)[schema.OBSERVATION]))


def _goal_key(key: Key) -> Key:
    return schema.GOAL if key == schema.OBSERVATION else (schema.GOAL, *key[1:])


def _observation_key(key: Key) -> Key:
    return schema.OBSERVATION if key == schema.GOAL else (schema.OBSERVATION, *key[1:])
