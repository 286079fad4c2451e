"""The observation encoder, which turns all of a policy's inputs into one vector of features."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from rlpipe.schema import Key

Observation = Tensor | dict[Key, Tensor]
"""What `Policy.preprocess` returns: the normalised state, or a dict if there are inputs of other types."""


@dataclass(frozen=True)
class EncoderSettings:
    """The image encoder to build for each camera: a built-in one's name or a class, and its keyword arguments."""

    name: str | type | None = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)


class ObservationEncoder(nn.Module):
    """Maps preprocessed observations to `size` features. For a state alone, it has no weights and does nothing."""

    def __init__(self, profile: Any) -> None:
        super().__init__()
        self.size: int = profile.observation_size

    def forward(self, observation: Observation) -> Observation:
        return observation


def encoder_and_size(inputs: int | ObservationEncoder) -> tuple[nn.Module, int]:
    """Return the first module of a network that is given either an encoder or a plain number of inputs."""
    return (inputs, inputs.size) if isinstance(inputs, ObservationEncoder) else (nn.Identity(), inputs)
