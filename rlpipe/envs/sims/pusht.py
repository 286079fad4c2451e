"""gym-pusht, with the T's corners as the objects' state."""

import numpy as np

from rlpipe.envs.robot import Robot
from rlpipe.schema import Size

IDS = ("gym_pusht/",)


class PushT(Robot):
    package, extra = "gym_pusht", "pusht"
    time_limit, image_size = 300, (96, 96)
    uses_opengl = False

    def read_state(self) -> dict[str, np.ndarray]:
        corners = self.simulator.get_keypoints(self.simulator._block_shapes)
        return {"state": self.simulator.agent.position, "environment_state": corners.flatten()}

    def render_camera(self, camera: str, size: Size) -> np.ndarray:
        self.simulator.observation_height, self.simulator.observation_width = size
        return self.simulator._render()


make = PushT.make
