"""AntMaze and Maze2D. In both, the observation is the positions and the velocities, and the goal is not part of it."""

from typing import Any

import mujoco
import numpy as np
from gymnasium.spaces import Box
from gymnasium.utils import EzPickle

from rlpipe.envs.sims.d4rl.physics import RecordedPhysics
from rlpipe.errors import RlpipeError, unknown_name

GOAL_RADIUS = 0.5

_ROWS = {
    "open": "..... ..... .....",
    "umaze": "... ##. ...",
    "medium": "..##.. ..#... #...## ..#... .#..#. ...#..",
    "large": "....#..... .##.#.#.#. ......#... .####.###. ..#.#..... #.#.#.#.## ..#...#...",
}
_MODES = ["human", "rgb_array", "depth_array", "rgbd_tuple"]
_BOX, _SPHERE = mujoco.mjtGeom.mjGEOM_BOX, mujoco.mjtGeom.mjGEOM_SPHERE
_WALL_COLOUR, _FLOOR_COLOUR = (0.35, 0.4, 0.5, 1), (0.9, 0.9, 0.85, 1)
_ROBOT_COLOUR, _GOAL_COLOUR = (0.8, 0.2, 0.1, 1), (0.1, 0.7, 0.2, 0.5)

Step = tuple[np.ndarray, Any, bool, bool, dict[str, Any]]


class _Maze(RecordedPhysics, EzPickle):
    GOAL_CELLS: dict[str, tuple[int, int]]
    CELL_SIZE: float
    WALL_HEIGHT: float

    def __init__(self, maze: str, *, size: int, frame_skip: int, **options: Any) -> None:
        if maze not in self.GOAL_CELLS:
            raise RlpipeError(unknown_name("maze", maze, self.GOAL_CELLS))
        self.walls = np.pad([[cell == "#" for cell in row] for row in _ROWS[maze].split()], 1, constant_values=True)
        """True for each cell that is a wall. The outer wall counts, so the first free cell is (1, 1)."""
        self.goal_cell = np.array(self.GOAL_CELLS[maze])
        middle = self.centre_of((np.array(self.walls.shape) - 1) / 2)
        distance = 1.3 * self.CELL_SIZE * max(self.walls.shape)
        from_above = {"lookat": np.array([*middle, 0]), "distance": distance, "elevation": -90, "azimuth": 90}
        space = Box(-np.inf, np.inf, (size,), np.float64)
        options.setdefault("default_camera_config", from_above)
        super().__init__("ant.xml", frame_skip, space, **options)

    def centre_of(self, cell: np.ndarray) -> np.ndarray:
        """Return the x and y of a cell's centre, in the observation's coordinates."""
        raise NotImplementedError

    def with_walls(self, spec: mujoco.MjSpec, height: float) -> mujoco.MjSpec:
        """Add the walls, with their centres at `height`, and a site that shows the goal."""
        size = (self.CELL_SIZE / 2, self.CELL_SIZE / 2, self.WALL_HEIGHT / 2)
        for cell in np.argwhere(self.walls):
            position = (*self.centre_of(cell), height)
            spec.worldbody.add_geom(type=_BOX, pos=position, size=size, contype=1, conaffinity=1, rgba=_WALL_COLOUR)
        spec.worldbody.add_site(name="goal", pos=(1, 1, 0), size=(GOAL_RADIUS,) * 3, rgba=_GOAL_COLOUR)
        spec.visual.headlight.ambient = (0.4, 0.4, 0.4)
        return spec

    def set_goal(self, goal: np.ndarray) -> None:
        self.goal = np.array(goal, dtype=float)
        self.model.site("goal").pos[:2] = self.goal

    def move(self, action: np.ndarray) -> float:
        """Take a step, and return the distance to the goal."""
        self.do_simulation(action, self.frame_skip)
        if self.render_mode == "human":
            self.render()
        return float(np.linalg.norm(self.data.qpos[:2] - self.goal))


class AntMaze(_Maze):
    """The ant starts at the origin. Reaching the goal gives a reward of 1, and is the only terminal."""

    metadata = {"render_modes": _MODES, "render_fps": 10}  # noqa: RUF012
    GOAL_CELLS = {"umaze": (3, 1), "medium": (6, 6), "large": (7, 9)}  # noqa: RUF012
    CELL_SIZE, WALL_HEIGHT = 4.0, 2.0
    steps_in_threads = True

    def __init__(self, maze: str = "umaze", **options: Any) -> None:
        EzPickle.__init__(self, maze, **options)
        super().__init__(maze, size=29, frame_skip=5, **options)
        self.set_goal(self.centre_of(self.goal_cell))

    def centre_of(self, cell: np.ndarray) -> np.ndarray:
        return self.CELL_SIZE * (cell[::-1] - 1)

    def build_spec(self) -> mujoco.MjSpec:
        """Give Gymnasium's ant a longer time step, weaker motors and softer contacts."""
        spec = self.with_walls(super().build_spec(), height=self.WALL_HEIGHT / 2)
        spec.option.timestep = 0.02
        for motor in spec.actuators:
            motor.gear[0] = 30
        for geom in spec.geoms:
            geom.solimp[:3] = (0.8, 0.8, 0.01)
            geom.rgba = geom.rgba if geom.type == _BOX else _ROBOT_COLOUR
        floor = spec.geom("floor")
        floor.material, floor.rgba, floor.size[:2] = "", _FLOOR_COLOUR, 0  # a plane of no size is drawn endless
        for unwanted in (spec.camera("track"), *spec.lights):  # from above, the headlight is enough
            spec.delete(unwanted)
        return spec

    def step(self, action: np.ndarray) -> Step:
        arrived = self.move(action) <= GOAL_RADIUS
        return self.state_vector(), float(arrived), arrived, False, {"success": arrived}

    def reset_model(self) -> np.ndarray:
        rng = self.np_random
        self.set_goal(self.centre_of(self.goal_cell) + rng.uniform(0, 1, 2) + rng.uniform(0, 0.5, 2))
        self.set_state(self.init_qpos + rng.uniform(-0.1, 0.1, self.model.nq), rng.normal(0, 0.1, self.model.nv))
        return self.state_vector()


class Maze2D(_Maze):
    """A ball starts in any free cell. Each step near the goal gives a reward, and there is no terminal."""

    metadata = {"render_modes": _MODES, "render_fps": 100}  # noqa: RUF012
    GOAL_CELLS = {"open": (2, 3), "umaze": (1, 1), "medium": (6, 6), "large": (7, 9)}  # noqa: RUF012
    CELL_SIZE, WALL_HEIGHT = 1.0, 0.4
    TOP_SPEED = 5.0

    def __init__(self, maze: str = "umaze", dense: bool = False, **options: Any) -> None:
        EzPickle.__init__(self, maze, dense, **options)
        super().__init__(maze, size=4, frame_skip=1, **options)
        self.dense = dense
        self.set_goal(self.goal_cell)

    def centre_of(self, cell: np.ndarray) -> np.ndarray:
        return cell - 0.2  # D4RL's starts and goals are at whole numbers, which lie off the centres

    def build_spec(self) -> mujoco.MjSpec:
        """Build the model of gymnasium-robotics' point, so that this needs no extra."""
        spec = mujoco.MjSpec()
        spec.option.timestep, spec.option.iterations, spec.option.gravity = 0.01, 20, (0, 0, 0)
        spec.default.geom.margin, spec.default.geom.condim = 0.002, 1
        floor = {"type": mujoco.mjtGeom.mjGEOM_PLANE, "pos": (0, 0, -0.2), "size": (0, 0, 1), "rgba": _FLOOR_COLOUR}
        spec.worldbody.add_geom(contype=0, conaffinity=0, **floor)
        ball = spec.worldbody.add_body(name="ball")
        ball.add_geom(type=_SPHERE, size=(0.1, 0, 0), rgba=_ROBOT_COLOUR)
        for name, axis in {"x": (1, 0, 0), "y": (0, 1, 0)}.items():
            ball.add_joint(name=name, type=mujoco.mjtJoint.mjJNT_SLIDE, axis=axis, damping=1)
            motor = spec.add_actuator(target=name, trntype=mujoco.mjtTrn.mjTRN_JOINT, ctrlrange=(-1, 1))
            motor.gear[0] = 100
        return self.with_walls(spec, height=0)

    def step(self, action: np.ndarray) -> Step:
        self.data.qvel[:] = self.data.qvel.clip(-self.TOP_SPEED, self.TOP_SPEED)
        distance = self.move(action)
        return (
            self.state_vector(),
            float(np.exp(-distance) if self.dense else distance <= GOAL_RADIUS),
            False,
            False,
            {},
        )

    def reset_model(self) -> np.ndarray:
        rng = self.np_random
        self.set_state(rng.choice(np.argwhere(~self.walls)) + rng.uniform(-0.1, 0.1, 2), rng.normal(0, 0.1, 2))
        return self.state_vector()
