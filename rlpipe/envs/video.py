"""Record an episode as an H.264 video that plays in real time, or faster where steps are few."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from rlpipe.envs.make import EnvSpec, make_env
from rlpipe.envs.renderer import make_current, release, require_renderer, turn_off_effects
from rlpipe.envs.spaces import is_frame
from rlpipe.errors import RlpipeError
from rlpipe.files import atomic

_FRAMES_PER_SECOND = 25
_SLOWEST = 5
_FLOOR_GROWTH = 20


class _OwnContext(gymnasium.Wrapper):
    """Renders in its own OpenGL context, so that several MuJoCo environments can be open at once."""

    def render(self) -> Any:
        make_current(self.get_wrapper_attr("mujoco_renderer"))
        return super().render()

    def close(self) -> None:
        release(self.get_wrapper_attr("mujoco_renderer"))
        super().close()


def make_video_env(spec: EnvSpec, *, max_steps: int | None = None) -> gymnasium.Env:
    """Make an environment that is known to render, or raise an error that says what to install."""
    gc.collect()  # first, in case the caller has closed MuJoCo environments without `release`
    env = make_env(spec, max_steps=max_steps, render=True)
    if spec.factory and env.render_mode != "rgb_array" and (env.render_mode or env.metadata.get("render_modes")):
        env.close()
        raise RlpipeError(f'the function {spec.id} does not make its environment with render_mode="rgb_array"')
    if hasattr(env.unwrapped, "mujoco_renderer"):
        require_renderer()
        model, renderer = env.unwrapped.model, env.unwrapped.mujoco_renderer  # type: ignore[attr-defined]
        cameras = [model.camera(number).name for number in range(model.ncam)]
        if "track" in cameras and renderer.camera_id == -1:  # the free camera stays behind as the robot walks off
            renderer.camera_id = cameras.index("track")
            # A plane's size only limits what is drawn, and a good runner leaves it.
            planes = model.geom_type == 0
            model.geom_size[planes, :2] *= _FLOOR_GROWTH
            for material in set(model.geom_matid[planes]) - {-1}:
                model.mat_texrepeat[material] *= 1 if model.mat_texuniform[material] else _FLOOR_GROWTH
        turn_off_effects(model)
        env = _OwnContext(env)
    require_frames(env, spec.id)
    return env


def require_frames(env: Any, name: str) -> None:
    """Render once, so that a fault shows before training. `env` may be PettingZoo's."""
    env.reset(seed=0)
    with warnings.catch_warnings(action="ignore"):  # Gymnasium's would repeat the error
        frame = env.render()
    if not is_frame(frame) or frame.shape[2] != 3:
        raise RlpipeError(f"{name} cannot render: it gives no uint8 frames of the shape (H, W, 3)")


@contextmanager
def record_video(env: gymnasium.Env, path: Path) -> Iterator[Callable[[int], None]]:
    """Give a function to call with each step's number. It renders and encodes only the steps that the video shows."""
    import av

    steps_per_second = max(_SLOWEST, round(env.metadata.get("render_fps") or _FRAMES_PER_SECOND))
    stride = max(1, steps_per_second // _FRAMES_PER_SECOND)

    def add_frame(step: int) -> None:
        if step % stride == 0:
            pixels = np.ascontiguousarray(env.render())
            if step == 0:
                stream.height, stream.width = (side // 2 * 2 for side in pixels.shape[:2])  # H.264 needs even sides
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))

    path.parent.mkdir(exist_ok=True)
    with atomic(path) as partial, av.open(partial, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=Fraction(steps_per_second, stride))
        yield add_frame
        container.mux(stream.encode())
