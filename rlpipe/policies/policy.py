"""The base of all policies: raw observations in, the environment's actions out."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, TensorDictModule, dispatch, set_interaction_type
from torch import Tensor, nn

from rlpipe import schema
from rlpipe.coding import CODING, Coding
from rlpipe.errors import DataError, RlpipeError
from rlpipe.networks.actors import CategoricalActor
from rlpipe.networks.encoders import Observation, encoders_in
from rlpipe.networks.q import QNetwork
from rlpipe.policies.columns import find_inputs
from rlpipe.policies.inputs import can_inspect
from rlpipe.policies.language import Language
from rlpipe.policies.profile import Profile
from rlpipe.policies.rows import RowCoder, columns_of, is_table
from rlpipe.policies.scaling import Scaling
from rlpipe.schema import Key, Size

log = logging.getLogger(__name__)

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
    Objectives work in those same units, through `preprocess` and `to_unit`. The policy reads the profile's cameras
    and instruction only if the actor contains an `ObservationEncoder`, or if a subclass sets `reads_images` and
    `reads_instructions`.
    """

    reads_images: ClassVar[bool] = False
    reads_instructions: ClassVar[bool] = False
    acting_names: ClassVar[tuple[str, ...]] = ()
    """The constructor's arguments that may change when a trained policy is loaded."""

    def __init__(self, profile: Profile, actor: nn.Module) -> None:
        encodes = any(encoder.keys for encoder in encoders_in(actor))
        if not (self.reads_images or encodes):
            profile = replace(profile, cameras={})
        if not (self.reads_instructions or encodes):
            profile = replace(profile, instruction_embeddings=None)
        if not (profile.vector_inputs or profile.cameras):
            raise DataError(
                "there is no state, and this policy reads no images. Start its actor with an ObservationEncoder"
            )
        super().__init__(Scaling(profile, actor), in_keys=list(profile.inputs), out_keys=[schema.ACTION])
        self.inputs = profile.inputs
        """The shape of each input, by its key."""
        self.action_shape = profile.action_shape
        """The shape of one action. It is () for discrete actions."""
        self.input_types, self.encoded_inputs = profile.input_types, profile.encoded_inputs
        self.vectors, self.cameras = profile.vector_inputs, dict(profile.cameras)
        self.optional_cameras = [name for name in profile.cameras if name in profile.optional_cameras]
        """The cameras that it can act without, since some of its data lacked them."""
        self._told_absent: set[Key] = set()
        self.action_count, self.logged_actions = profile.action_count, self.module.logged_actions
        self.fps = profile.fps
        self.coding = Coding.of({CODING: profile.coding})
        """How a table's columns and labels map to its inputs and actions, if it was trained on one."""
        self._coder = self.coding and RowCoder(self.coding)
        read = {schema.ACTION, *map(schema.name_of, self.vectors)}
        self.names = {key: list(names) for key, names in profile.names.items() if key in read}
        """The names of the values in its action and its state, where the source has them."""
        self.parts = {key: dict(widths) for key, widths in profile.parts.items() if key in read}
        self.instructions = list(profile.instructions)
        self.language: Language | None = None
        """Gives an instruction's embedding, if it reads instructions."""
        if (embeddings := profile.instruction_embeddings) is not None:
            self.language = Language(str(profile.language_model), self.instructions, embeddings)
        self.recorded_actions = profile.recorded_actions
        self.relative_to: list[int | None] | None = None
        self.has_action_mask = profile.has_action_mask
        """Whether it was trained with the allowed actions. An exported file then needs them as an input."""
        self.chunk_spec = ChunkSpec()
        self.optional_keys: list[Key] = [schema.IS_INIT]
        self.optional_keys += [schema.ACTION_MASK] * bool(self.action_count and (self.coding or self.has_action_mask))
        """What `act` passes on if it is given, besides `in_keys` and `reset_infos`."""
        self.reset_infos: list[Key] = []
        """The infos that it needs from each reset."""
        self.acting: dict[str, Any] = {}
        """The constructor's other arguments, which a checkpoint stores."""
        self.memory: Any = None
        """What it keeps from one step to the next. Row i of every call must then be the same environment."""

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        inputs, _ = self._read(tensordict)
        observation = (TensorDict(inputs) if self.encoded_inputs else tensordict).get(schema.OBSERVATION)
        action = self.from_unit(self._act(self.preprocess(observation), tensordict))
        if (mask := self._mask(tensordict)) is not None:  # a user's own actor knows of no mask
            action = action.where(mask.gather(-1, action[..., None])[..., 0], mask.float().argmax(-1))
        return tensordict.set(schema.ACTION, action)

    def act(self, observation: Any, *, reward: float | np.ndarray | None = None) -> Any:
        """Return the action for one step: a NumPy array, or a number if it is discrete. Batches work too.

        Call `reset` at the start of each episode, since some policies remember earlier steps.
        A policy that was trained on a table returns the logged label or number.

        Args:
            observation: An array, or a flat or nested dict with the source's own column names. Frames may be
                (H, W, 3) or (3, H, W). The instruction stands under `task`. Keys that the policy does not need are
                ignored. A table's row has its labels, None for a gap, and any action mask. Many rows are a dict of
                columns, or a data frame.
            reward: What the previous action earned. Of rlpipe's policies, only Decision Transformer reads it.
        """
        inputs = self._find(observation)
        if reward is not None:
            inputs |= find_inputs({schema.LAST_REWARD: reward}, {}, [schema.LAST_REWARD])
        return self._action_for(inputs)

    @torch.no_grad()
    def _action_for(self, inputs: dict[Key, Tensor]) -> Any:
        single = all(inputs[key].ndim == len(shape) for key, shape in self.inputs.items() if key in inputs)
        batch = TensorDict({key: value[None] for key, value in inputs.items()}, [1]) if single else TensorDict(inputs)
        with greedy_mode(self):
            action = self(batch.to(self.module.mean.device))[schema.ACTION].cpu()
        action = require_finite_action(action.float() if action.is_floating_point() else action)
        if self._coder:
            return self._coder.decoded(action.numpy(), single=single)
        if single and self.action_count is not None and action.numel() == 1:
            return int(action)
        return (action[0] if single else action).numpy()

    def predict_action_chunk(self, observation: Any, *, previous: Any = None, delay: int = 0) -> np.ndarray:
        """Return the next actions of one robot, with time as the first axis. The first is for this observation.

        A policy that needs to see every step returns one action, as `act` does. `chunk_length` tells how many.

        Args:
            observation: One observation, as `act` takes it.
            previous: The actions of the last chunk that have not been run yet. With real-time chunking, the new
                chunk joins them smoothly.
            delay: The number of those that the robot will run before the new chunk arrives.
        """
        if delay:
            raise RlpipeError("this policy must be asked at every step, so it cannot plan ahead for a delay")
        self._require_one(inputs := self._find(observation))
        return np.asarray(self._action_for(inputs))[None]

    @property
    def chunk_length(self) -> int:
        """The number of actions that `predict_action_chunk` returns."""
        return 1

    def predict_chunk(self, inputs: TensorDictBase) -> Tensor:
        """Return the actions for a batch of inputs, whatever came before. `chunk_spec` describes both."""
        return self(inputs)[schema.ACTION]

    def extra_examples(self, count: int) -> dict[Key, Tensor]:
        """Return a batch of what an exported file takes besides observations and noise."""
        if not self.has_action_mask:
            return {}
        choices = self.action_count or 1
        return {schema.ACTION_MASK: (torch.arange(count)[:, None] + torch.arange(choices)) % min(2, choices) == 0}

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
        """Return raw observations as an `ObservationEncoder` takes them. Without cameras, that is `normalize`."""
        if not self.encoded_inputs:
            return self.normalize(observation)
        if isinstance(observation, Tensor):
            raise DataError(f"the policy needs a nested observation with {list(self.inputs)}, but got one tensor")
        state: dict[Key, Tensor] = {schema.OBSERVATION: self.normalize(observation)} if self.vectors else {}
        return state | {key: kind.preprocess(observation[key[1:]]) for key, kind in self.encoded_inputs.items()}

    def state_and_frames(self, observation: Tensor | TensorDictBase) -> tuple[Tensor | None, list[Tensor]]:
        """Return the normalised state, and each camera's frames from 0 to 1, for a network with its own vision.

        Any instruction's embedding stands at the end of the state.
        """
        frames = [observation["images", name] / 255 for name in self.cameras]  # type: ignore[index]
        state = [self.normalize(observation)] if self.vectors else []
        if text := self.encoded_inputs.get(schema.INSTRUCTION):
            return torch.cat([*state, text.preprocess(observation["instruction"])], -1), frames  # type: ignore[index]
        return next(iter(state), None), frames

    def normalize(self, observation: Tensor | TensorDictBase) -> Tensor:
        """Return the normalised, flat state. For a nested observation, that is all of its vectors joined."""
        return self.module.normalize(self._joined(observation))

    def to_unit(self, action: Tensor) -> Tensor:
        """Convert recorded actions to the actor's units: indices, or flat values from -1 to 1."""
        if self.action_count is not None:
            return action.long().flatten()
        low, high = self.module.unit_bounds()
        # A joint that never moves has no range; it maps to 0 and back to its constant.
        return ((2 * action - (high + low)) / (high - low).where(high > low, 1)).flatten(-low.ndim)

    def from_unit(self, action: Tensor) -> Tensor:
        """Convert the actor's actions to the environment's units."""
        return self.module.from_unit(action)

    def _joined(self, observation: Tensor | TensorDictBase) -> Tensor:
        if isinstance(observation, Tensor):
            return observation
        values = [observation.get(key[1:]).flatten(-len(shape)).float() for key, shape in self.vectors.items()]
        return torch.cat(values, dim=-1)

    def _find(self, observation: Any) -> dict[Key, Tensor]:
        """Return the checked inputs in what a caller gives to `act`."""
        if self._coder and is_table(observation):
            columns = columns_of(observation)
            texts = {name: columns[name] for name in schema.INSTRUCTION_NAMES if self.language and name in columns}
            observation = self._coder.inputs(columns) | texts
        optional = [key for key in self.in_keys if not schema.within(key, schema.GOAL)]
        optional += [*self.reset_infos, *self.optional_keys]
        inputs = find_inputs(observation, self.input_types, optional, self.parts, self.language)
        if self._coder and self.has_action_mask and schema.ACTION_MASK not in inputs:
            self._coder.warn("mask", "The logs had an action mask, but this row has none, so every action is allowed")
        return inputs

    def _require_one(self, inputs: Mapping[Key, Tensor]) -> None:
        for key, shape in self.inputs.items():
            if key in inputs and inputs[key].shape != shape:
                raise DataError(f"the policy needs one {key!r}, with no batch axis, but got {tuple(inputs[key].shape)}")

    def _act(self, observation: Any, tensordict: TensorDictBase) -> Tensor:
        if isinstance(actor := self.module.actor, CategoricalActor | QNetwork):
            return actor(observation, mask=mask) if (mask := self._mask(tensordict)) is not None else actor(observation)
        return actor(observation)

    def _mask(self, tensordict: TensorDictBase) -> Tensor | None:
        """Return the allowed actions, if this policy takes them and they are given."""
        if schema.ACTION_MASK not in self.optional_keys or (mask := tensordict.get(schema.ACTION_MASK, None)) is None:
            return None
        if mask.shape[-1:] != (self.action_count,):
            raise DataError(f"the action mask needs {self.action_count} flags, but has the shape {tuple(mask.shape)}")
        if can_inspect(mask) and not mask.any(-1).all():
            raise DataError("the action mask allows no action")
        return mask.bool()

    def _read(self, tensordict: TensorDictBase) -> tuple[dict[Key, Tensor], torch.Size]:
        """Check and return the inputs that this call needs, and the shape of their batch."""
        found = list(tensordict.keys(include_nested=True, leaves_only=True))
        images = self.needs_images or schema.IMAGES in tensordict.keys(include_nested=True)
        images = images or bool(tensordict.get(schema.IS_INIT, torch.tensor(False)).any())
        wanted = [key for key in self.input_types if images or not schema.within(key, schema.IMAGES)]
        absent = [key for key in map(schema.camera_key, self.optional_cameras) if key in wanted and key not in found]
        absent = absent if len(absent) < len(self.vectors) + len(self.cameras) else []  # it needs something to go by
        if missing := [key for key in wanted if key not in found and key not in absent]:
            raise DataError(f"the policy needs a tensor under {missing[0]!r}, but got the keys {found}")
        inputs = {key: self.input_types[key].check(key, tensordict.get(key)) for key in wanted if key in found}
        batches = {key: value.shape[: -len(self.inputs[key])] for key, value in inputs.items()}
        batch = next(iter(batches.values()), tensordict.batch_size)
        if any(other != batch for other in batches.values()):
            raise DataError(f"the policy's inputs differ in their batch shapes: {batches}")
        for key in absent:
            inputs[key] = self.module.mean.new_zeros(*batch, *self.inputs[key], dtype=torch.uint8)
            if key not in self._told_absent:
                self._told_absent.add(key)
                log.warning("The observation has no camera %r, so the policy acts without it", key[-1])
        return inputs, batch

    def _read_rows(self, tensordict: TensorDictBase) -> tuple[dict[Key, Tensor], torch.Size]:
        """Return what `_read` does, with exactly one batch axis in each input."""
        inputs, batch = self._read(tensordict)
        return {key: value.reshape(-1, *self.inputs[key]) for key, value in inputs.items()}, batch


def require_finite_action(action: Tensor) -> Tensor:
    if not action.isfinite().all():  # some drivers report a failed reading as the largest float
        raise DataError("the action is not finite. The observation may be far larger than any in the data")
    return action


def resets_in(tensordict: TensorDictBase, count: int) -> Tensor:
    """Tell which of `count` environments start an episode in this call. One flag holds for all."""
    is_init = tensordict.get(schema.IS_INIT, None)
    if is_init is None:
        return torch.zeros(count, dtype=torch.bool)
    if is_init.numel() not in (1, count):
        raise DataError(f"the policy needs one {schema.IS_INIT!r} per observation, but got {tuple(is_init.shape)}")
    return is_init.bool().reshape(-1).expand(count)


@contextmanager
def greedy_mode(policy: Policy) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(set_interaction_type(InteractionType.DETERMINISTIC))
        if policy.training:
            stack.callback(policy.train)
            policy.eval()
        yield
