"""The base of robot simulators. Observations are named as in rlpipe's rows, and cameras render only when asked."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, cast

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

from rlpipe.envs.guard import name_of
from rlpipe.envs.renderer import choose_renderer
from rlpipe.errors import RlpipeError, import_extra
from rlpipe.images import ImageSize, choose_cameras
from rlpipe.schema import Size


class Robot(gymnasium.Wrapper):
    """Wraps a robot simulator's environment, and replaces its observations by the subclass's `read_state()`."""

    package: ClassVar[str]
    extra: ClassVar[str]
    """The extra of rlpipe's that installs `package`."""
    time_limit: ClassVar[int]
    image_size: ClassVar[Size]
    """The size of the frames in the published data."""
    cameras: Sequence[str] = ("image",)
    main_camera: ClassVar[str] = "image"
    uses_opengl: ClassVar[bool] = True

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.simulator: Any = env
        env.reset(seed=0)
        shapes = {name: part.shape for name, part in self._observe().items()}
        self.observation_space = Dict({name: Box(-np.inf, np.inf, shape) for name, shape in shapes.items()})

    @classmethod
    def make(cls, name: str, **options: Any) -> gymnasium.Env:
        if cls.uses_opengl:
            choose_renderer()  # these packages pick theirs on import
        import_extra(cls.package, cls.extra)
        robot = cls(gymnasium.make(name, **options).unwrapped)
        return gymnasium.wrappers.TimeLimit(robot, options["max_episode_steps"] or cls.time_limit)

    def read_state(self) -> Mapping[str, np.ndarray]:
        """Return the robot's own `state`, and the objects' `environment_state`."""
        raise NotImplementedError

    def render_camera(self, camera: str, size: Size) -> np.ndarray:
        """Return a frame of shape (H, W, 3), as the simulator's own observations show it."""
        raise NotImplementedError

    def frame_sizes(self, cameras: Sequence[str] | None, image_size: ImageSize) -> dict[str, Size]:
        """Return each camera's height and width. The camera and the size default to those of the published data."""
        size = self.image_size if image_size is None else image_size
        sides = (size, size) if np.ndim(size) == 0 else tuple(size)  # type: ignore[arg-type]
        if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
            raise RlpipeError(f"image_size must be a positive whole number, or a height and a width, not {size!r}")
        wanted = [self.main_camera] if cameras is None else [cameras] if isinstance(cameras, str) else cameras
        return dict.fromkeys(choose_cameras(self.cameras, wanted, name_of(self)), cast(Size, sides))

    def run_script(self, seed: int) -> np.ndarray | None:
        """Run the scripted expert from the start that `seed` gives. Return its actions, or None if it failed."""
        raise NotImplementedError

    def extra_columns(self) -> dict[str, np.ndarray]:
        """Return what a demonstration stores of the present step, besides the observation."""
        return {}

    def attributes(self) -> dict[str, Any]:
        """Return what a demonstration stores once, such as its instruction."""
        return {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        _, info = self.env.reset(seed=seed, options=options)
        return self._observe(), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        _, reward, terminal, timeout, info = self.env.step(action)
        return self._observe(), reward, bool(terminal), timeout, info

    def _observe(self) -> dict[str, np.ndarray]:
        return {name: np.array(part, np.float32) for name, part in self.read_state().items()}
