"""The base of all policies: raw observations in, the environment's actions out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, dispatch
from torch import Tensor, nn

from rlpipe import schema
from rlpipe.errors import DataError
from rlpipe.networks.encoders import Observation
from rlpipe.policies.profile import Profile
from rlpipe.schema import Key, Size

PolicyClass = TypeVar("PolicyClass", bound=type["Policy"])

POLICIES: dict[type, type["Policy"]] = {}
NOISE = "noise"
REMEMBERS = "its action depends on what it remembers of the episode. Run it in Python, with rlpipe.load_policy"


def policy_for(network: type[nn.Module]) -> Callable[[PolicyClass], PolicyClass]:
    """Make checkpoints rebuild the decorated policy around `network` and its registered subclasses."""

    def register(policy: PolicyClass) -> PolicyClass:
        POLICIES[network] = policy
        return policy

    return register


@dataclass(frozen=True, kw_only=True)
class ChunkSpec:
    """Describes a policy's `predict_chunk`, for validation and export."""

    length: int = 1
    """The number of actions in one prediction."""
    windows: Mapping[Key, Sequence[int]] = field(default_factory=dict)
    """Offsets in steps, for the inputs that have a time axis."""
    recorded_keys: Sequence[Key] = ()
    """What it reads from recorded rows, besides `in_keys`."""
    noise_shape: tuple[int, ...] | None = None
    """The shape of its standard normal noise, if it needs any. An exported file takes that as the input `noise`."""
    expensive: bool = False
    """If true, validation makes only a few predictions."""
    export_metadata: Mapping[str, Any] = field(default_factory=dict)
    export_obstacle: str | None = None
    """Why it cannot be exported, and what to do instead."""


@policy_for(nn.Module)
class Policy(TensorDictModule):
    """Wraps an actor in its data's normaliser and action scaling.

    `actor` maps a flat, normalised observation to a greedy action: an index, or values in [-1, 1].
    Objectives work in those same units, through `preprocess` and `to_unit`.
    """

    reads_images: ClassVar[bool] = False
    acting_names: ClassVar[tuple[str, ...]] = ()
    """The constructor's arguments that may change when a trained policy is loaded."""

    def __init__(self, profile: Profile, actor: nn.Module) -> None:
        if not self.reads_images:
            profile = replace(profile, cameras={})
        if not profile.inputs:
            raise DataError("this algorithm reads no images, and there is no state. Try algo=act, diffusion or tdmpc")
        super().__init__(_Controller(profile, actor), in_keys=list(profile.inputs), out_keys=[schema.ACTION])
        self.inputs, self.input_types = profile.inputs, profile.input_types
        self.vectors, self.cameras = profile.vector_inputs, dict(profile.cameras)
        self.action_shape, self.action_count = profile.action_shape, profile.action_count
        self.fps = profile.fps
        self.chunk_spec = ChunkSpec()
        self.reset_infos: list[Key] = []
        """The infos that it needs from each reset."""
        self.acting: dict[str, Any] = {}
        """The constructor's other arguments, which a checkpoint stores."""
        self.memory: Any = None
        """What it keeps from one step to the next. Row i of every call must then be the same environment."""

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        inputs, _ = self._read(tensordict)
        observation = (TensorDict(inputs) if self.cameras else tensordict).get(schema.OBSERVATION)
        return tensordict.set(schema.ACTION, self.from_unit(self._act(self.preprocess(observation), tensordict)))

    def predict_chunk(self, inputs: TensorDictBase) -> Tensor:
        """Return the actions for a batch of inputs, whatever came before. `chunk_spec` describes both."""
        return self(inputs)[schema.ACTION]

    def extra_examples(self, count: int) -> dict[Key, Tensor]:
        """Return a batch of what an exported file takes besides observations and noise."""
        return {}

    @property
    def recorded_sizes(self) -> dict[str, Size]:
        return {name: camera.recorded_size for name, camera in self.cameras.items()}

    @property
    def needs_images(self) -> bool:
        """Whether the next call reads the cameras. If not, and no environment resets, it may leave them out."""
        return True

    def routing(self, env: str, count: int) -> dict[Key, Tensor]:
        """Return the inputs that tell it that `count` observations come from `env`, if it needs any."""
        return {}

    def reset(self) -> None:
        """Forget the episode so far, in every environment. A true `is_init` in the input does so for one."""
        self.memory = None

    def preprocess(self, observation: Tensor | TensorDictBase) -> Observation:
        """Return raw observations as an `ObservationEncoder` takes them."""
        return self.normalize(observation)

    def state_and_frames(self, observation: Tensor | TensorDictBase) -> tuple[Tensor | None, list[Tensor]]:
        """Return the normalised state, and each camera's frames from 0 to 1, for a network with its own vision."""
        frames = [observation["images", name] / 255 for name in self.cameras]  # type: ignore[index]
        return self.normalize(observation) if self.vectors else None, frames

    def normalize(self, observation: Tensor | TensorDictBase) -> Tensor:
        """Return the normalised, flat state. For a nested observation, that is all of its vectors joined."""
        if not isinstance(observation, Tensor):
            values = [observation.get(key[1:]).flatten(-len(shape)).float() for key, shape in self.vectors.items()]
            observation = torch.cat(values, dim=-1)
        return self.module.normalize(observation)

    def to_unit(self, action: Tensor) -> Tensor:
        """Convert recorded actions to the actor's units: indices, or flat values from -1 to 1."""
        if self.action_count is not None:
            return action.long().flatten()
        low, high = self.module.action_low, self.module.action_high
        # A joint that never moves has no range; it maps to 0 and back to its constant.
        return ((2 * action - (high + low)) / (high - low).where(high > low, 1)).flatten(-low.ndim)

    def from_unit(self, action: Tensor) -> Tensor:
        """Convert the actor's actions to the environment's units."""
        return self.module.from_unit(action)

    def _act(self, observation: Any, tensordict: TensorDictBase) -> Tensor:
        return self.module.actor(observation)

    def _read(self, tensordict: TensorDictBase) -> tuple[dict[Key, Tensor], torch.Size]:
        """Check and return the inputs that this call needs, and the shape of their batch."""
        found = list(tensordict.keys(include_nested=True, leaves_only=True))
        images = self.needs_images or schema.IMAGES in tensordict.keys(include_nested=True)
        images = images or bool(tensordict.get(schema.IS_INIT, torch.tensor(False)).any())
        wanted = self.input_types if images else self.vectors
        if missing := [key for key in wanted if key not in found]:
            raise DataError(f"the policy needs a tensor under {missing[0]!r}, but got the keys {found}")
        inputs = {key: self.input_types[key].check(key, tensordict.get(key)) for key in wanted}
        batches = {key: value.shape[: -len(self.inputs[key])] for key, value in inputs.items()}
        batch = next(iter(batches.values()), tensordict.batch_size)
        if any(other != batch for other in batches.values()):
            raise DataError(f"the policy's inputs differ in their batch shapes: {batches}")
        return inputs, batch

    def _read_rows(self, tensordict: TensorDictBase) -> tuple[dict[Key, Tensor], torch.Size]:
        """Return what `_read` does, with exactly one batch axis in each input."""
        inputs, batch = self._read(tensordict)
        return {key: value.reshape(-1, *self.inputs[key]) for key, value in inputs.items()}, batch


def resets_in(tensordict: TensorDictBase, count: int) -> Tensor:
    """Tell which of `count` environments start an episode in this call. One flag holds for all."""
    is_init = tensordict.get(schema.IS_INIT, None)
    if is_init is None:
        return torch.zeros(count, dtype=torch.bool)
    if is_init.numel() not in (1, count):
        raise DataError(f"the policy needs one {schema.IS_INIT!r} per observation, but got {tuple(is_init.shape)}")
    return is_init.bool().reshape(-1).expand(count)


class _Controller(nn.Module):
    mean: Tensor
    std: Tensor
    action_low: Tensor | None
    action_high: Tensor | None

    def __init__(self, profile: Profile, actor: nn.Module) -> None:
        super().__init__()
        self.actor = actor
        buffers = {
            "mean": profile.observation_mean,
            # A constant column is left unscaled, so that it stays in range if it moves later.
            "std": (profile.observation_std + 1e-3).where(profile.observation_std > 0, 1),
            "action_low": profile.action_low,
            "action_high": profile.action_high,
        }
        for name, value in buffers.items():
            self.register_buffer(name, None if value is None else value.to(torch.float32, copy=True))

    def normalize(self, observation: Tensor) -> Tensor:
        return ((observation.float() - self.mean) / self.std).flatten(-self.mean.ndim)

    def from_unit(self, action: Tensor) -> Tensor:
        if self.action_low is None or self.action_high is None:
            return action
        share = (action.float().unflatten(-1, self.action_low.shape) + 1) / 2
        return self.action_low.lerp(self.action_high, share)
