"""The networks that a checkpoint may ask for, and the settings from which it has them built."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from torch import nn

from rlpipe.networks.encoders import ObservationEncoder

Network = TypeVar("Network", bound=type[nn.Module])

NETWORKS: dict[str, type[nn.Module]] = {}


def register(network: Network) -> Network:
    """Let checkpoints rebuild this class from its `settings`. They store its name, so that must never change."""
    NETWORKS[network.__name__] = network
    return network


def settings_from(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a constructor's arguments as plain values. Pass `locals()` before the constructor sets any variable."""
    return {name: _plain(value) for name, value in arguments.items() if name not in ("self", "__class__")}


def _plain(value: Any) -> Any:
    if isinstance(value, ObservationEncoder):
        return value.describe()
    return [_plain(item) for item in value] if isinstance(value, Sequence) and not isinstance(value, str) else value
