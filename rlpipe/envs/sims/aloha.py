"""gym-aloha, without the three frames that it renders in every step."""

from functools import cached_property
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from rlpipe.envs.renderer import require_renderer
from rlpipe.envs.robot import Robot
from rlpipe.envs.sims._aloha_script import Script
from rlpipe.errors import RlpipeError
from rlpipe.schema import Size

IDS = ("gym_aloha/",)


class Aloha(Robot):
    package, extra = "gym_aloha", "aloha"
    main_camera, image_size = "top", (480, 640)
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

    def read_state(self) -> dict[str, np.ndarray]:
        return {"state": self.task.get_qpos(self.physics), "environment_state": self.task.get_env_state(self.physics)}

    def render_camera(self, camera: str, size: Size, **options: Any) -> np.ndarray:
        import mujoco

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

    def run_script(self, seed: int) -> np.ndarray | None:
        actions = self.script.actions(self.reset(seed=seed)[0]["environment_state"])
        # The last step decides: a finger that brushes the object can score for a moment.
        return actions if [self.step(action)[4] for action in actions][-1]["is_success"] else None

    @cached_property
    def script(self) -> Script:
        return Script(self.simulator.task)

    def extra_columns(self) -> dict[str, np.ndarray]:
        return {"qvel": self.task.get_qvel(self.physics)}

    def close(self) -> None:
        self.physics.free()


make = Aloha.make
