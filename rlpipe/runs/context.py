"""What a run is given from Python, and what all of its seeds share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium
from torch import Tensor

from rlpipe.buffers.device_storage import DeviceStorage
from rlpipe.buffers.loading import Loadable
from rlpipe.config.settings import Settings
from rlpipe.envs.make import EnvSpec
from rlpipe.errors import RlpipeError
from rlpipe.policies.profile import Profile
from rlpipe.runs.dataset import Dataset
from rlpipe.runs.objective import ObjectiveFactory
from rlpipe.schema import Key
from rlpipe.training.distributed import Ranks
from rlpipe.training.hook import Hook
from rlpipe.training.precision import Precision


@dataclass(frozen=True)
class FitArguments:
    """The arguments of `rlpipe.fit`, beside the settings that they compose."""

    typed: Mapping[str, Any] = field(default_factory=dict)
    """The overrides, as opposed to defaults and recorded settings."""
    data: Loadable | None = None
    objective: ObjectiveFactory | None = None
    env: Callable[..., gymnasium.Env] | None = None
    hooks: Sequence[Hook] = ()
    several_seeds: bool = False

    def env_specs(self, settings: Settings) -> list[EnvSpec]:
        if settings.env.function and not settings.env.id and self.env is None:
            raise RlpipeError("this run's environment was made in Python. Resume it with rlpipe.fit(..., env=...)")
        return [replace(spec, factory=self.env) for spec in settings.env.specs]


@dataclass(frozen=True)
class RunContext:
    precision: Precision
    ranks: Ranks
    given: FitArguments
    profile: Profile
    dataset: Dataset | None
    held_out: Tensor
    """The episodes to validate on."""
    untrained: Tensor
    """The episodes that are never drawn."""
    on_device: dict[tuple[Key, ...], DeviceStorage | None] = field(default_factory=dict)
    """The GPU's copy of the table, by the keys that it holds. None if they do not fit."""
