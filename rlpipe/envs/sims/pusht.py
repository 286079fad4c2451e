"""gym-pusht, with the T's corners as the objects' state."""

import numpy as np

from rlpipe.envs.sims.robot import Robot
from rlpipe.schema import Size


class PushT(Robot):
    time_limit = 300
    uses_opengl = False

    def sense(self) -> dict[str, np.ndarray]:
        corners = self.simulator.get_keypoints(self.simulator._block_shapes)
        return {"state": self.simulator.agent.position, "environment_state": corners.flatten()}

    def render_camera(self, camera: str, size: Size) -> np.ndarray:
        self.simulator.observation_height, self.simulator.observation_width = size
        return self.simulator._render()
