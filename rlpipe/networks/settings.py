"""The plain values from which a checkpoint has a network built again."""

from collections.abc import Mapping, Sequence
from typing import Any


def settings_from(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Take a constructor's `locals()`, before it has any of its own. So no argument can be forgotten."""
    return {name: _plain(value) for name, value in arguments.items() if name not in ("self", "__class__")}


def _plain(value: Any) -> Any:
    return [_plain(item) for item in value] if isinstance(value, Sequence) and not isinstance(value, str) else value
