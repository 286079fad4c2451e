"""A policy as a function of plain tensors, which keeps nothing and draws nothing: what an exported file holds."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rlpipe import schema
from rlpipe.errors import RlpipeError
from rlpipe.images import resize, resize_in_integers
from rlpipe.networks.diffusion import DiffusionNetwork
from rlpipe.policies.chunks import ChunkPolicy
from rlpipe.policies.heads import HeadPolicy
from rlpipe.policies.mppi import PlanningPolicy
from rlpipe.policies.policy import Policy
from rlpipe.schema import ENV_INDEX, OBSERVATION, Key, Size

_NOISE = "noise"


class Standalone(nn.Module):
    """Takes one tensor for each of `keys`, with a batch axis, and returns the action or a whole chunk of them."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        if reason := _obstacle(policy):
            raise RlpipeError(f"this policy cannot be exported: {reason}")
        self.policy = policy
        self.history = policy.history if isinstance(policy, ChunkPolicy) else 1
        self.envs = policy.envs if isinstance(policy, HeadPolicy) else []
        self.denoises = isinstance(policy.module.actor, DiffusionNetwork)
        self.keys = list(self._examples(1, torch.Generator()))
        self.names = [".".join(schema.parts(key)) for key in self.keys]

    def forward(self, *tensors: Tensor) -> Tensor:
        policy, actor, given = self.policy, self.policy.module.actor, self._by_key(tensors, resize_in_integers)
        if isinstance(policy, ChunkPolicy):
            return self._plan(given)
        if isinstance(policy, PlanningPolicy):
            return policy.from_unit(actor(actor.encoder(*policy.features(given[OBSERVATION]))))
        return policy.from_unit(actor(policy.normalize(given[OBSERVATION]), *([given[ENV_INDEX]] if self.envs else [])))

    def expected(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return the policy's own answer."""
        given = self._by_key(tensors, resize)
        return self._plan(given) if isinstance(self.policy, ChunkPolicy) else self.policy(given)[schema.ACTION]

    def examples(self, count: int) -> tuple[Tensor, ...]:
        """Return a batch of inputs, whose numbers are spread like the data's."""
        return tuple(self._examples(count, torch.Generator().manual_seed(count)).values())

    def describe(self) -> dict[str, Any]:
        """Return what a caller must know, as plain values."""
        policy, examples = self.policy, self.examples(1)
        facts = {
            "inputs": [_described(*pair) for pair in zip(self.names, examples, strict=True)],
            "outputs": [_described(schema.ACTION, self.expected(examples))],
            "fps": policy.fps,
        }
        if policy.action_count:
            facts["action_count"] = policy.action_count
        else:
            facts |= {name: getattr(policy.module, name).tolist() for name in ("action_low", "action_high")}
        if isinstance(policy, ChunkPolicy):
            facts |= {name: getattr(policy, name) for name in ("chunk", "execute", "ensemble", "history")}
        return facts | ({"envs": self.envs} if self.envs else {})

    def _examples(self, count: int, generator: torch.Generator) -> dict[Key, Tensor]:
        policy, batch = self.policy, (count, self.history) if self.history > 1 else (count,)
        mean, std = policy.module.mean.flatten(), policy.module.std.flatten()
        state = mean + std * torch.randn(*batch, len(mean), generator=generator)
        columns = state.split([torch.Size(shape).numel() for shape in policy.vectors.values()], dim=-1)
        examples = {
            key: values.unflatten(-1, shape).contiguous()
            for (key, shape), values in zip(policy.vectors.items(), columns, strict=True)
        }
        for name, size in policy.recorded_sizes.items():
            frames = torch.randint(256, (*batch, 3, *size), dtype=torch.uint8, generator=generator)
            examples[schema.camera_key(name)] = frames
        if self.envs:
            examples[ENV_INDEX] = torch.arange(count) % len(self.envs)
        if self.denoises:
            examples[_NOISE] = torch.randn(count, *policy.module.actor.shape, generator=generator)
        return examples

    def _by_key(self, tensors: Sequence[Tensor], resizing: Callable[[Tensor, Size], Tensor]) -> TensorDict:
        given = dict(zip(self.keys, tensors, strict=True))
        for name, camera in self.policy.cameras.items():
            given[schema.camera_key(name)] = resizing(given[schema.camera_key(name)], camera.size)
        return TensorDict(given)

    def _plan(self, given: TensorDict) -> Tensor:
        windows = given if self.history > 1 else given.apply(lambda values: values[:, None])
        return self.policy.plan(windows[OBSERVATION], **({_NOISE: given[_NOISE]} if self.denoises else {}))


def _obstacle(policy: Policy) -> str | None:
    if isinstance(actor := policy.module.actor, DiffusionNetwork) and actor.settings["sampler"] != "ddim":
        return "DDPM draws fresh noise at every denoising step. Add algo.sampler=ddim algo.sampling_steps=10"
    if isinstance(policy, PlanningPolicy) and policy.plans:
        return "it plans by a random search. Add algo.plan=false for the policy that guides that search"
    if type(policy) not in (Policy, HeadPolicy, ChunkPolicy, PlanningPolicy):
        return "its action depends on what it remembers of the episode. Run it in Python, with rlpipe.load_policy"
    return None


def _described(name: str, example: Tensor) -> dict[str, Any]:
    return {"name": name, "dtype": str(example.dtype).removeprefix("torch."), "shape": ["batch", *example.shape[1:]]}
