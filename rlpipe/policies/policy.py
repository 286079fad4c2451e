"""A whole policy: raw observations in, the environment's actions out."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, dispatch
from torch import Tensor, nn

from rlpipe import schema
from rlpipe.errors import DataError
from rlpipe.policies.profile import Profile
from rlpipe.schema import Key, Size


class Policy(TensorDictModule):
    """Wraps an actor in its data's normaliser and action scaling.

    `actor` maps a flat, normalised observation to a greedy action: an index, or values in [-1, 1].
    Objectives work in those same units, through `normalize` and `to_unit`.
    """

    def __init__(self, profile: Profile, actor: nn.Module) -> None:
        inputs = self._inputs(profile)
        if not inputs:
            raise DataError("this algorithm reads no images, and there is no state. Try algo=act, diffusion or tdmpc")
        super().__init__(_Controller(profile, actor), in_keys=list(inputs), out_keys=[schema.ACTION])
        self.inputs = inputs
        self.vectors = profile.vector_inputs
        self.action_shape = profile.action_shape
        self.action_count = profile.action_count
        self.cameras = {name: camera for name, camera in profile.cameras.items() if schema.camera_key(name) in inputs}
        self.fps = profile.fps
        self.reset_infos: list[Key] = []
        """The infos that it needs from each reset."""
        self.acting: dict[str, Any] = {}
        """The constructor's other arguments."""
        self.memory: Any = None
        """What it keeps from one step to the next."""

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        for key, shape in self.inputs.items():
            require_input(tensordict, key, shape)
        action = self._act(self.normalize(tensordict.get(schema.OBSERVATION)), tensordict)
        return tensordict.set(schema.ACTION, self.from_unit(action))

    @property
    def recorded_sizes(self) -> dict[str, Size]:
        return {name: camera.recorded_size for name, camera in self.cameras.items()}

    def routing(self, env: str, count: int) -> dict[Key, Tensor]:
        """Return the inputs that tell it that `count` observations come from `env`, if it needs any."""
        return {}

    def reset(self) -> None:
        """Forget the episode so far, in every environment. A true `is_init` in the input does so for one."""
        self.memory = None

    def normalize(self, observation: Tensor | TensorDictBase) -> Tensor:
        """Return raw observations as the actor takes them. Of a nested observation, this joins all but the images."""
        if not isinstance(observation, Tensor):
            values = [observation.get(key[1:]).flatten(-len(shape)).float() for key, shape in self.vectors.items()]
            observation = torch.cat(values, dim=-1)
        return self.module.normalize(observation)

    def to_unit(self, action: Tensor) -> Tensor:
        """Return recorded actions as the actor gives them."""
        if self.action_count is not None:
            return action.long().flatten()
        low, high = self.module.action_low, self.module.action_high
        # A joint that never moves has no range; it maps to 0 and back to its constant.
        return ((2 * action - (high + low)) / (high - low).where(high > low, 1)).flatten(-low.ndim)

    def from_unit(self, action: Tensor) -> Tensor:
        """Return the actor's actions as the environment takes them."""
        return self.module.from_unit(action)

    def _act(self, state: Tensor, tensordict: TensorDictBase) -> Tensor:
        return self.module.actor(state)

    @staticmethod
    def _inputs(profile: Profile) -> dict[Key, tuple[int, ...]]:
        return profile.vector_inputs


def require_input(tensordict: TensorDictBase, key: Key, *shapes: tuple[int, ...]) -> Tensor:
    """Return the tensor under `key`, which must end in one of the shapes."""
    found = list(tensordict.keys(include_nested=True, leaves_only=True))
    if key not in found:
        raise DataError(f"the policy needs a tensor under {key!r}, but got the keys {found}")
    value = tensordict.get(key)
    if not any(value.shape[-len(shape) :] == shape for shape in shapes):
        wanted = " or ".join(map(str, dict.fromkeys(shapes)))
        raise DataError(f"the policy needs {key!r} to end in the shape {wanted}, but got {tuple(value.shape)}")
    return value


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
