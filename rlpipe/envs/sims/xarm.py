"""gym-xarm, in the published data's frame and steps, with a renderer that works under Gymnasium 1."""

from typing import Any

import gymnasium
import numpy as np

from rlpipe.envs.renderer import Cameras, choose_renderer
from rlpipe.envs.robot import Robot
from rlpipe.envs.sims.robotics import import_robotics
from rlpipe.schema import Size

IDS = ("gym_xarm/",)
_REPEATS = 2  # as in the published data


def _site(name: str) -> property:
    return property(lambda simulator: simulator.data.site(name).xpos.copy())


class XArm(Robot):
    package, extra = "gym_xarm", "xarm"
    time_limit, image_size = 300 // _REPEATS, (84, 84)

    def __init__(self, env: gymnasium.Env) -> None:
        # gym-xarm measures the cube from the table and its goal from the floor, so that no lift would ever count.
        env.__class__ = type("InTheWorldFrame", (type(env),), {"eef": _site("grasp"), "obj": _site("object_site")})
        super().__init__(env)
        self.views = Cameras(self.simulator.model, self.simulator.data)

    def read_state(self) -> dict[str, np.ndarray]:
        arm = self.simulator
        return {"state": np.concatenate([arm.eef, arm.gripper_angle]), "environment_state": arm._get_obs()}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        import mujoco

        # gym-xarm would settle the new start under the last episode's controls.
        mujoco.mj_resetData(self.simulator.model, self.simulator.data)
        return super().reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(_REPEATS):
            observation, reward, _, timeout, info = super().step(np.clip(action, -1, 1, dtype=np.float32))
            total += reward
        # gym-xarm stops at a success. Holding the cube up goes on paying, so stopping would teach not to succeed.
        return observation, total, False, timeout, info

    def render_camera(self, camera: str, size: Size) -> np.ndarray:
        return self.views.render("camera0", size)

    def render(self) -> Any:
        return self.render_camera("image", (360, 360))

    def close(self) -> None:
        self.views.close()


def make(name: str, **options: Any) -> gymnasium.Env:
    choose_renderer()  # before MuJoCo is imported
    import_robotics(XArm.extra)
    return XArm.make(name, **options)
