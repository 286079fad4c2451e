"""Find an OpenGL back end that MuJoCo can render with, and let several of Gymnasium's renderers coexist."""

import atexit
import functools
import os
import subprocess
import sys
from typing import Any

from rlpipe.errors import RlpipeError
from rlpipe.imports import import_triton
from rlpipe.schema import Size

_PROBE = (
    "import mujoco; renderer = mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>'), 8, 8); renderer.close()"
)


@functools.cache
def choose_renderer() -> bool:
    """Set `MUJOCO_GL` to a back end that works, or turn rendering off. If it is set, only that one is tried.

    Each is tried in a child process, because a missing one can abort the process that asks for it.
    """
    import_triton()
    usual = ["egl", "osmesa", "glfw"] if sys.platform == "linux" else ["glfw"]
    for backend in [named] if (named := os.environ.get("MUJOCO_GL")) else usual:
        variables = os.environ | {"MUJOCO_GL": backend}
        if subprocess.run([sys.executable, "-c", _PROBE], env=variables, capture_output=True).returncode == 0:
            os.environ["MUJOCO_GL"] = backend
            return True
    os.environ["MUJOCO_GL"] = "disable"
    return False


def require_renderer() -> None:
    if not choose_renderer():
        raise RlpipeError(
            "MuJoCo found no working renderer. On Debian or Ubuntu: apt-get install libegl1 libegl-mesa0 "
            "libgl1-mesa-dri libgl1 (or libosmesa6), and leave MUJOCO_GL unset"
        )


def make_current(renderer: Any) -> None:
    """Make a `MujocoRenderer`'s context the current one. Gymnasium draws in whichever was made last."""
    if renderer.viewer is not None:
        renderer.viewer.make_context_current()


def release(renderer: Any) -> None:
    """Close a `MujocoRenderer` and free its buffers. The garbage collector would free another's, and blacken it."""
    if renderer.viewer is not None:
        make_current(renderer)
        renderer.viewer.con.free()
        renderer.close()
        renderer.viewer = None


def turn_off_effects(model: Any) -> None:
    """Draw no shadows or reflections, and do not smooth edges. Without a GPU, they take most of a frame's time."""
    model.light_castshadow[:] = model.mat_reflectance[:] = model.vis.quality.offsamples = 0


class Cameras:
    """Renders a MuJoCo simulation's cameras, in any size. `free_camera` has the settings of the one with no name."""

    def __init__(self, model: Any, data: Any, free_camera: dict[str, Any] | None = None) -> None:
        self.model, self.data, self.free_camera = model, data, free_camera
        self.renderers: dict[Size, Any] = {}

    def render(self, camera: str | None, size: Size) -> Any:
        from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer

        require_renderer()
        if first := size not in self.renderers:
            self.model.vis.global_.offheight, self.model.vis.global_.offwidth = size
            self.renderers[size] = MujocoRenderer(self.model, self.data, self.free_camera, *size[::-1])
        make_current(renderer := self.renderers[size])
        renderer.camera_id = -1 if camera is None else self.model.camera(camera).id
        frame = renderer.render("rgb_array")
        if first:
            atexit.register(self.close)  # EGL shuts down at exit, and a renderer that is freed later prints errors
        return frame

    def close(self) -> None:
        atexit.unregister(self.close)
        while self.renderers:
            release(self.renderers.popitem()[1])
