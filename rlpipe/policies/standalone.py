"""A policy as a pure function of plain tensors, which is what an exported file holds."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rlpipe import schema
from rlpipe.errors import RlpipeError
from rlpipe.images import resize, resize_in_integers
from rlpipe.policies.policy import NOISE, Policy
from rlpipe.schema import OBSERVATION, Key, Size


class Standalone(nn.Module):
    """Takes one tensor for each of `keys`, with a batch axis, and returns the action or a whole chunk of them."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, self.spec = policy, policy.chunk_spec
        if self.spec.export_obstacle:
            raise RlpipeError(f"this policy cannot be exported: {self.spec.export_obstacle}")
        self.history = len(self.spec.windows.get(OBSERVATION, ()))
        self.keys = list(self._examples(1, torch.Generator()))
        self.names = [".".join(schema.parts(key)) for key in self.keys]

    def forward(self, *tensors: Tensor) -> Tensor:
        return self._predict(tensors, resize_in_integers)

    def expected(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return the policy's own answer."""
        return self._predict(tensors, resize)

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
        return facts | dict(self.spec.export_metadata)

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
        examples |= policy.extra_examples(count)
        if self.spec.noise_shape:
            examples[NOISE] = torch.randn(count, *self.spec.noise_shape, generator=generator)
        return examples

    def _predict(self, tensors: Sequence[Tensor], resizing: Callable[[Tensor, Size], Tensor]) -> Tensor:
        given = dict(zip(self.keys, tensors, strict=True))
        for name, camera in self.policy.cameras.items():
            given[schema.camera_key(name)] = resizing(given[schema.camera_key(name)], camera.size)
        if self.history == 1:  # the file takes no time axis for a single step
            given |= {key: given[key][:, None] for key in self.policy.inputs}
        return self.policy.predict_chunk(TensorDict(given))


def _described(name: str, example: Tensor) -> dict[str, Any]:
    return {"name": name, "dtype": str(example.dtype).removeprefix("torch."), "shape": ["batch", *example.shape[1:]]}
