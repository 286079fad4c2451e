"""gym-aloha, without the three frames that it renders in every step."""

from typing import Any

import gymnasium
import mujoco
import numpy as np
from gymnasium.spaces import Box

from rlpipe.envs.renderer import require_renderer
from rlpipe.envs.sims.robot import Robot
from rlpipe.errors import RlpipeError
from rlpipe.schema import Size


class Aloha(Robot):
    main_camera = "top"
    time_limit = 400  # gym-aloha's 300 steps end before a scripted insertion succeeds

    def __init__(self, env: gymnasium.Env) -> None:
        scene = env._env  # type: ignore[attr-defined]
        self.physics, self.task = scene.physics, scene.task
        self.task.get_observation = lambda physics: {}
        env._format_raw_obs = lambda observation: None  # type: ignore[attr-defined]
        self.cameras = [self.physics.model.id2name(number, "camera") for number in range(self.physics.model.ncam)]
        super().__init__(env)
        # The declared bounds of 1 do not cover the joints' targets, so a policy takes its bounds from the data.
        self.action_space = Box(-np.inf, np.inf, env.action_space.shape)

    def sense(self) -> dict[str, np.ndarray]:
        return {"state": self.task.get_qpos(self.physics), "environment_state": self.task.get_env_state(self.physics)}

    def render_camera(self, camera: str, size: Size, **options: Any) -> np.ndarray:
        require_renderer()
        buffer = self.physics.model.vis.global_
        if size[0] > buffer.offheight or size[1] > buffer.offwidth:
            raise RlpipeError(f"gym-aloha renders at most {buffer.offheight} by {buffer.offwidth} pixels, not {size}")
        try:
            return self.physics.render(*size, camera_id=camera, **options)
        except mujoco.FatalError as error:
            raise RlpipeError(
                f"dm_control cannot render ({error}). It keeps the renderer that it was imported with, so if your "
                "program imports it or d4rl, set MUJOCO_GL=egl before that"
            ) from error

    def render(self) -> Any:
        # Without a GPU, shadows take most of a frame's time.
        return self.render_camera("angle", (360, 480), render_flag_overrides={"shadow": False, "reflection": False})

    def close(self) -> None:
        self.physics.free()
