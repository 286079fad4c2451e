"""Turn the keys and frames that openpi's clients send into a policy's own."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rlpipe.errors import DataError
from rlpipe.images import resize
from rlpipe.policies.inputs import Camera
from rlpipe.policies.policy import Policy

log = logging.getLogger(__name__)

_PADDED_SIDE = 224
_PREFIX = re.compile(r"^(observations?[./_])?(images[./])?")
_WRIST = re.compile("wrist|hand|gripper", re.IGNORECASE)
# The cameras in openpi's examples for ALOHA, LIBERO and DROID: those that see the scene, and those on the one wrist.
_USUAL_CAMERAS = {False: ("cam_high", "image", "exterior_image_1_left"), True: ("wrist_image", "wrist_image_left")}


class RequestMapping:
    """Maps a flat request to what `Policy.act` takes. `renamed` has the policy's name for some of the client's."""

    def __init__(self, policy: Policy, renamed: Mapping[str, str]) -> None:
        self.cameras = policy.cameras
        self.renamed = {name.replace(".", "/"): own for name, own in renamed.items()}
        self.usual: dict[str, str] = {}
        for on_wrist, names in _USUAL_CAMERAS.items():
            own = [camera for camera in self.cameras if bool(_WRIST.search(camera)) == on_wrist]
            if len(own) == 1:  # with several, the user must say which is which
                self.usual |= {name: own[0] for name in names if name not in self.cameras}
        self.told: set[str] = set()

    def __call__(self, request: Mapping[str, Any]) -> dict[str, Any]:
        observation = {self.renamed.get(name.replace(".", "/"), name): value for name, value in request.items()}
        keys = {_PREFIX.sub("", name): name for name in observation}
        for name, camera in self.usual.items():
            if name in keys and camera not in keys:
                keys[camera] = keys[name]
                if name not in self.told:
                    self.told.add(name)
                    log.info("The client's %s is taken for the camera %s. --rename changes that", keys[name], camera)
        for name, sizes in self.cameras.items():
            if name in keys:
                observation[f"observation.images.{name}"] = _unpadded(observation.pop(keys[name]), sizes, name)
        joints, gripper = (observation.get(keys.get(f"{part}_position", "")) for part in ("joint", "gripper"))
        if "state" not in keys and isinstance(joints, np.ndarray) and gripper is not None:  # as DROID's client has it
            observation["state"] = np.append(joints, gripper) if joints.ndim == 1 else joints
        return observation


def _unpadded(frame: Any, camera: Camera, name: str) -> Any:
    """Undo `resize_with_pad`, with which openpi's clients fit each frame into 224x224 pixels."""
    square = (_PADDED_SIDE,) * 2
    if square in camera or not isinstance(frame, np.ndarray) or frame.dtype != np.uint8:
        return frame
    if frame.shape not in ((3, *square), (*square, 3)):
        return frame
    frame = frame if len(frame) == 3 else frame.transpose(2, 0, 1)
    height, width = (int(side / (max(camera.recorded_size) / _PADDED_SIDE)) for side in camera.recorded_size)
    top, left = (_PADDED_SIDE - height) // 2, (_PADDED_SIDE - width) // 2
    picture = frame[:, top : top + height, left : left + width]
    if np.count_nonzero(picture) != np.count_nonzero(frame):
        raise DataError(
            f"the camera {name!r} recorded {camera.recorded_size}, and this frame is not that padded to {square}"
        )
    return resize(torch.tensor(picture), camera.size)
