"""A policy with one head for each of several environments."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlpipe import schema
from rlpipe.errors import DataError, RlpipeError
from rlpipe.networks.encoders import Observation
from rlpipe.networks.q import QNetwork
from rlpipe.policies.inputs import can_inspect
from rlpipe.policies.policy import ChunkSpec, Policy, policy_for
from rlpipe.policies.profile import Profile
from rlpipe.schema import Key


@policy_for(QNetwork)
class HeadPolicy(Policy):
    """Acts with the head of the environment that `("info", "env_index")` names, if there are several."""

    def __init__(self, profile: Profile, actor: QNetwork) -> None:
        super().__init__(profile, actor)
        self.envs = actor.envs if actor.heads > 1 else []
        self.in_keys = [*self.inputs, *([schema.ENV_INDEX] if self.envs else [])]
        self.chunk_spec = ChunkSpec(export_metadata={"envs": self.envs} if self.envs else {})

    def extra_examples(self, count: int) -> dict[Key, Tensor]:
        heads = {schema.ENV_INDEX: torch.arange(count) % len(self.envs)} if self.envs else {}
        return super().extra_examples(count) | heads

    def routing(self, env: str, count: int) -> dict[Key, Tensor]:
        if self.envs and env not in self.envs:
            raise RlpipeError(f"the policy has no head for {env}. It has one for each of: {', '.join(self.envs)}")
        return {schema.ENV_INDEX: torch.full((count,), self.envs.index(env))} if self.envs else {}

    def _act(self, observation: Observation, tensordict: TensorDictBase) -> Tensor:
        if not self.envs:
            return super()._act(observation, tensordict)
        head = tensordict.get(schema.ENV_INDEX, None)
        if head is None or (can_inspect(head) and ((head < 0) | (head >= len(self.envs))).any()):
            names = ", ".join(f"{index} for {name}" for index, name in enumerate(self.envs))
            raise DataError(f"the policy needs {schema.ENV_INDEX!r}: {names}")
        return self.module.actor(observation, head, self._mask(tensordict))
