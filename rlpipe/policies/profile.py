"""What a policy or an objective needs to know about its data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

from rlpipe import schema
from rlpipe.errors import RlpipeError
from rlpipe.networks.encoders import EncoderSettings
from rlpipe.policies.inputs import Camera, Input, OptionalCamera, Text, Vector
from rlpipe.schema import Key


@dataclass(frozen=True, kw_only=True)
class Profile:
    """Describes data by its shapes and statistics. Continuous actions have bounds; discrete ones have a count."""

    observation_mean: Tensor
    observation_std: Tensor
    action_low: Tensor | None = None
    action_high: Tensor | None = None
    action_count: int | None = None
    return_span: float | None = None
    """The highest episode return minus the lowest."""
    fps: float | None = None
    vectors: Mapping[Key, tuple[int, ...]] | None = None
    """The shapes of a nested observation's vectors. The statistics describe them flattened and joined in this order."""
    cameras: Mapping[str, Camera] = field(default_factory=dict)
    observation_low: Tensor | None = None
    observation_high: Tensor | None = None
    action_mean: Tensor | None = None
    action_std: Tensor | None = None
    envs: Sequence[str] = ()
    """The ids of the run's environments."""
    info_ranges: Mapping[Key, Tensor] = field(default_factory=dict)
    """For each of the data's infos, its lowest and highest values, stacked."""
    best_return: float | None = None
    logged_actions: Sequence[int] | None = None
    """The discrete actions that occur in the data of an offline run. A policy picks no other."""
    encoder: EncoderSettings | None = None
    reward_scale: float = 1.0
    """The rewards in a training batch have been multiplied by this. `return_span` and `best_return` have not."""
    has_action_mask: bool = False
    coding: str | None = None
    """A table's `Coding`, as JSON."""
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The names of the values in `action` and `observation/state`, where the source has them."""
    parts: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """For those same keys, the source's columns that were joined, with their widths."""
    instructions: Sequence[str] = ()
    optional_cameras: Sequence[str] = ()
    """The cameras that some source lacks."""
    language_model: str | None = None
    instruction_embeddings: Tensor | None = None
    """One row for each of `instructions`, if the policy is to read them."""
    recorded_actions: Tensor | None = None
    """The lowest and the highest value of each column of the data's actions, stacked."""
    action_range: Tensor | None = None
    """The values that the actor's -1 and 1 stand for, stacked, if they are not the bounds."""
    relative_to: Sequence[int | None] | None = None
    """For each value of an action, the place in the state that it is relative to, or None if it is absolute."""

    def to_plain(self) -> dict[str, Any]:
        """Return all but `encoder` as tensors and plain values, which `torch.load` reads with `weights_only`."""
        return {each.name: _plain(getattr(self, each.name)) for each in fields(self) if each.name != "encoder"}

    @classmethod
    def from_plain(cls, values: Mapping[str, Any]) -> "Profile":
        """Rebuild a profile from what `to_plain` returned."""
        try:
            cameras = {name: Camera(*sizes) for name, sizes in values["cameras"].items()}
            return replace(cls(**values), cameras=cameras, encoder=None)
        except (AttributeError, LookupError, TypeError) as error:
            raise RlpipeError(f"the stored profile is damaged: {error}") from error

    def unnormalized(self) -> "Profile":
        """Return the profile under which a policy leaves its observations as they are."""
        zeros = torch.zeros_like(self.observation_mean)
        return replace(self, observation_mean=zeros, observation_std=zeros)

    @property
    def vector_inputs(self) -> dict[Key, tuple[int, ...]]:
        return {schema.OBSERVATION: tuple(self.observation_mean.shape)} if self.vectors is None else dict(self.vectors)

    @property
    def encoded_inputs(self) -> dict[Key, Camera | Text]:
        """The inputs that are not part of the state. Each gets an encoder of its own."""
        inputs: dict[Key, Camera | Text] = {
            schema.camera_key(name): OptionalCamera(*camera) if name in self.optional_cameras else camera
            for name, camera in self.cameras.items()
        }
        return inputs | ({schema.INSTRUCTION: Text((self.text_size,))} if self.text_size else {})

    @property
    def text_size(self) -> int:
        """The number of values in an instruction's embedding, or 0 if the policy reads none."""
        return 0 if self.instruction_embeddings is None else self.instruction_embeddings.shape[1]

    @property
    def optional_places(self) -> list[int]:
        """The places of the optional cameras among `cameras`."""
        return [place for place, name in enumerate(self.cameras) if name in self.optional_cameras]

    @property
    def input_types(self) -> dict[Key, Input]:
        return {**{key: Vector(shape) for key, shape in self.vector_inputs.items()}, **self.encoded_inputs}

    @property
    def inputs(self) -> dict[Key, tuple[int, ...]]:
        return {key: kind.shape for key, kind in self.input_types.items()}

    @property
    def mask_keys(self) -> list[Key]:
        """The key of the allowed actions, if the data has them."""
        return [schema.ACTION_MASK] * self.has_action_mask

    @property
    def observation_size(self) -> int:
        return self.observation_mean.numel()

    @property
    def action_shape(self) -> tuple[int, ...]:
        return () if self.action_low is None else tuple(self.action_low.shape)

    @property
    def action_size(self) -> int:
        """The number of values in a continuous action, or of choices for a discrete one."""
        return self.action_count or math.prod(self.action_shape)


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().cpu().clone()  # a view would be saved with all of its storage
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value  # NumPy's values
