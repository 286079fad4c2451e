"""What the policies that can read cameras share."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlpipe import schema
from rlpipe.errors import DataError
from rlpipe.images import resize
from rlpipe.policies.policy import Policy, require_input
from rlpipe.policies.profile import Profile
from rlpipe.schema import Key


class CameraPolicy(Policy):
    """Call it once per step. Row i of every call must be the same environment."""

    @property
    def needs_images(self) -> bool:
        """Whether the next call reads the cameras. If not, and no environment resets, it may leave them out."""
        return True

    def features(self, observation: Tensor | TensorDictBase) -> tuple[Tensor | None, list[Tensor]]:
        """Return raw observations as the actor takes them: the state, and frames from 0 to 1."""
        images = [observation["images", name] / 255 for name in self.cameras]  # type: ignore[index]
        return self.normalize(observation) if self.vectors else None, images

    @staticmethod
    def _inputs(profile: Profile) -> dict[Key, tuple[int, ...]]:
        return profile.inputs

    def _read(self, tensordict: TensorDictBase) -> tuple[dict[Key, Tensor], torch.Size]:
        """Return the inputs that this call needs with one batch axis, and the batch's shape as given."""
        inputs = {key: require_input(tensordict, key, shape).float() for key, shape in self.vectors.items()}
        is_init = tensordict.get(schema.IS_INIT, None)
        given = schema.IMAGES in tensordict.keys(include_nested=True)
        if given or self.needs_images or (is_init is not None and is_init.any()):
            for name, camera in self.cameras.items():
                key = schema.camera_key(name)
                frames = require_input(tensordict, key, (3, *camera.recorded_size), (3, *camera.size))
                if frames.dtype != torch.uint8:
                    raise DataError(f"the policy needs {key!r} as uint8 from 0 to 255, but got {frames.dtype}")
                inputs[key] = resize(frames, camera.size)
        batches = {key: value.shape[: -len(self.inputs[key])] for key, value in inputs.items()}
        if len(set(batches.values())) > 1:
            raise DataError(f"the policy's inputs differ in their batch shapes: {batches}")
        flat = {key: value.reshape(-1, *self.inputs[key]) for key, value in inputs.items()}
        return flat, next(iter(batches.values()), tensordict.batch_size)
