"""The observation encoder, which turns all of a policy's inputs into one vector of features."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from rlpipe.errors import RlpipeError
from rlpipe.schema import OBSERVATION, Key

Observation = Tensor | dict[Key, Tensor]
"""What `Policy.preprocess` returns: the normalised state, or a dict if there are inputs of other types."""


@dataclass(frozen=True)
class EncoderSettings:
    """The image encoder to build for each camera: a built-in one's name or a class, and its keyword arguments."""

    name: str | type | None = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)


class EncoderProfile(Protocol):
    """The part of a `Profile` that an observation encoder is built from."""

    @property
    def observation_size(self) -> int: ...
    @property
    def encoded_inputs(self) -> Mapping[Key, Any]: ...
    @property
    def encoder(self) -> EncoderSettings | None: ...


class ObservationEncoder(nn.Module):
    """Maps what `Policy.preprocess` returns to `size` features: the state, the cameras' and the instruction's.

    Make it the first module of a network, and it is trained, copied and tracked with that network. A `Policy` whose
    actor contains one reads the profile's cameras and instruction. Without them it has no weights, and returns the
    state as it is. It also returns its own output, so that several networks can share one forward pass.
    """

    def __init__(self, profile: EncoderProfile) -> None:
        super().__init__()
        self.settings = profile.encoder or EncoderSettings()
        self.keys = list(profile.encoded_inputs)
        encoders = [kind.encoder(self.settings) for kind in profile.encoded_inputs.values()]
        self.encoders = nn.ModuleList(encoders)
        self.state_size = profile.observation_size
        self.size: int = self.state_size + sum(encoder.size for encoder in encoders)

    def forward(self, observation: Observation) -> Tensor:
        if isinstance(observation, Tensor) and (not self.keys or observation.shape[-1] == self.size):
            return observation
        if not isinstance(observation, dict):
            raise RlpipeError(
                "an ObservationEncoder takes policy.preprocess(observation), from a policy whose actor contains one"
            )
        state = [observation[OBSERVATION]] if self.state_size else []
        features = [encoder(observation[key]) for key, encoder in zip(self.keys, self.encoders, strict=True)]
        return torch.cat([*state, *features], dim=-1)

    def describe(self) -> int | dict[str, Any]:
        """Return what a checkpoint stores in place of this encoder. For a state alone, that is its size."""
        return {"name": self.settings.name, "kwargs": dict(self.settings.kwargs)} if self.keys else self.size

    def load_pretrained(self) -> None:
        for encoder in self.encoders:
            encoder.load_pretrained()  # type: ignore[operator]


def encoders_in(network: nn.Module) -> list[ObservationEncoder]:
    return [module for module in network.modules() if isinstance(module, ObservationEncoder)]


def encoder_and_size(inputs: int | ObservationEncoder) -> tuple[nn.Module, int]:
    """Return the first module of a network that is given either an encoder or a plain number of inputs."""
    return (inputs, inputs.size) if isinstance(inputs, ObservationEncoder) else (nn.Identity(), inputs)
