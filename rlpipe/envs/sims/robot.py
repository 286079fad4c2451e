"""Robot simulators, with observations named as in rlpipe's rows and cameras that render only when asked."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

from rlpipe.schema import Size


class Robot(gymnasium.Wrapper):
    """A subclass wraps its package's bare environment, and replaces its observations by `sense()`."""

    time_limit: ClassVar[int]
    cameras: Sequence[str] = ("image",)
    main_camera: ClassVar[str] = "image"
    uses_opengl: ClassVar[bool] = True

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.simulator: Any = env
        env.reset(seed=0)
        self.observation_space = Dict(
            {name: Box(-np.inf, np.inf, part.shape) for name, part in self._observe().items()}
        )

    def sense(self) -> Mapping[str, np.ndarray]:
        """Return the robot's own `state`, and the objects' `environment_state`."""
        raise NotImplementedError

    def render_camera(self, camera: str, size: Size) -> np.ndarray:
        """Return a frame of shape (H, W, 3), as the simulator's own observations show it."""
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        _, info = self.env.reset(seed=seed, options=options)
        return self._observe(), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        _, reward, terminal, timeout, info = self.env.step(action)
        return self._observe(), reward, bool(terminal), timeout, info

    def _observe(self) -> dict[str, np.ndarray]:
        return {name: np.array(part, np.float32) for name, part in self.sense().items()}
