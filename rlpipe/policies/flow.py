"""The policies that turn noise into chunks of actions, given an encoded observation."""

from tensordict import TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor

from rlpipe import schema
from rlpipe.errors import RlpipeError
from rlpipe.networks.flow import FlowNetwork
from rlpipe.networks.one_step import OneStepActor
from rlpipe.policies.chunks import ChunkPolicy
from rlpipe.policies.policy import NOISE, policy_for
from rlpipe.policies.profile import Profile


@policy_for(FlowNetwork)
class FlowPolicy(ChunkPolicy):
    """With `realtime`, each chunk is guided towards what is left of the one before: real-time chunking."""

    acting_names = ("execute", "realtime")

    def __init__(self, profile: Profile, actor: FlowNetwork, *, execute: int | None, realtime: bool) -> None:
        super().__init__(profile, actor, execute=execute, ensemble=None)
        if not isinstance(realtime, bool):
            raise RlpipeError(f"algo.realtime={realtime} must be true or false")
        self.acting, self.realtime = {"execute": execute, "realtime": realtime}, realtime

    def _unit_plan(self, inputs: TensorDictBase, previous: Tensor | None, delay: int) -> Tensor:
        observation = self.preprocess(inputs[schema.OBSERVATION])
        return self.module.actor(observation, inputs.get(NOISE, None), previous if self.realtime else None, delay)


@policy_for(OneStepActor)
class OneStepPolicy(ChunkPolicy):
    """Runs each chunk to its end, as its critic assumes."""

    acting_names = ()

    def __init__(self, profile: Profile, actor: OneStepActor) -> None:
        super().__init__(profile, actor, execute=None, ensemble=None)
        self.acting, self.relative_to = {}, None

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        tensordict = super().forward(tensordict)
        if self.chunk == 1:  # then it acts on the observation alone, so logs can score it
            self.reset()
        return tensordict

    def _unit_plan(self, inputs: TensorDictBase, previous: Tensor | None, delay: int) -> Tensor:
        return self.module.actor(self.preprocess(inputs[schema.OBSERVATION]), inputs.get(NOISE, None))
