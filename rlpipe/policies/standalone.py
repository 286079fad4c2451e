"""A policy as a pure function of plain tensors, which is what an exported file holds."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase, set_interaction_type
from torch import Tensor, nn

from rlpipe import schema
from rlpipe.errors import RlpipeError
from rlpipe.images import resize, resize_in_integers
from rlpipe.policies.policy import NOISE, REMEMBERS, Policy
from rlpipe.policies.profile import Profile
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
        policy.reset()
        action = self.expected(examples)
        if policy.memory is not None:
            raise RlpipeError(f"this policy cannot be exported: {REMEMBERS}")
        facts: dict[str, Any] = {
            "inputs": [_described(*pair) for pair in zip(self.names, examples, strict=True)],
            "outputs": [_described(schema.ACTION, action)],
            "fps": policy.fps,
        }
        if policy.action_count:
            facts["action_count"] = policy.action_count
        else:
            facts |= {name: getattr(policy.module, name).tolist() for name in ("action_low", "action_high")}
        facts |= {name: value for name in ("names", "parts", "instructions") if (value := getattr(policy, name))}
        if language := policy.language:
            facts |= {"language_model": language.model, "instruction_embeddings": language.embeddings.tolist()}
        if policy.coding:
            facts["coding"] = json.loads(policy.coding.to_json())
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
        examples |= {key: kind.example(batch, generator) for key, kind in policy.encoded_inputs.items()}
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
        with set_interaction_type(InteractionType.DETERMINISTIC):
            return self.policy.predict_chunk(TensorDict(given))


class PlainModulePolicy(Policy):
    """Gives any `TensorDictModule` the inputs of a policy. The module does its own scaling."""

    reads_images = True

    def __init__(self, profile: Profile, module: TensorDictModuleBase) -> None:
        def is_read(camera: str) -> bool:
            return any(schema.within(schema.camera_key(camera), group) for group in module.in_keys)

        cameras = {name: camera for name, camera in profile.cameras.items() if is_read(name)}
        reads_mask = profile.has_action_mask and schema.ACTION_MASK in module.in_keys
        super().__init__(replace(profile, cameras=cameras, has_action_mask=reads_mask), module)

    def predict_chunk(self, inputs: TensorDictBase) -> Tensor:
        return self.module.actor(inputs)[schema.ACTION]


def _described(name: str, example: Tensor) -> dict[str, Any]:
    return {"name": name, "dtype": str(example.dtype).removeprefix("torch."), "shape": ["batch", *example.shape[1:]]}
